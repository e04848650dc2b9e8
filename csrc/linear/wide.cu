// The wide GEMM of the plain formats.
#include "linear/wide.cuh"
#include "linear/wide.h"

namespace capy {
namespace {

template <Format F>
struct Decoder : PlainDecoder<F, F == Format::kNvfp4> {
  static constexpr int kBufferSlabs = 1;
};

// Scales that follow the MMAs need registers, which leave room for three tiles.
struct AnyFormats : wide::Shape<3, 8> {
  static wide::Sizes sizes(const Segment& segment) {
    const Format format = segment.format;
    return {stage_slabs(format), stage_bytes(format), slab_bytes(format), 0};
  }

  template <class Body>
  __device__ __forceinline__ static void with_decoder(const Segment& segment, const u8*, u32,
                                                      Body body) {
    with_format(segment.format, [&]<Format F>() { body(Decoder<F>{}); });
  }
};

bool is_all(const Weight& weight, Format format) {
  return std::all_of(weight.segments, weight.segments + weight.segment_count,
                     [&](const Segment& segment) { return segment.format == format; });
}

}  // namespace

bool suits_wide_gemm(const Weight& weight, int tokens) {
  return tokens > (is_all(weight, Format::kNvfp4) ? 16 : 32);
}

void wide_gemm(const Weight& weight, Rows<const bf16> x, int tokens, Rows<void> out,
               Epilogue epilogue, int parts, int sms, Stream stream) {
  if (is_all(weight, Format::kNvfp4) || is_all(weight, Format::kFp8))
    return wide_float_gemm(weight, x, tokens, out, epilogue, parts, sms, stream);
  wide::launch_gemm<AnyFormats>({weight, false, x, tokens, out, epilogue, parts}, sms, stream);
}

}  // namespace capy
