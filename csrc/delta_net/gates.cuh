// A round's gates: the products a and b of a token with one value head's two rows.
//
// A sum is cut into kGateParts, each by one warp, so its order is the same in any block.
#pragma once

#include "delta_net/rule.cuh"

namespace capy {

constexpr int kGateParts = 8, kGateTokens = 4;
// A lane loads eight columns at a time, and all the parts together so many.
constexpr int kGateLoadColumns = 8 * 32 * kGateParts, kMostGateLoads = 4;

__device__ __forceinline__ void add_gate_products(float (&sums)[4], uint4 a, uint4 b, uint4 x) {
  mma(sums, {a.x, b.x, a.y, b.y}, x.x, x.y);
  mma(sums, {a.z, b.z, a.w, b.w}, x.z, x.w);
}

// One warp's part of the head's two rows.
class GateRows {
 public:
  __device__ __forceinline__ GateRows(const DeltaRule& rule, int head, int part)
      : hidden_(rule.hidden), first_column_(8 * (32 * part + threadIdx.x % 32)), part_(part) {
    const Activations<const bf16> rows{rule.gates, rule.hidden};
#pragma unroll
    for (int i = 0; i < kMostGateLoads; ++i)
      a_[i] = load(rows, head, i), b_[i] = load(rows, rule.value_heads + head, i);
  }

  // Leaves its part of a and b for kGateTokens rows of `x`, of which `count` exist.
  __device__ __forceinline__ void multiply(Activations<const bf16> x, int first_row, int count,
                                           float2 (*parts)[kGateParts]) const {
    uint4 inputs[kMostGateLoads][kGateTokens];  // all in flight before the first is used
#pragma unroll
    for (int n = 0; n < kMostGateLoads * kGateTokens; ++n) {
      const int i = n / kGateTokens, t = n % kGateTokens;
      inputs[i][t] = t < count ? load(x, first_row + t, i) : uint4{};
    }
    // As a product whose columns are the lanes' own pairs: the diagonal holds their sums.
    float sums[kGateTokens][4] = {};
#pragma unroll
    for (int n = 0; n < kMostGateLoads * kGateTokens; ++n) {
      const int i = n / kGateTokens, t = n % kGateTokens;
      add_gate_products(sums[t], a_[i], b_[i], inputs[i][t]);
    }
    const int lane = threadIdx.x % 32, odd = lane / 4 % 2;
    const bool on_diagonal = lane % 4 == lane / 8;
#pragma unroll
    for (int t = 0; t < kGateTokens; ++t) {
      const float (&c)[4] = sums[t];
      const float2 total = {lane_sum(on_diagonal ? odd ? c[1] : c[0] : 0),
                            lane_sum(on_diagonal ? odd ? c[3] : c[2] : 0)};
      if (lane == 0) parts[t][part_] = total;
    }
  }

 private:
  __device__ __forceinline__ uint4 load(Activations<const bf16> rows, int row, int i) const {
    const int step = kGateLoadColumns * i;
    const bf16* source = rows.at(row, first_column_) + rows.offset(0, step);
    return first_column_ + step < hidden_ ? *reinterpret_cast<const uint4*>(source) : uint4{};
  }

  const int hidden_, first_column_, part_;
  uint4 a_[kMostGateLoads], b_[kMostGateLoads];
};

// A token's decay and beta.
__device__ inline float2 gates_of(const float2 (&parts)[kGateParts], float decay_rate,
                                  float dt_bias) {
  float2 sums = {};
  for (const float2 part : parts) sums.x += part.x, sums.y += part.y;
  return {__expf(log_decay(sums.x, decay_rate, dt_bias)), sigmoid(sums.y)};
}

}  // namespace capy
