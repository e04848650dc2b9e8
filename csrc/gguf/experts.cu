// The experts' products for banks with ggml's block types.
//
// There is one kernel for both products, in rounds and in prefill, since each shape must be
// compiled for every layout. It takes groups of 8 visits.
#include "experts/product.cuh"
#include "gguf/layouts.cuh"

namespace capy::gguf {
namespace {

// A block does too little work to repay a copy of the lookup table, so it is read where it lies.
template <int kNumber>
struct Decoder {
  static constexpr int kSlabs = kStageSlabs, kStageBytes = Slab<kNumber>::kStageBytes;
  static constexpr int kLaneColumns = Slab<kNumber>::kLaneColumns;

  const u8* segment_data;

  __device__ void await_tables() const {}
  __device__ Slab<kNumber> slab(const u8* stage, int index, int lane) const {
    return {stage, index, {segment_data - Slab<kNumber>::kTableBytes, 0}, lane};
  }
};

// The shared expert may be in a plain format where the others are in blocks, or the reverse.
struct AllDecoders {
  static int stage_bytes_of(const Segment& segment) {
    const int layout = layout_of(segment);
    return layout < 0 ? stage_bytes(segment.format) : kLayouts[layout].stage_bytes();
  }

  template <class Body>
  __device__ __forceinline__ static void with_decoder(const Segment& segment, Body body) {
    if (layout_of(segment) < 0) return experts::PlainDecoders::with_decoder(segment, body);
    with_layout(layout_of(segment), [&]<int kNumber>() { body(Decoder<kNumber>{segment.data}); });
  }
};

void launch_products(const Weight& bank, experts::Products op, Stream stream) {
  require(!bank.interleaved && op.bank.inputs % 32 == 0,
          "experts: gguf blocks need one type for gate and up, and multiples of 32 columns");
  experts::count_tiles(op);
  experts::launch_shape<experts::Shape<AllDecoders, 1, 1, 2, 2, experts::kWarps>>(op, stream);
}

}  // namespace

void experts_swiglu(const Weight& bank, const Routing& routing, Rows<const bf16> x, Ptr<bf16> out,
                    Stream stream) {
  launch_products(bank, {bank.rows, routing, x, out, nullptr}, stream);
}

void experts_down(const Weight& bank, const Routing& routing, Rows<const bf16> x, Ptr<float> out,
                  Stream stream) {
  launch_products(bank, {bank.rows, routing, x, nullptr, out}, stream);
}

}  // namespace capy::gguf
