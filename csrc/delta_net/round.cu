// A round of Gated DeltaNet in one kernel, a block to each value head of each sequence.
//
// All that does not need this round's projection happens while that GEMM still runs: the gates a
// and b, loading the state, replaying the committed tokens and storing it again. The state then
// stays in registers, 4 values x 16 keys to a thread.
//
// In a tree, a leaf is computed without changing that state. Only where the columns turn back to an
// earlier branch is the state loaded again, and that branch's records replayed.
#include "common/launch.cuh"
#include "common/tree.cuh"
#include "delta_net/rule.cuh"

namespace capy {
namespace {

constexpr int kThreads = 256, kWarps = kThreads / 32;
constexpr int kMostTokens = 64;
constexpr int kPassTokens = 8, kWindow = kMostTreeColumns + kTaps - 1;

struct Record {
  float4 key[kDeltaDim / 4], delta[kDeltaDim / 4];
  float decay, padding[3];
  uint4 inputs[3][kHeadLanes];
};
static_assert(sizeof(Record) == kRecordFloats * sizeof(float));

struct Round {
  const bf16* x;
  Rows<const bf16> projected;
  DeltaRule rule;
  DeltaState state;
  const Span* spans;
  Rows<const u32> skipped;
  int width;
  bf16* out;
};

using Keys = float4[4];

// The column before on the path that `skipped` describes. The anchor's is -1, and so on back.
__device__ inline int parent_of(int column, u32 skipped) {
  return skipped && column > 0 ? 31 - __clz(~skipped & (1 << column) - 1) : column - 1;
}

// Replay, leaves and the live recurrence all go through `faded` and `written`, so they round alike. An FP16 state is rounded after every token, or it would show where rounds were cut.
template <bool kHalf>
class StateTile {
 public:
  using Stored = StoredMatrix<kHalf>;
  struct alignas(2 * sizeof(typename Stored::Pair)) Quad {
    typename Stored::Pair low, high;
  };
  const int value_quad = threadIdx.x / 8, key_lane = threadIdx.x % 8;

  __device__ void load_keys(const float4* vector, Keys& keys) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) keys[i] = vector[8 * i + key_lane];
  }

  __device__ void load(const Stored& matrix) {
#pragma unroll
    for (int i = 0; i < 16; ++i) s_[i / 4][i % 4] = widen(place(matrix, i));
  }

  __device__ void store(const Stored& matrix) const {
#pragma unroll
    for (int i = 0; i < 16; ++i) place(matrix, i) = narrow(s_[i / 4][i % 4]);
  }

  __device__ void fade(float decay) {
#pragma unroll
    for (int i = 0; i < 16; ++i) s_[i / 4][i % 4] = faded(s_[i / 4][i % 4], decay);
  }

  __device__ void write(float4 delta, const Keys& keys) {
#pragma unroll
    for (int i = 0; i < 16; ++i)
      s_[i / 4][i % 4] = written(s_[i / 4][i % 4], part(delta, i / 4), keys[i % 4]);
  }

  __device__ float4 read(const Keys& keys) const {
    return products([&](int v, int k) { return s_[v][k]; }, [&](int k) { return keys[k]; });
  }

  // What `read` would give after `fade`, and after `write` too, with the state left as it is.
  __device__ float4 read_faded(float decay, const float4* key) const {
    return products([&](int v, int k) { return faded(s_[v][k], decay); },
                    [&](int k) { return key[8 * k + key_lane]; });
  }

  __device__ float4 read_written(float decay, float4 delta, const float4* key,
                                 const float4* query) const {
    settle(decay);  // Or the compiler would keep the faded state, in registers that it lacks.
    const auto entry = [&](int v, int k) {
      return written(faded(s_[v][k], decay), part(delta, v), key[8 * k + key_lane]);
    };
    return products(entry, [&](int k) { return query[8 * k + key_lane]; });
  }

 private:
  __device__ static float part(float4 x, int i) { return i == 0 ? x.x : i == 1 ? x.y : i == 2 ? x.z : x.w; }

