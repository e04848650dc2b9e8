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
// A warp's ring holds kDepth stages of two slabs.
constexpr int kDepth = 2, kStageSlabs = gguf::kStageSlabs;

struct StageBytes {
  int of_segment[Weight::kMostSegments];
};

// Grid: runs of an expert's tiles, groups.
__global__ void __launch_bounds__(kWarps * 32, 2)
    experts_kernel(const __grid_constant__ Products op, const __grid_constant__ StageBytes sizes,
                   const bf16* peaks, Rounded x) {
  extern __shared__ __align__(128) u8 rings[];
  __shared__ CopyRing<kDepth> all_copies[kWarps];
  // Where each visit's token starts in a slab of `x`, and which of its chunks comes first.
  __shared__ int places[kGroupVisits];
  release_and_await();
  const int lane = threadIdx.x % 32, warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);
  const int tile = blockIdx.x * kWarps + warp;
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

  const Segment& segment = segment_of(op.bank, bank_tile);
  const int bytes = sizes.of_segment[&segment - op.bank.segments];
  const int stages = op.bank.slabs() / kStageSlabs;
  const u8* weights = segment.data + size_t(bank_tile - segment.first_tile) * stages * bytes;
  CopyRing<kDepth>& copies = all_copies[warp];
  const auto buffer_of = [&](int stage) {
    return rings + warp * op.ring_bytes + stage % kDepth * bytes;
  };
  const auto fetch = [&](int stage) {
    if (stage >= stages) return copies.skip();
    copies.fill(stage % kDepth, lane, bytes,
                [&](auto copy) { copy(buffer_of(stage), weights + stage * bytes, bytes); });
  };
  copies.init(lane);
  for (int stage = 0; stage < kDepth; ++stage) fetch(stage);
  __syncwarp();

  const auto row_of = [&](int i) { return bank_tile * kTileRows + 8 * i + lane / 4; };
  float gains[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) gains[i] = gain_of(op.bank.factors[row_of(i)], peaks[row_of(i)]);
  const RotatedSlabs slabs(segment, lane, gains);
  const int octets = __popc(__ballot_sync(kAllLanes, lane < kOctets && visits[8 * lane] >= 0));
  int sums[2][kOctets][4] = {};
#pragma unroll 1
  for (int slab = 0; slab < x.slabs(); ++slab) {
    const int stage = slab / kStageSlabs;
    if (slab % kStageSlabs == 0) copies.wait(stage % kDepth, stage / kDepth % 2);
    // The tokens arrive while the weights are rotated.
    uint4 tokens[kOctets], codes[4];
#pragma unroll
    for (int o = 0; o < kOctets; ++o) {
      const int place = places[8 * o + lane / 4] ^ lane % 4 * 16;
      tokens[o] = *reinterpret_cast<const uint4*>(x.int8_chunk(slab, 0, 0) + place);
    }
    slabs.rotate(buffer_of(stage), slab % kStageSlabs,
                 [&](int i, const float(&values)[16]) { codes[i] = slabs.to_codes(values); });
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
    __syncwarp();
    if (slab % kStageSlabs == kStageSlabs - 1) fetch(stage + kDepth);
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
  StageBytes sizes{};
  for (int i = 0; i < op.bank.segment_count; ++i) {
    const Segment& segment = op.bank.segments[i];
    const int layout = gguf::layout_of(segment);
    sizes.of_segment[i] = layout < 0 ? tile_bytes(segment.format, kStageSlabs)
                                     : gguf::tile_bytes(layout, kStageSlabs);
    op.ring_bytes = std::max(op.ring_bytes, kDepth * sizes.of_segment[i]);
  }
  const dim3 grid(ceil_div(op.tiles, kWarps), op.routing.groups);
  launch(experts_kernel, grid, kWarps * 32, kWarps * op.ring_bytes, stream, op, sizes, peaks, x);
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
