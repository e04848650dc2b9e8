// Small arithmetic that several kernels share.
#pragma once

#include <cstring>

#include "common/ptx.cuh"

namespace capy {

template <class To, class From>
__device__ inline To bits_as(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

template <class Element = bf16>
__device__ inline u32 pack_pair(float low, float high) {
  if constexpr (std::is_same_v<Element, bf16>) {
    return bits_as<u32>(__floats2bfloat162_rn(low, high));
  } else {
    return bits_as<u32>(__floats2half2_rn(low, high));
  }
}

__device__ inline float2 unpack_pair(u32 bf16s) {
  return {__uint_as_float(bf16s << 16), __uint_as_float(bf16s & 0xffff0000)};
}

// Eight consecutive values: one 16-byte access in BF16.
struct Eight {
  float v[8];

  __device__ float& operator[](int i) { return v[i]; }
  __device__ float operator[](int i) const { return v[i]; }

  __device__ static Eight unpack(uint4 q) {
    const float2 a = unpack_pair(q.x), b = unpack_pair(q.y), c = unpack_pair(q.z),
                 d = unpack_pair(q.w);
    return {a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y};
  }

  __device__ static Eight load(const bf16* p) { return unpack(*reinterpret_cast<const uint4*>(p)); }

  __device__ static Eight load(const float* p) {
    const float4 a = reinterpret_cast<const float4*>(p)[0],
                 b = reinterpret_cast<const float4*>(p)[1];
    return {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
  }

  template <class Element = bf16>
  __device__ uint4 pack() const {
    return {pack_pair<Element>(v[0], v[1]), pack_pair<Element>(v[2], v[3]),
            pack_pair<Element>(v[4], v[5]), pack_pair<Element>(v[6], v[7])};
  }

  __device__ void store(bf16* p) const { *reinterpret_cast<uint4*>(p) = pack(); }

  __device__ void store(float* p) const {
    reinterpret_cast<float4*>(p)[0] = {v[0], v[1], v[2], v[3]};
    reinterpret_cast<float4*>(p)[1] = {v[4], v[5], v[6], v[7]};
  }

  template <class F>
  __device__ static Eight of(F element) {
    Eight out;
#pragma unroll
    for (int i = 0; i < 8; ++i) out[i] = element(i);
    return out;
  }

  __device__ Eight operator+(const Eight& b) const {
    return of([&](int i) { return v[i] + b[i]; });
  }
  __device__ Eight operator*(const Eight& b) const {
    return of([&](int i) { return v[i] * b[i]; });
  }
  __device__ Eight operator*(float b) const {
    return of([&](int i) { return v[i] * b; });
  }

  __device__ float dot(const Eight& b) const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) sum = fmaf(v[i], b[i], sum);
    return sum;
  }
};

// Tells the compiler that all lanes agree on `value`, so it can branch and copy once for the warp.
template <class T>
__device__ __forceinline__ T uniform(T value) {
  return __shfl_sync(kAllLanes, value, 0);
}

// Over each aligned run of `lanes` lanes; `mask` names the lanes that take part.
__device__ inline float lane_sum(float x, int lanes = 32, u32 mask = kAllLanes) {
  for (int step = 1; step < lanes; step *= 2) x += __shfl_xor_sync(mask, x, step);
  return x;
}

__device__ inline float lane_max(float x, int lanes = 32, u32 mask = kAllLanes) {
  for (int step = 1; step < lanes; step *= 2) x = fmaxf(x, __shfl_xor_sync(mask, x, step));
  return x;
}

__device__ inline float sigmoid(float x) { return __fdividef(1.f, 1.f + __expf(-x)); }
__device__ inline float silu(float x) { return x * sigmoid(x); }

// Eight values of the sum of `parts`, added in order.
__device__ inline Eight sum_eight(const Parts& parts, int token, int column) {
  const size_t first = size_t(token) * parts.width + column,
               step = size_t(parts.tokens) * parts.width;
  if (!parts.is_float) return Eight::load(static_cast<const bf16*>(parts.data) + first);
  const float* data = static_cast<const float*>(parts.data) + first;
  Eight sum = {};
  for (int base = 0; base < parts.count; base += 4) {
    Eight loaded[4] = {};  // all in flight before the first is used
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (base + i < parts.count) loaded[i] = Eight::load(data + (base + i) * step);
    }
    sum = sum + loaded[0] + loaded[1] + loaded[2] + loaded[3];
  }
  return sum;
}

__device__ inline float sum_one(const Parts& parts, int token, int column) {
  const size_t first = size_t(token) * parts.width + column,
               step = size_t(parts.tokens) * parts.width;
  if (!parts.is_float) return __bfloat162float(static_cast<const bf16*>(parts.data)[first]);
  float sum = 0;
#pragma unroll
  for (int i = 0; i < Parts::kFew; ++i) {
    sum += i < parts.count ? static_cast<const float*>(parts.data)[first + i * step] : 0.f;
  }
  return sum;
}

// Rows of 16-bit values in shared memory keep their 16-byte chunks in this order, so that
// `load_matrices` meets no bank conflict.
__device__ inline int swizzled(int row, int chunk, int row_bytes) {
  return row * row_bytes + ((chunk ^ (row & 7)) << 4);
}

// A lane's place in such rows. Constant steps from it cost at most one instruction.
class SwizzledRows {
 public:
  __device__ SwizzledRows(const u8* rows, int row_bytes, int row, int chunk)
      : rows_(rows), row_bytes_(row_bytes), offset_(swizzled(row, chunk, row_bytes)) {}

  // `rows` is a multiple of 8, and `chunks` shares no bit with the lane's own chunk.
  __device__ const u8* at(int rows, int chunks) const {
    return rows_ + (offset_ ^ chunks % 8 * 16) + (rows * row_bytes_ + chunks / 8 * 128);
  }

 private:
  const u8* rows_;
  int row_bytes_, offset_;
};

}  // namespace capy
