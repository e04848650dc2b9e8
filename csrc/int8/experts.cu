// A group of visits times its expert, in int8.
//
// An expert sees too few tokens to repay a copy of its weights. So a warp rotates and rounds a tile
// in registers, as it goes. A block's warps read the same tokens, which then come from L1.
#include "experts/product.cuh"
#include "int8/int8.h"
#include "int8/rotated_tile.cuh"

namespace capy::int8 {
namespace {

using experts::kWarps, experts::Products;
constexpr int kOctets = kGroupVisits / 8;

// Grid: runs of an expert's tiles, groups.
__global__ void __launch_bounds__(kWarps * 32, 2)
    experts_kernel(const __grid_constant__ Products op, const __grid_constant__ RingSizes sizes,
                   const bf16* peaks, Rounded x) {
  extern __shared__ __align__(128) u8 rings[];
  __shared__ CopyRing<kDepth> copies[kWarps];
  // Where each visit's token starts in a slab of `x`, and which of its chunks comes first.
  __shared__ int places[kGroupVisits];
  __shared__ float token_factors[kGroupVisits];
  release_and_await();
  const int lane = threadIdx.x % 32, warp = uniform(threadIdx.x / 32);
  const int tile = blockIdx.x * kWarps + warp;
  const int expert = op.routing.group_experts[blockIdx.y], bank_tile = expert * op.tiles + tile;
  const int* visits = op.routing.group_visits + blockIdx.y * kGroupVisits;
  if (expert < 0) return;
  if (threadIdx.x < kGroupVisits) {
    const int visit = max(visits[threadIdx.x], 0);
    const int token = op.swiglu ? visit % op.routing.tokens : visit;
    places[threadIdx.x] = x.int8_chunk(0, token, 0) - x.codes;
    token_factors[threadIdx.x] = x.factors[token];
  }
  __syncthreads();
  if (tile >= op.tiles) return;

  RotatedTile weights(op.bank, sizes, bank_tile, 0, x.slabs(), rings + warp * sizes.ring_bytes,
                      copies[warp]);
  const auto row_of = [&](int i) { return bank_tile * kTileRows + 8 * i + lane / 4; };
  float gains[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) gains[i] = gain_of(op.bank.factors[row_of(i)], peaks[row_of(i)]);
  const int octets = __popc(__ballot_sync(kAllLanes, lane < kOctets && visits[8 * lane] >= 0));
  int sums[2][kOctets][4] = {};
#pragma unroll 1
  for (int slab = 0; slab < x.slabs(); ++slab) {
    // The tokens arrive while the weights are rotated.
    uint4 tokens[kOctets], codes[4];
#pragma unroll
    for (int o = 0; o < kOctets; ++o) {
      const int place = places[8 * o + lane / 4] ^ lane % 4 * 16;
      tokens[o] = *reinterpret_cast<const uint4*>(x.int8_chunk(slab, 0, 0) + place);
    }
    weights.rotate_next(gains, weights.kCodeBias, [&](int i, const float (&values)[16]) {
      codes[i] = weights.to_codes(values);
    });
#pragma unroll
    for (int o = 0; o < kOctets; ++o) {
      if (o % 2 == 0 && o >= octets) break;  // An expert's last group is often mostly empty.
#pragma unroll
      for (int m = 0; m < 2; ++m) {
        const uint4 low = codes[2 * m], high = codes[2 * m + 1];
        mma_bytes(sums[m][o], {low.x, high.x, low.y, high.y}, tokens[o].x, tokens[o].y);
        mma_bytes(sums[m][o], {low.z, high.z, low.w, high.w}, tokens[o].z, tokens[o].w);
      }
    }
  }

  float results[1][2][kOctets][4];
#pragma unroll
  for (int i = 0; i < 2 * kOctets; ++i) {
    const int o = i / 2, e = i % 2;
    const float factor = token_factors[8 * o + lane % 4 * 2 + e];
#pragma unroll
    for (int j = 0; j < 4; ++j)
      results[0][j / 2][o][j % 2 * 2 + e] = sums[j / 2][o][j % 2 * 2 + e] * factor;
  }
  const auto row_factor = [&](int row) { return factor_of(peaks[row]); };
  experts::write(op, visits, tile, bank_tile, row_factor, results);
}

void launch_products(const gguf::Weight& bank, const bf16* peaks, Products op, const Rounded& x,
                     Stream stream) {
  require(!bank.interleaved && op.routing.group_size == kGroupVisits,
          "experts: int8 needs one type for gate and up, and groups of 64");
  experts::count_tiles(op);
  const RingSizes sizes(op.bank);
  const dim3 grid(ceil_div(op.tiles, kWarps), op.routing.groups);
  launch(experts_kernel, grid, kWarps * 32, kWarps * sizes.ring_bytes, stream, op, sizes, peaks, x);
}

}  // namespace

void experts_swiglu(const gguf::Weight& bank, Ptr<const bf16> peaks, const Routing& routing,
                    const Rounded& x, Ptr<bf16> out, Stream stream) {
  launch_products(bank, peaks, {bank.rows, routing, {}, out, nullptr}, x, stream);
}

void experts_down(const gguf::Weight& bank, Ptr<const bf16> peaks, const Routing& routing,
                  const Rounded& x, Ptr<float> out, Stream stream) {
  launch_products(bank, peaks, {bank.rows, routing, {}, nullptr, out}, x, stream);
}

}  // namespace capy::int8
