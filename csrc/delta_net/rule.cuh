// The formulas that rounds and prefill share.
#pragma once

#include "common/numeric.cuh"
#include "delta_net/delta_net.h"

namespace capy {

constexpr float kQueryScale = 0.08838834764f;  // 1 / sqrt(kDeltaDim)
constexpr int kHeadLanes = kDeltaDim / 8;

// The last block keeps the chain of dependent launches whole. The others make room.
__device__ inline void await_in_last_block() {
  if (blockIdx.x + 1 == gridDim.x && blockIdx.y + 1 == gridDim.y) await_previous_kernel();
}

__device__ inline u32 half_warp_mask() { return 0xffffu << (threadIdx.x & 16); }

__device__ inline float log_decay(float a, float decay_rate, float dt_bias) {
  const float x = a + dt_bias;
  return decay_rate * (x > 20 ? x : log1pf(__expf(x)));
}

// The value heads that share a key head all find its q and k here: kind is 0, 1, 2 for q, k, v.
__device__ inline int convolved_head(const DeltaRule& rule, int value_head, int kind) {
  return kind * rule.key_heads +
         (kind == 2 ? value_head : value_head / (rule.value_heads / rule.key_heads));
}

__device__ inline bf16* history_row(const DeltaRule& rule, const DeltaState& state, int seq_id,
                                    int position) {
  return state.history[seq_id] +
         (position + state.history_length) % state.history_length * rule.channels();
}

// One head's state, [value][key], in float32 or FP16.
template <bool kHalf>
class StoredMatrix {
 public:
  using Pair = std::conditional_t<kHalf, __half2, float2>;
  static constexpr int kBytes = kDeltaDim * kDeltaDim / 2 * sizeof(Pair);

  __device__ StoredMatrix(const DeltaState& state, int seq_id, int head)
      : bytes(state.matrix[seq_id] + head * kBytes) {}

  // By a whole block.
  __device__ void prefetch() const {
    if (threadIdx.x < kBytes / 4096) prefetch_to_l2(bytes + 4096 * threadIdx.x, 4096);
  }

  __device__ static float2 widen(Pair pair) {
    if constexpr (kHalf)
      return __half22float2(pair);
    else
      return pair;
  }

  __device__ static Pair narrow(float x, float y) {
    if constexpr (kHalf)
      return __floats2half2_rn(x, y);
    else
      return {x, y};
  }

  u8* const bytes;
};

// Half a warp holds a head in each of these.
__device__ inline Eight activate(const Eight& convolved, bool unit_length) {
  const Eight x = Eight::of([&](int i) { return silu(convolved[i]); });
  return unit_length ? x * rsqrtf(lane_sum(x.dot(x), kHeadLanes, half_warp_mask()) + 1e-6f) : x;
}

__device__ inline Eight gated_norm(const Eight& x, const Eight& gain, const Eight& z, float eps) {
  const float scale = rsqrtf(lane_sum(x.dot(x), kHeadLanes, half_warp_mask()) / kDeltaDim + eps);
  return Eight::of([&](int i) { return x[i] * scale * gain[i] * silu(z[i]); });
}

}  // namespace capy
