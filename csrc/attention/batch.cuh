// Where a batch's rows lie in their spans.
#pragma once

#include "attention/attention.h"
#include "common/tree.cuh"

namespace capy {

__device__ inline int first_row_of(const Batch& batch, int sequence) {
  if (!batch.prefill) return sequence * batch.width;
  int row = 0;
  for (int earlier = 0; earlier < sequence; ++earlier) row += batch.spans[earlier].count;
  return row;
}

__device__ inline u32 skipped_at(const Batch& batch, int sequence, int column) {
  return batch.skipped.data ? batch.skipped[sequence][column] : 0;
}

// One row of a batch. Padding in a prefill counts as columns past the end of the last span.
struct Token {
  int sequence = 0, column;
  Span span;
  u32 skipped;

  __device__ Token(const Batch& batch, int row) : column(row) {
    if (batch.prefill) {
      for (int next = 1, first_row = 0; next < batch.sequences; ++next) {
        first_row += batch.spans[next - 1].count;
        if (row >= first_row) sequence = next, column = row - first_row;
      }
    } else {
      sequence = row / batch.width, column = row % batch.width;
    }
    span = batch.spans[sequence], skipped = skipped_at(batch, sequence, column);
  }

  __device__ bool is_padding() const { return column >= span.count; }
  __device__ int depth() const { return depth_of(column, skipped); }

  // Where the cache holds the key that this token sees at `position`.
  __device__ int slot_of(int position) const {
    return position < span.start ? position
                                 : span.start + column_at(position - span.start, skipped);
  }
};

}  // namespace capy
