// Residual addition and RMSNorm of one token by one block, eight values to a thread.
#pragma once

#include "common/numeric.cuh"

namespace capy {

struct AddNorm {
  Parts parts;
  const float *residual, *gain;
  float eps;
  float* total;
  Activations<bf16> normed;

  int threads() const {
    require(parts.width % 8 == 0 && parts.width <= 8192,
            "add_norm: the width must be a multiple of 8, up to 8192");
    return 32 * ceil_div(parts.width, 256);
  }

  // Spare threads of the last warp repeat the last values, and store nothing.
  __device__ bool active() const { return 8 * threadIdx.x < parts.width; }
  __device__ int column() const { return min(8 * int(threadIdx.x), parts.width - 8); }
  __device__ size_t offset(int token) const { return size_t(token) * parts.width + column(); }

  __device__ Eight load_gain() const { return Eight::load(gain + column()); }
  __device__ Eight load_parts(int token) const { return sum_eight(parts, token, column()); }
  __device__ Eight load_residual(int token) const {
    return residual ? Eight::load(residual + offset(token)) : Eight{};
  }

  // Holds one block-wide barrier; a second call must be fenced from the first by another.
  __device__ void finish(int token, const Eight& sum, const Eight& gains) const {
    const Eight values = normalise(token, sum, gains);
    if (active()) values.store(normed.at(token, column()));
  }

  // All of `finish` but the store of the result.
  __device__ Eight normalise(int token, const Eight& sum, const Eight& gains) const {
    __shared__ float warp_squares[32];
    const int lane = threadIdx.x % 32;
    const float squares = lane_sum(active() ? sum.dot(sum) : 0);
    if (lane == 0) warp_squares[threadIdx.x / 32] = squares;
    if (active()) sum.store(total + offset(token));
    __syncthreads();
    const float all = lane_sum(lane < blockDim.x / 32 ? warp_squares[lane] : 0);
    // Spelled out, so that every kernel that inlines this rounds alike.
    const float scale = rsqrtf(fmaf(all, __frcp_rn(parts.width), eps));
    return sum * scale * gains;
  }
};

// The sum of two ranks' BF16 shares, rounded as NCCL rounds it.
__device__ inline Eight add_shares(const Eight& own, const Eight& peer) {
  return Eight::unpack((own + peer).pack());
}

}  // namespace capy