  __device__ static float4 faded(float4 s, float decay) {
    return {__fmul_rn(s.x, decay), __fmul_rn(s.y, decay), __fmul_rn(s.z, decay),
            __fmul_rn(s.w, decay)};
  }

  __device__ static float4 written(float4 s, float d, float4 k) {
    return widen(
        narrow({fmaf(d, k.x, s.x), fmaf(d, k.y, s.y), fmaf(d, k.z, s.z), fmaf(d, k.w, s.w)}));
  }

  template <class Entry, class Key>
  __device__ __forceinline__ static float4 products(Entry entry, Key key) {
    float sums[4] = {};
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const float4 s = entry(i % 4, i / 4), k = key(i / 4);
      sums[i % 4] = fmaf(s.w, k.w, fmaf(s.z, k.z, fmaf(s.y, k.y, fmaf(s.x, k.x, sums[i % 4]))));
    }
    return {lane_sum(sums[0], 8), lane_sum(sums[1], 8), lane_sum(sums[2], 8), lane_sum(sums[3], 8)};
  }

  __device__ Quad& place(const Stored& matrix, int i) const {
    return reinterpret_cast<Quad*>(
        matrix.bytes)[(4 * value_quad + i / 4) * (kDeltaDim / 4) + i % 4 * 8 + key_lane];
  }

  __device__ static Quad narrow(float4 s) {
    return {Stored::narrow(s.x, s.y), Stored::narrow(s.z, s.w)};
  }

  __device__ static float4 widen(Quad quad) {
    const float2 low = Stored::widen(quad.low), high = Stored::widen(quad.high);
    return {low.x, low.y, high.x, high.y};
  }

  float4 s_[4][4];
};

struct Shared {
  float taps[kTaps][3][kDeltaDim];
  float gain[kDeltaDim];
  uint4 inputs[kWindow][3][kHeadLanes];  // a ring: column t is at (t + kTaps - 1) % kWindow
  uint4 z[kPassTokens][kHeadLanes];
  union {
    float2 gate_sums[kMostTokens][kWarps];
    float vectors[kPassTokens][3][kDeltaDim];  // q, k, and v until the output replaces it
  };
  float2 gates[kMostTokens];  // decay and beta
  u32 skipped[kMostTokens];
};

__device__ __forceinline__ void compute_gates(const Round& op, const Span& span, int head,
                                              Shared& shared) {
  constexpr int kMostLoads = 4;
  const DeltaRule& rule = op.rule;
  const float decay_rate = rule.decay_rate[head], dt_bias = rule.dt_bias[head];
  const auto load = [&](const bf16* rows, int row, int i) {
    const int column = 8 * (i * kThreads + threadIdx.x);
    return column < rule.hidden
               ? *reinterpret_cast<const uint4*>(rows + size_t(row) * rule.hidden + column)
               : uint4{};
  };
  uint4 a[kMostLoads], b[kMostLoads], x[kMostLoads];
#pragma unroll
  for (int i = 0; i < kMostLoads; ++i) {
    a[i] = load(rule.gates, head, i), b[i] = load(rule.gates, rule.value_heads + head, i);
    x[i] = load(op.x, blockIdx.y * op.width, i);
  }
  for (int t = 0; t < span.count; ++t) {
    float2 sums = {};
#pragma unroll
    for (int i = 0; i < kMostLoads; ++i) {
      const Eight inputs = Eight::unpack(x[i]);
      if (t + 1 < span.count) x[i] = load(op.x, blockIdx.y * op.width + t + 1, i);
      sums.x += inputs.dot(Eight::unpack(a[i])), sums.y += inputs.dot(Eight::unpack(b[i]));
    }
    sums = {lane_sum(sums.x), lane_sum(sums.y)};
    if (threadIdx.x % 32 == 0) shared.gate_sums[t][threadIdx.x / 32] = sums;
  }
  __syncthreads();
  if (threadIdx.x >= span.count) return;
  float2 sums = {};
  for (const float2 part : shared.gate_sums[threadIdx.x]) sums.x += part.x, sums.y += part.y;
  shared.gates[threadIdx.x] = {__expf(log_decay(sums.x, decay_rate, dt_bias)), sigmoid(sums.y)};
}

