// The ops of `linear/linear.h` for weights in ggml's block types, laid out as
// `formats/gguf_layouts.py` says.
#pragma once

#include "experts/experts.h"
#include "linear/linear.h"

namespace capy::gguf {

// A type of its own, so that no kernel for plain formats is given one.
struct Weight {
  // A segment's format is a plain one, or kPlainFormats plus the number of a layout. The lookup
  // table of a layout lies just before the segment's data.
  capy::Weight rows;
  // Whether there are two segments, whose rows take turns 16 at a time. Factors follow that order.
  bool interleaved;
};

__host__ __device__ inline int layout_of(const Segment& segment) {
  return int(segment.format) - kPlainFormats;
}

// Where the first of 16 stored rows belongs.
__host__ __device__ inline int place_of(const Weight& weight, int row) {
  if (!weight.interleaved) return row;
  return 2 * row < weight.rows.outputs ? 2 * row : 2 * row - weight.rows.outputs + 16;
}

// Calls `body(part, first row, whether it is plain)` for each longest run of segments that one
// kernel can take.
template <class Body>
void for_each_part(const Weight& weight, Body body) {
  const capy::Weight& all = weight.rows;
  for (int next = 0; next < all.segment_count;) {
    const bool plain = layout_of(all.segments[next]) < 0;
    const int first_row = all.segments[next].first_tile * kTileRows;
    capy::Weight part{{}, 0, all.factors + first_row, 0, all.inputs};
    for (; next < all.segment_count && (layout_of(all.segments[next]) < 0) == plain; ++next) {
      Segment& segment = part.segments[part.segment_count++] = all.segments[next];
      segment.first_tile -= first_row / kTileRows;
      part.outputs += segment.tiles * kTileRows;
    }
    if (next == all.segment_count) part.outputs = all.outputs - first_row;
    body(Weight{part, weight.interleaved}, first_row, plain);
  }
}

// The size of 32 rows in this layout.
size_t tile_bytes(int layout, int slabs);

void gemm(const Weight& weight, Rows<const bf16> x, int tokens, Rows<void> out, Epilogue epilogue,
          int parts, int sms, Stream stream);
void expand(const Weight& weight, Ptr<bf16> out, Stream stream);
void expand_fp8(const Weight& weight, Ptr<const float> scales, Ptr<u8> out, Stream stream);
void embed(const Weight& weight, Rows<const int> tokens, int sequences, int width, int first_id,
           Ptr<bf16> out, Stream stream);

// As in `experts/experts.h`. The routing's groups must have 8 visits.
void experts_swiglu(const Weight& bank, const Routing& routing, Rows<const bf16> x, Ptr<bf16> out,
                    Stream stream);
void experts_down(const Weight& bank, const Routing& routing, Rows<const bf16> x, Ptr<float> out,
                  Stream stream);

}  // namespace capy::gguf
