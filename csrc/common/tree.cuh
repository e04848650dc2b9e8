// A round's columns as a tree. `skipped` has a bit for each earlier column that is not an ancestor
// of the one at hand; see `ops/batch.py`.
#pragma once

#include "common/ptx.cuh"

namespace capy {

constexpr int kMostTreeColumns = 16;

__device__ inline int depth_of(int column, u32 skipped) { return column - __popc(skipped); }

// The column at `depth` on the path that `skipped` describes.
__device__ inline int column_at(int depth, u32 skipped) {
  int column = depth;
  for (; skipped && __ffs(skipped) - 1 <= column; skipped &= skipped - 1) ++column;
  return column;
}

}  // namespace capy
