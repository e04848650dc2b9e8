// The wide GEMM of ggml's block types.
#include "gguf/layouts.cuh"
#include "linear/wide.cuh"
#include "linear/wide.h"

namespace capy::gguf {
namespace {

template <int kNumber>
struct Decoder {
  // A stage's slabs share its factors, so a buffer holds them all.
  static constexpr int kSlabs = kStageSlabs, kBufferSlabs = kStageSlabs;
  static constexpr int kStageBytes = Slab<kNumber>::kStageBytes,
                       kLaneColumns = Slab<kNumber>::kLaneColumns;

  Table table;

  __device__ __forceinline__ Slab<kNumber> slab(const u8* stage, int index, int lane) const {
    return {stage, index, table, lane};
  }
};

// These decoders leave no registers for more tiles, and their tables no shared memory for more
// tokens.
struct Layouts : wide::Shape<3, 4> {
  static wide::Sizes sizes(const Segment& segment) {
    const Layout& layout = kLayouts[layout_of(segment)];
    return {kStageSlabs, layout.stage_bytes(), layout.stage_bytes(), layout.table_bytes()};
  }

  template <class Body>
  __device__ __forceinline__ static void with_decoder(const Segment& segment, const u8* shared,
                                                      u32 table_offset, Body body) {
    with_layout(layout_of(segment), [&]<int kNumber>() {
      body(Decoder<kNumber>{{shared, table_offset}});
    });
  }
};

}  // namespace

void wide_gemm(const capy::Weight& weight, bool interleaved, Rows<const bf16> x, int tokens,
               Rows<void> out, Epilogue epilogue, int parts, int sms, Stream stream) {
  wide::launch_gemm<Layouts>({weight, interleaved, x, tokens, out, epilogue, parts}, sms, stream);
}

}  // namespace capy::gguf
