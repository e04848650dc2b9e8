// A head's state in registers, 4 values x 16 keys to a thread.
//
// The state takes in only the trunk of a tree: the path from the anchor that no later column
// skips. A column on a side branch applies its other ancestors to a copy, a quarter at a time.
#pragma once

#include "delta_net/round.cuh"

namespace capy {

constexpr int kStateThreads = kDeltaDim * kDeltaDim / (4 * 16);

// A column in shared memory.
struct Column {
  Record record;
  float4 query[kQuads], value[kQuads];  // S q replaces the value.
  uint4 z[kHeadLanes];
};

// Replay, the trunk and side branches all go through `take_in`, so they round alike. An FP16 state
// is rounded after every token, or it would show where rounds were cut.
template <bool kHalf>
class StateTile {
 public:
  using Stored = StoredMatrix<kHalf>;
  struct alignas(2 * sizeof(typename Stored::Pair)) Quad {
    typename Stored::Pair low, high;
  };
  const int key_lane = threadIdx.x % 8;
  int value_quad;

  // A block of fewer than kStateThreads holds the state's values a slice at a time.
  __device__ void load(const Stored& matrix, int first_thread) {
    value_quad = (first_thread + threadIdx.x) / 8;
#pragma unroll
    for (int i = 0; i < 16; ++i) s_[i % 4][i / 4] = widen(place(matrix, i));
  }

  __device__ void store(const Stored& matrix) const {
#pragma unroll
    for (int i = 0; i < 16; ++i) place(matrix, i) = narrow(s_[i % 4][i / 4]);
  }

  __device__ void update(const Update& u) {
    const float4 delta = u.delta[value_quad];
#pragma unroll
    for (int i = 0; i < 4; ++i) take_in(s_[i], u.key[8 * i + key_lane], delta, u.decay);
  }

  // Reads the state for a column of the trunk, and takes that column in.
  __device__ void advance(Column& column, float2 gates) {
    float4 keys[4];
    Sums with_key = {}, with_query = {};
#pragma unroll
    for (int i = 0; i < 4; ++i)
      add_products(with_key, s_[i], keys[i] = column.record.update.key[8 * i + key_lane]);
#pragma unroll
    for (int i = 0; i < 4; ++i) add_products(with_query, s_[i], column.query[8 * i + key_lane]);
    write(column, gates, with_key, with_query);
    const float4 delta = column.record.update.delta[value_quad];
#pragma unroll
    for (int i = 0; i < 4; ++i) take_in(s_[i], keys[i], delta, gates.x);
  }

  // Reads it as it would be after the columns in `branch`, which has a bit for each.
  __device__ void read(Column& column, float2 gates, const Column* columns, u32 branch) const {
    Sums with_key = {}, with_query = {};
    const auto add = [&](const Quarter& s, int quad) {
      add_products(with_key, s, column.record.update.key[quad]);
      add_products(with_query, s, column.query[quad]);
    };
    const auto earliest = [&](u32 bits) -> const Update& {
      return columns[__ffs(bits) - 1].record.update;
    };
    // Most branches are short. Their first column stands outside the loop, and makes the copy.
    if (branch) {
      const Update& first = earliest(branch);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int quad = 8 * i + key_lane;
        Quarter s = {s_[i][0], s_[i][1], s_[i][2], s_[i][3]};
        take_in(s, first.key[quad], first.delta[value_quad], first.decay);
#pragma unroll 1
        for (u32 rest = branch & branch - 1; rest; rest &= rest - 1) {
          const Update& u = earliest(rest);
          take_in(s, u.key[quad], u.delta[value_quad], u.decay);
        }
        add(s, quad);
      }
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) add(s_[i], 8 * i + key_lane);
    }
    write(column, gates, with_key, with_query);
  }

 private:
  // Each has an element for each of the thread's values.
  using Quarter = float4[4];
  using Sums = float[4];

  __device__ static void take_in(Quarter& s, float4 k, float4 delta, float decay) {
    const float deltas[4] = {delta.x, delta.y, delta.z, delta.w};
#pragma unroll
    for (int v = 0; v < 4; ++v) {
      const auto entry = [&](float old, float key) {
        return fmaf(deltas[v], key, __fmul_rn(old, decay));
      };
      s[v] = widen(
          narrow({entry(s[v].x, k.x), entry(s[v].y, k.y), entry(s[v].z, k.z), entry(s[v].w, k.w)}));
    }
  }

  __device__ static void add_products(Sums& sums, const Quarter& s, float4 b) {
#pragma unroll
    for (int v = 0; v < 4; ++v)
      sums[v] = fmaf(s[v].w, b.w, fmaf(s[v].z, b.z, fmaf(s[v].y, b.y, fmaf(s[v].x, b.x, sums[v]))));
  }

  // Each step halves the sums that a lane holds, until it has all of sum `key_lane % 4`.
  __device__ float total(Sums& sums) const {
#pragma unroll
    for (int step = 2; step; step /= 2) {
#pragma unroll
      for (int i = 0; i < step; ++i) {
        const bool upper = key_lane & step;
        const float sent = upper ? sums[i] : sums[i + step];
        sums[i] = (upper ? sums[i + step] : sums[i]) + __shfl_xor_sync(kAllLanes, sent, step);
      }
    }
    return sums[0] + __shfl_xor_sync(kAllLanes, sums[0], 4);
  }

  // Leaves the column's delta and S q.
  __device__ void write(Column& column, float2 gates, Sums& with_key, Sums& with_query) const {
    float& value = (&column.value[value_quad].x)[key_lane % 4];
    const float given = value, delta = gates.y * fmaf(-gates.x, total(with_key), given);
    const float answer = total(with_query);
    if (key_lane < 4) (&column.record.update.delta[value_quad].x)[key_lane] = delta, value = answer;
    __syncwarp();
  }

  __device__ Quad& place(const Stored& matrix, int i) const {
    return reinterpret_cast<Quad*>(
        matrix.bytes)[(4 * value_quad + i / 4) * kQuads + i % 4 * 8 + key_lane];
  }

  __device__ static Quad narrow(float4 s) {
    return {Stored::narrow(s.x, s.y), Stored::narrow(s.z, s.w)};
  }

  __device__ static float4 widen(Quad quad) {
    const float2 low = Stored::widen(quad.low), high = Stored::widen(quad.high);
    return {low.x, low.y, high.x, high.y};
  }

  Quarter s_[4];
};

}  // namespace capy
