// A group of visits times its expert, in int8.
//
// An expert sees too few tokens to repay a copy of its weights. So a warp rotates and rounds a tile
// in registers, as it goes. A block's warps read the same tokens, which then come from L1.
#include "experts/product.cuh"
#include "int8/int8.h"
#include "int8/rotated_slab.cuh"

namespace capy::int8 {
namespace {

using experts::kWarps, experts::Products;
constexpr int kOctets = kGroupVisits / 8;

// Grid: runs of an expert's tiles, groups.
__global__ void __launch_bounds__(kWarps * 32, 2)
    experts_kernel(const __grid_constant__ Products op, const bf16* peaks, Rounded x) {
  // Where each visit's token starts in a slab of `x`, and which of its chunks comes first.
  __shared__ int places[kGroupVisits];
  release_and_await();
  const int lane = threadIdx.x % 32, tile = blockIdx.x * kWarps + threadIdx.x / 32;
  const int expert = op.routing.group_experts[blockIdx.y], bank_tile = expert * op.tiles + tile;
  const int* visits = op.routing.group_visits + blockIdx.y * kGroupVisits;
  if (expert < 0) return;
  const auto token_of = [&](int index) {
    return op.swiglu ? max(visits[index], 0) % op.routing.tokens : max(visits[index], 0);
  };
  if (threadIdx.x < kGroupVisits)
    places[threadIdx.x] = x.int8_chunk(0, token_of(threadIdx.x), 0) - x.codes;
  __syncthreads();
  if (tile >= op.tiles) return;
  const int octets = __popc(__ballot_sync(kAllLanes, lane < kOctets && visits[8 * lane] >= 0));

  const auto row_of = [&](int i) { return bank_tile * kTileRows + 8 * i + lane / 4; };
  float gains[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) gains[i] = gain_of(op.bank.factors[row_of(i)], peaks[row_of(i)]);
  const RotatedSlabs slabs(op.bank, bank_tile, lane, gains);
  int sums[2][kOctets][4] = {};
#pragma unroll 1
  for (int slab = 0; slab < x.slabs(); ++slab) {
    uint4 codes[4];
    slabs.rotate(slab, [&](int i, const float (&values)[16]) { codes[i] = slabs.to_codes(values); });
    const u8* tokens = x.int8_chunk(slab, 0, 0);
    // An expert's last group is often half empty.
#pragma unroll
    for (int first = 0; first < kOctets; first += 4) {
      if (first >= octets) break;
      uint4 b[4];
#pragma unroll
      for (int o = 0; o < 4; ++o) {
        const int place = places[8 * (first + o) + lane / 4] ^ lane % 4 * 16;
        b[o] = *reinterpret_cast<const uint4*>(tokens + place);
      }
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int o = i / 2, m = i % 2;
        const uint4 low = codes[2 * m], high = codes[2 * m + 1];
        mma_bytes(sums[m][first + o], {low.x, high.x, low.y, high.y}, b[o].x, b[o].y);
        mma_bytes(sums[m][first + o], {low.z, high.z, low.w, high.w}, b[o].z, b[o].w);
      }
    }
  }

  float results[1][2][kOctets][4];
#pragma unroll
  for (int i = 0; i < 2 * kOctets; ++i) {
    const int o = i / 2, e = i % 2;
    const float factor = x.factors[token_of(8 * o + lane % 4 * 2 + e)];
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
  const dim3 grid(ceil_div(op.tiles, kWarps), op.routing.groups);
  launch(experts_kernel, grid, kWarps * 32, 0, stream, op, peaks, x);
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
