// What launchers take in place of tensors. `binding/tensor.h` makes these from torch's.
#pragma once

#include <cuda_bf16.h>
#include <cuda_runtime_api.h>

#include <cstdint>
#include <stdexcept>

namespace capy {

using bf16 = __nv_bfloat16;
using u8 = uint8_t;
using u32 = uint32_t;
using i64 = int64_t;
using u64 = uint64_t;

// A target is a compute capability, such as 86 for sm_86.
constexpr int kFirstTargetWithDependentLaunch = 90, kFirstTargetWithBulkCopies = 90;

__host__ __device__ constexpr int ceil_div(int value, int unit) {
  return (value + unit - 1) / unit;
}

inline void require(bool condition, const char* what) {
  if (!condition) throw std::invalid_argument(what);
}

// A contiguous tensor, or null for None.
template <class T>
struct Ptr {
  T* data;
  __host__ __device__ operator T*() const { return data; }
};

// A tensor that is contiguous but for its first axis, or null for None.
template <class T>
struct Rows {
  T* data;
  i64 stride;
  __host__ __device__ T* operator[](i64 row) const { return data + row * stride; }
};

constexpr int kRunColumns = 32, kMostTiledTokens = 16;

// Tokens' values in runs of kRunColumns, which in plain rows follow each other; see `ops/tiles.py`.
template <class T>
struct Activations {
  T* data;
  i64 stride;  // from token to token
  int run_stride = kRunColumns;

  bool tiled() const { return run_stride != kRunColumns; }
  __host__ __device__ i64 offset(int token, u32 column) const {
    return token * stride + (column / kRunColumns * run_stride + column % kRunColumns);
  }
  __host__ __device__ T* at(int token, int column) const { return data + offset(token, column); }
};

// [count, tokens, width] in float32 or BF16, to be added over the first axis.
struct Parts {
  static constexpr int kFew = 8;
  const void* data;
  bool is_float;
  int count, tokens, width;

  // `sum_one` takes no more.
  bool few() const { return count <= kFew; }
};

// A matrix that kernels copy in boxes of kColumns columns; see `CopyBarrier::fill_box`.
struct Boxes {
  static constexpr int kColumns = 64, kRowBytes = kColumns * sizeof(bf16);
  // The copy engine's own description of all the rest.
  alignas(64) u8 tensor_map[128];
  Rows<const bf16> values;
  int rows, columns;
};

// One sequence's part in a pass; see `ops/batch.py`.
struct Span {
  int seq_id, start, count, commit;
  u32 skipped;
};

struct Stream {
  cudaStream_t handle;
};

}  // namespace capy
