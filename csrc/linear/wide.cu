// The wide GEMM of the plain formats.
#include "linear/wide.cuh"
#include "linear/wide.h"

namespace capy {
namespace {

template <Format F>
struct Decoder : PlainDecoder<F, F == Format::kNvfp4> {
  static constexpr int kBufferSlabs = 1;
};

wide::Sizes plain_sizes(const Segment& segment) {
  const Format format = segment.format;
  return {stage_slabs(format), stage_bytes(format), slab_bytes(format), 0};
}

// Scales that follow the MMAs need registers, which leave room for three tiles.
struct AnyFormats : wide::Shape<3, 8> {
  static constexpr auto sizes = plain_sizes;

  template <class Body>
  __device__ __forceinline__ static void with_decoder(const Segment& segment, const u8*, u32,
                                                      Body body) {
    with_format(segment.format, [&]<Format F>() { body(Decoder<F>{}); });
  }
};

// The format of the models that we recommend has kernels of its own, with more tiles.
template <int kTiles, int kOctets>
struct OnlyNvfp4 : wide::Shape<kTiles, kOctets> {
  static constexpr bool kIsStraight = kOctets < 8 || CAPY_BY_TARGET(false, true, false);
  static constexpr auto sizes = plain_sizes;

  template <class Body>
  __device__ __forceinline__ static void with_decoder(const Segment&, const u8*, u32, Body body) {
    body(Decoder<Format::kNvfp4>{});
  }
};

bool is_all_nvfp4(const Weight& weight) {
  return std::all_of(weight.segments, weight.segments + weight.segment_count,
                     [](const Segment& segment) { return segment.format == Format::kNvfp4; });
}

}  // namespace

bool suits_wide_gemm(const Weight& weight, int tokens) {
  return tokens > (is_all_nvfp4(weight) ? 16 : 32);
}

void wide_gemm(const Weight& weight, Rows<const bf16> x, int tokens, Rows<void> out,
               Epilogue epilogue, int parts, int sms, Stream stream) {
  const wide::Gemm gemm{weight, false, x, tokens, out, epilogue, parts};
  if (!is_all_nvfp4(weight)) return wide::launch_gemm<AnyFormats>(gemm, sms, stream);
  const int block_tokens = wide::block_tokens(tokens, kWideGroupTokens);
  if (block_tokens <= 32) return wide::launch_gemm<OnlyNvfp4<5, 4>>(gemm, sms, stream);
  if (block_tokens <= 48) return wide::launch_gemm<OnlyNvfp4<4, 6>>(gemm, sms, stream);
  wide::launch_gemm<OnlyNvfp4<4, 8>>(gemm, sms, stream);
}

}  // namespace capy
