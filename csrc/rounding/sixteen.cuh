// Sixteen consecutive values, which share a scale.
#pragma once

#include "common/numeric.cuh"

namespace capy {

struct Sixteen {
  Eight halves[2];

  __device__ explicit Sixteen(const bf16* p) : halves{Eight::load(p), Eight::load(p + 8)} {}
  __device__ float operator[](int i) const { return halves[i / 8][i % 8]; }

  __device__ float peak() const {
    float most = 0;
#pragma unroll
    for (int i = 0; i < 16; ++i) most = fmaxf(most, fabsf((*this)[i]));
    return most;
  }
};

}  // namespace capy
