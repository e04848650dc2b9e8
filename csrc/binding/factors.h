// The check that every reader of a product's factors makes.
#pragma once

#include "common/views.h"
#include "rounding/factors.h"

namespace capy::binding {

// Python's None gives null factors.
inline Factors factors_for(const Factors* factors, int tokens, int columns) {
  require(!factors || (factors->tokens == tokens && factors->columns == columns),
          "the factors belong to a product of another shape");
  return factors ? *factors : Factors{};
}

}  // namespace capy::binding
