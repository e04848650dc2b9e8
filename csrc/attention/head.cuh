// One head's vector, spread over head_dim / 8 neighbouring lanes: a block's x axis.
#pragma once

#include "common/numeric.cuh"

namespace capy {

struct HeadLanes {
  const int count = blockDim.x, index = threadIdx.x;
  const int first = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x % 32;
  const u32 mask = kAllLanes >> (32 - count) << first;

  // Over the lanes that hold the same aligned run of `values`.
  __device__ float sum(float x, int values) const { return lane_sum(x, values / 8, mask); }
  __device__ float max(float x, int values) const { return lane_max(x, values / 8, mask); }

  // The orthonormal Sylvester-Hadamard transform, which is its own inverse.
  __device__ Eight hadamard(Eight x) const {
#pragma unroll
    for (int step = 1; step < 8; step *= 2) {
      x = Eight::of([&](int i) { return i & step ? x[i ^ step] - x[i] : x[i] + x[i ^ step]; });
    }
    for (int step = 1; step < count; step *= 2) {
      x = Eight::of([&](int i) {
        const float other = __shfl_xor_sync(mask, x[i], step);
        return index & step ? other - x[i] : x[i] + other;
      });
    }
    return x * rsqrtf(8 * count);
  }
};

// A lane's four pairs of a query lie at this place and at 4, 8 and 12 words on. That transposes the
// pairs of each four lanes, so that a 16-byte load gives one MMA lane its operands.
template <class Element>
__device__ inline auto* query_pairs(Element* query, const HeadLanes& lanes) {
  using Word = std::conditional_t<std::is_const_v<Element>, const u32, u32>;
  return reinterpret_cast<Word*>(query) + lanes.index / 4 * 16 + lanes.index % 4;
}

}  // namespace capy
