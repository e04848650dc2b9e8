// How a kernel applies the factors of `factors.h`.
#pragma once

#include "common/numeric.cuh"
#include "rounding/factors.h"

namespace capy {

// Eight results of a product, from `column` on, times their factors.
__device__ inline Eight with_factors(const Eight& values, Factors factors, int token, int column) {
  if (!factors.of_tokens) return values;
  return values * factors.of_tokens[token] * Eight::load(factors.of_columns + column);
}

}  // namespace capy