template <bool kHalf>
__global__ void CAPY_BY_TARGET(__maxnreg__(152), __launch_bounds__(kThreads, 2), __maxnreg__(152))
    round_kernel(const __grid_constant__ Round op) {
  __shared__ __align__(16) Shared shared;
  const DeltaRule& rule = op.rule;
  const int head = blockIdx.x;
  int lane = threadIdx.x % kHeadLanes, team = threadIdx.x / kHeadLanes;
  constexpr int kTeams = kThreads / kHeadLanes;
  const Span span = op.spans[blockIdx.y];
  const auto channel = [&](int kind) {
    return convolved_head(rule, head, kind) * kDeltaDim + 8 * lane;
  };
  const auto record = [&](int t) {
    return reinterpret_cast<Record*>(op.state.records[span.seq_id]) + t * rule.value_heads + head;
  };
  const StoredMatrix<kHalf> matrix(op.state, span.seq_id, head);

  if (threadIdx.x < matrix.kBytes / 4096) prefetch_to_l2(matrix.bytes + 4096 * threadIdx.x, 4096);
  if (threadIdx.x >= 32 && threadIdx.x - 32 < span.commit)
    prefetch_to_l2(record(column_at(threadIdx.x - 32, span.skipped)), sizeof(Record));
  const int tap = team / 3, kind = team % 3;
  const float* constants =
      tap < kTaps ? rule.convolution + tap * rule.channels() + channel(kind) : rule.gain + 8 * lane;
  const Eight constant = Eight::load(constants);
  // The convolution's last inputs are in the kept records, or if those are too few, in the history.
  const int back = kTaps - 1 - min(tap, kTaps - 2);
  const bool recorded = back <= span.commit;
  uint4* past = reinterpret_cast<uint4*>(
      history_row(rule, op.state, span.seq_id, span.start - back) + channel(kind));
  const uint4 past_input =
      recorded ? record(column_at(span.commit - back, span.skipped))->inputs[kind][lane] : *past;
  if (threadIdx.x < op.width)
    shared.skipped[threadIdx.x] = op.skipped.data ? op.skipped[blockIdx.y][threadIdx.x] : 0;
  compute_gates(op, span, head, shared);
  if (team <= 3 * kTaps)
    constant.store((tap < kTaps ? shared.taps[tap][kind] : shared.gain) + 8 * lane);
  if (tap < kTaps - 1) {
    shared.inputs[tap][kind][lane] = past_input;
    const bool owns_key_head = head % (rule.value_heads / rule.key_heads) == 0;
    if (recorded && (kind == 2 || owns_key_head)) *past = past_input;
  }

  StateTile<kHalf> state;
  Keys keys;
  const auto replay = [&](int count, u32 skipped) {
    state.load(matrix);
    for (int depth = 0; depth < count; ++depth) {
      const Record* saved = record(column_at(depth, skipped));
      state.load_keys(saved->key, keys);
      state.fade(saved->decay);
      state.write(saved->delta[state.value_quad], keys);
    }
  };
  replay(span.commit, span.skipped);
  if (span.commit) state.store(matrix);
  await_previous_kernel();
  release_next_kernel();

  int reached = -1;  // The column that the state has last taken in.
  for (int first = 0; first < op.width; first += kPassTokens) {
    lane = thread_index() % kHeadLanes, team = thread_index() / kHeadLanes;
    const int count = min(kPassTokens, span.count - first),
              first_row = blockIdx.y * op.width + first;
    const bf16* z_row = op.projected[first_row + team] + rule.channels() + head * kDeltaDim;
    const uint4 z = team < count ? reinterpret_cast<const uint4*>(z_row)[lane] : uint4{};
    uint4 inputs[2] = {};
#pragma unroll
    for (int i = 0, job = team; i < 2; ++i, job += kTeams) {
      if (job < 3 * count)
        inputs[i] =
            *reinterpret_cast<const uint4*>(op.projected[first_row + job / 3] + channel(job % 3));
    }
#pragma unroll
    for (int i = 0, job = team; i < 2; ++i, job += kTeams) {
      if (job >= 3 * count) break;
      const int t = first + job / 3;
      shared.inputs[(t + kTaps - 1) % kWindow][job % 3][lane] = inputs[i];
      record(t)->inputs[job % 3][lane] = inputs[i];
    }
    if (team < kPassTokens) shared.z[team][lane] = z;
    __syncthreads();

#pragma unroll 1
    for (int job = team; job < 3 * count; job += kTeams) {
      Eight sum = {};
      int column = first + job / 3;
      const u32 skipped = shared.skipped[column];
#pragma unroll 2
      for (int j = kTaps - 1; j >= 0; --j, column = parent_of(column, skipped)) {
        const Eight input =
            Eight::unpack(shared.inputs[(column + kTaps - 1) % kWindow][job % 3][lane]);
        sum = sum + input * Eight::load(shared.taps[j][job % 3] + 8 * lane);
      }
      activate(sum, job % 3 < 2).store(shared.vectors[job / 3][job % 3] + 8 * lane);
    }
    __syncthreads();

#pragma unroll 1
    for (int t = 0; t < count; ++t) {
      const auto vector = [&](int kind) {
        return reinterpret_cast<float4*>(shared.vectors[t][kind]);
      };
      const auto [decay, beta] = shared.gates[first + t];
      const float4 v = vector(2)[state.value_quad];
      const int column = first + t;
      const u32 skipped = shared.skipped[column];
      if (parent_of(column, skipped) != reached) {
        __syncthreads();  // Other threads wrote the records.
        replay(depth_of(column, skipped), skipped);
        reached = parent_of(column, skipped);
      }
      const auto delta_from = [&](float4 known) -> float4 {
        return {beta * (v.x - known.x), beta * (v.y - known.y), beta * (v.z - known.z),
                beta * (v.w - known.w)};
      };
      float4 delta, mixed;
      if (column + 1 < span.count && parent_of(column + 1, shared.skipped[column + 1]) != column) {
        delta = delta_from(state.read_faded(decay, vector(1)));
        mixed = state.read_written(decay, delta, vector(1), vector(0));
      } else {
        state.load_keys(vector(1), keys);
        state.fade(decay);
        delta = delta_from(state.read(keys));
        state.write(delta, keys);
        state.load_keys(vector(0), keys);
        mixed = state.read(keys);
        reached = column;
      }
      __syncwarp();
      Record* saved = record(column);
      if (state.key_lane == 0)
        vector(2)[state.value_quad] = mixed, saved->delta[state.value_quad] = delta;
      if (state.key_lane == 1) saved->key[state.value_quad] = vector(1)[state.value_quad];
      if (threadIdx.x == 2) saved->decay = decay;
    }
    __syncthreads();

    if (team < min(kPassTokens, op.width - first)) {
      const Eight mixed =
          team < count ? Eight::load(shared.vectors[team][2] + 8 * lane) * kQueryScale : Eight{};
      const Eight out = gated_norm(mixed, Eight::load(shared.gain + 8 * lane),
                                   Eight::unpack(shared.z[team][lane]), rule.eps);
      out.store(op.out + (size_t(first_row + team) * rule.value_heads + head) * kDeltaDim +
                8 * lane);
    }
  }
}

}  // namespace

void delta_round(Ptr<const bf16> x, Rows<const bf16> projected, const DeltaRule& rule,
                 const DeltaState& state, Ptr<const Span> spans, Rows<const u32> skipped,
                 int sequences, int width, Ptr<bf16> out, Stream stream) {
  require(width <= kMostTokens && width <= state.round_width, "delta_round: the round is too wide");
  require(rule.hidden % 8 == 0 && rule.hidden <= 8192,
          "delta_round: hidden must be a multiple of 8, up to 8192");
  launch(state.is_half ? round_kernel<true> : round_kernel<false>,
         dim3(rule.value_heads, sequences), kThreads, 0, stream,
         Round{x, projected, rule, state, spans, skipped, width, out});
}

}  // namespace capy
