// Products with packed weights. Contracts are in `ops/linear.py`, the layout in
// `formats/packing.py`.
#pragma once

#include "common/views.h"

namespace capy {

enum class Format { kDense, kFp8, kNvfp4, kQ4, kQ5, kQ6, kQ8, kFp8Groups, kQ4Zeros };
constexpr int kPlainFormats = int(Format::kQ4Zeros) + 1;
enum class Epilogue { kBf16, kFloat, kSwiglu };

constexpr int kTileRows = 32;
constexpr int kSlabColumns = 64;

struct Segment {
  Format format;
  int first_tile, tiles;
  const u8* data;
};

struct Weight {
  static constexpr int kMostSegments = 4;
  Segment segments[kMostSegments];
  int segment_count;
  const float* factors;  // one for each row, applied last
  int outputs, inputs;

  __host__ __device__ int slabs() const { return 2 * ceil_div(inputs, 2 * kSlabColumns); }
  __host__ __device__ int tiles() const { return ceil_div(outputs, kTileRows); }
};

// The size of 32 rows in this format.
size_t tile_bytes(Format format, int slabs);

// `out` has `parts * tokens` rows, of the type that the epilogue writes.
void gemm(const Weight& weight, Activations<const bf16> x, int tokens, Activations<void> out,
          Epilogue epilogue, int parts, int sms, Stream stream);
void expand(const Weight& weight, Ptr<bf16> out, Stream stream);
// To E4M3: row r of the weight divided by `scales[r]`.
void expand_fp8(const Weight& weight, Ptr<const float> scales, Ptr<u8> out, Stream stream);
void embed(const Weight& weight, Rows<const int> tokens, int sequences, int width, int first_id,
           Ptr<bf16> out, Stream stream);
void swiglu(Ptr<const bf16> gate_up, Ptr<bf16> out, i64 outputs, Stream stream);

}  // namespace capy
