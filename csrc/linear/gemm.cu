// The decode GEMM of the plain formats.
#include "common/launch.cuh"
#include "linear/block.cuh"
#include "linear/wide.h"

namespace capy {
namespace {

using namespace gemm_block;

// Grid: groups of tokens (adjacent, so that they share weights in L2), parts of K, tiles.
template <class Block, int kBlocksPerSm>
__global__ void __launch_bounds__(kWarps * 32,
                                  CAPY_BY_TARGET(kBlocksPerSm - (Block::kTokens > 8), kBlocksPerSm,
                                                 kBlocksPerSm - (Block::kTokens > 16)))
    gemm_kernel(const __grid_constant__ Gemm gemm) {
  extern __shared__ __align__(128) u8 rings[];
  __shared__ CopyRing<kDepth> copies[kWarps];
  __shared__ float factors[Block::kRows];
  if (threadIdx.x < Block::kRows)
    start_word_copy(&factors[threadIdx.x],
                    gemm.weight.factors + blockIdx.z * Block::kRows + threadIdx.x);

  Block block{gemm};
  const Segment& segment = segment_of(gemm.weight, block.first_tile);
  with_format(segment.format, [&]<Format F>() {
    constexpr bool kLoadsEarly = Block::kTokens <= (F == Format::kNvfp4 ? 16 : 8);
    block.multiply(PlainDecoder<F, kLoadsEarly>{}, segment, rings + block.warp * gemm.ring_bytes,
                   copies[block.warp]);
  });
  block.finish(rings, factors);
}

template <int kTiles, int kOctets, int kSlabsAhead, int kBlocksPerSm, bool kTiled = false>
void launch_gemm(Gemm gemm, int parts, int sms, Stream stream) {
  using Shape = Block<kTiles, kOctets, kSlabsAhead, 1, kTiled>;
  gemm.ring_bytes = std::max(Shape::kPartialBytes, Shape::Product::ring_bytes(gemm.weight));
  // With more tokens memory is not the limit, and the prefetch only holds up their loads.
  gemm.waiting_blocks = parts == 1 && kOctets == 1 ? kBlocksPerSm * sms : 0;
  const dim3 grid(ceil_div(gemm.tokens, Shape::kTokens), parts, gemm.weight.tiles() / kTiles);
  launch(gemm_kernel<Shape, kBlocksPerSm>, grid, kWarps * 32, kWarps * gemm.ring_bytes, stream,
         gemm);
}

}  // namespace

void gemm(const Weight& weight, Activations<const bf16> x, int tokens, Activations<void> out,
          Epilogue epilogue, int parts, int sms, Stream stream) {
  require(weight.inputs % 8 == 0 && x.stride % 8 == 0, "gemm: rows of x must be multiples of 8");
  const Gemm gemm{weight, x, tokens, out, epilogue};
  if (x.tiled() && tokens <= 8) return launch_gemm<1, 1, 4, 5, true>(gemm, parts, sms, stream);
  if (x.tiled()) return launch_gemm<1, 2, 2, 5, true>(gemm, parts, sms, stream);
  if (tokens <= 8) return launch_gemm<1, 1, 4, 5>(gemm, parts, sms, stream);
  if (tokens <= 16) return launch_gemm<1, 2, 2, 5>(gemm, parts, sms, stream);
  // A few tokens beyond the wide kernel's full groups would cost it as much as another group.
  if (const int rest = tokens % kWideGroupTokens; parts == 1 && rest && rest <= 16) {
    const int first = tokens - rest, size = epilogue == Epilogue::kFloat ? 4 : 2;
    void* rest_out = static_cast<u8*>(out.data) + out.offset(first, 0) * size;
    capy::gemm(weight, x, first, out, epilogue, 1, sms, stream);
    return capy::gemm(weight, {x.at(first, 0), x.stride}, rest, {rest_out, out.stride}, epilogue, 1,
                      sms, stream);
  }
  if (suits_wide_gemm(weight, tokens))
    return wide_gemm(weight, {x.data, x.stride}, tokens, {out.data, out.stride}, epilogue, parts,
                     sms, stream);
  // Two tiles share each load of activations, but one spreads a single wave more evenly.
  if (!tiles_pair_up(weight) || weight.tiles() * parts <= 4 * sms) {
    return launch_gemm<1, 4, 1, 4>(gemm, parts, sms, stream);
  }
  launch_gemm<2, 4, 1, 3>(gemm, parts, sms, stream);
}

}  // namespace capy
