// A group of visits times its expert's packed weights, in rounds and in prefill alike.
//
// An expert's rows are short, so a warp takes its own tiles along all of K, and a block's warps
// read the same activations, which then come from L1. Only the first product of a round has too few
// tiles for that: there the warps share one. A visit's bits depend on the size of groups alone.
#pragma once

#include "common/launch.cuh"
#include "experts/experts.h"
#include "linear/gemm.cuh"

namespace capy::experts {

constexpr int kWarps = 4;

struct Products {
  Weight bank;
  Routing routing;
  Rows<const bf16> x;
  bf16* swiglu;  // x has a row for each token
  float* down;   // or for each visit
  int tiles, ring_bytes;
};

// Multiplies each sum by `factor_of(its row in the bank)`, and then by its gate or through SwiGLU.
template <int kTiles, int kOctets, class FactorOf>
__device__ __forceinline__ void write(const Products& op, const int* visits, int tile,
                                      int bank_tile, FactorOf factor_of,
                                      const float (&sums)[kTiles][2][kOctets][4]) {
  const int lane = thread_index() % 32;
  float factors[kTiles][2][2];
#pragma unroll
  for (int i = 0; i < 4 * kTiles; ++i) {
    factors[i / 4][i / 2 % 2][i % 2] = factor_of(bank_tile * kTileRows + 8 * i + lane / 4);
  }
#pragma unroll
  for (int column = 0; column < 2 * kOctets; ++column) {
    const int visit = visits[column / 2 * 8 + lane % 4 * 2 + column % 2];
    if (visit < 0) continue;
    const float gate = op.down ? op.routing.visit_gates[visit] : 0;
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) {
      const int t = i / 2, r = i % 2, row = 8 * r + lane / 4;
      const float low = sums[t][0][column / 2][2 * r + column % 2] * factors[t][0][r],
                  high = sums[t][1][column / 2][2 * r + column % 2] * factors[t][1][r];
      const size_t out_tile = size_t(visit) * op.tiles + tile + t;
      if (op.down) {
        op.down[kTileRows * out_tile + row] = gate * low;
        op.down[kTileRows * out_tile + row + 16] = gate * high;
      } else {
        op.swiglu[16 * out_tile + row] = silu(low) * high;
      }
    }
  }
}

// Adds to the first warp's sums those of the others, which pass through their spent rings.
__device__ __forceinline__ void gather(float (&sums)[2][1][4], u8* rings, int ring_bytes) {
  const int lane = thread_index() % 32, warp = thread_index() / 32;
  const auto place = [&](int w) { return reinterpret_cast<float*>(rings + w * ring_bytes) + lane; };
#pragma unroll
  for (int i = 0; i < 8; ++i) place(warp)[32 * i] = sums[i / 4][0][i % 4];
  __syncthreads();
  if (warp) return;
#pragma unroll
  for (int i = 8; i < 8 * kWarps; ++i) sums[i / 4 % 2][0][i % 4] += place(i / 8)[32 * (i % 8)];
}

// The formats that a kernel is compiled for.
struct PlainDecoders {
  static int stage_bytes_of(const Segment& segment) { return stage_bytes(segment.format); }

  // Calls `body` with the segment's decoder.
  template <class Body>
  __device__ __forceinline__ static void with_decoder(const Segment& segment, Body body) {
    with_format(segment.format, [&]<Format F>() { body(PlainDecoder<F>{}); });
  }
};

// kSharers warps take turns along K of the same kTiles tiles.
template <class Decoders_, int kTiles_, int kOctets_, int kSlabsAhead, int kDepth_, int kSharers_>
struct Shape {
  using Decoders = Decoders_;
  static constexpr int kTiles = kTiles_, kOctets = kOctets_, kDepth = kDepth_, kSharers = kSharers_;
  static constexpr int kBlockTiles = kWarps / kSharers * kTiles;
  template <int kUsedOctets>
  using Product = WarpProduct<kTiles, kUsedOctets, kSlabsAhead, kDepth>;
};

template <class Shape, int kOctets>
__device__ __forceinline__ void multiply(const Products& op, int expert, const int* visits,
                                         u8* rings, CopyRing<Shape::kDepth>* copies) {
  using Product = typename Shape::template Product<kOctets>;
  const int lane = threadIdx.x % 32, warp = uniform(threadIdx.x / 32);
  const int tile = blockIdx.x * Shape::kBlockTiles + warp / Shape::kSharers * Shape::kTiles;
  const int bank_tile = expert * op.tiles + tile, sharer = warp % Shape::kSharers;
  if (tile >= op.tiles) return;

  int rows[kOctets];
#pragma unroll
  for (int o = 0; o < kOctets; ++o) {
    const int visit = max(visits[8 * o + lane / 4], 0);
    rows[o] = (op.swiglu ? visit % op.routing.tokens : visit) * int(op.x.stride);
  }
  typename Product::Sums sums = {};
  const Segment& segment = segment_of(op.bank, bank_tile);
  Shape::Decoders::with_decoder(segment, [&]<class Decoder>(Decoder decoder) {
    const int stages = op.bank.slabs() / Decoder::kSlabs;
    const u8* weights =
        segment.data + size_t(bank_tile - segment.first_tile) * stages * Decoder::kStageBytes;
    Product::template stream<Shape::kSharers>(
        decoder, weights, stages, sharer, stages, op.x.data, op.bank.inputs,
        [&](int o) { return rows[o]; }, lane, rings + warp * op.ring_bytes, copies[warp], sums);
  });
  if constexpr (Shape::kSharers > 1) gather(sums[0], rings, op.ring_bytes);
  const auto factor_of = [&](int row) { return op.bank.factors[row]; };
  if (sharer == 0) write(op, visits, tile, bank_tile, factor_of, sums);
}

// Grid: runs of an expert's tiles, groups.
template <class Shape>
__global__ void __launch_bounds__(kWarps * 32, Shape::kSharers > 1 ? 4 : 2)
    experts_kernel(const __grid_constant__ Products op) {
  extern __shared__ __align__(128) u8 rings[];
  __shared__ CopyRing<Shape::kDepth> copies[kWarps];
  // The routing is just before the first product, and old enough to read early in the second.
  if (op.swiglu) await_previous_kernel();
  const int expert = op.routing.group_experts[blockIdx.y];
  const int* visits = op.routing.group_visits + blockIdx.y * 8 * Shape::kOctets;
  if (expert < 0) return;
  // An expert's last group is often mostly empty.
  if constexpr (Shape::kOctets == 4) {
    if (visits[16] < 0) return multiply<Shape, 2>(op, expert, visits, rings, copies);
  }
  multiply<Shape, Shape::kOctets>(op, expert, visits, rings, copies);
}

template <class Shape>
void launch_shape(Products op, Stream stream) {
  require(op.routing.group_size == 8 * Shape::kOctets, "experts: no kernel for this group size");
  for (int i = 0; i < op.bank.segment_count; ++i) {
    require(op.bank.segments[i].tiles % Shape::kTiles == 0 && op.tiles % Shape::kTiles == 0,
            "experts: large groups need pairs of tiles");
    const int stage_bytes = Shape::Decoders::stage_bytes_of(op.bank.segments[i]);
    op.ring_bytes = std::max(op.ring_bytes, Shape::kDepth * Shape::kTiles * stage_bytes);
  }
  const dim3 grid(ceil_div(op.tiles, Shape::kBlockTiles), op.routing.groups);
  launch(experts_kernel<Shape>, grid, kWarps * 32, kWarps * op.ring_bytes, stream, op);
}

// Fills in `op.tiles`, the tiles of one expert.
inline void count_tiles(Products& op) {
  op.tiles = op.bank.tiles() / (op.routing.experts + 1);
  require(op.tiles * kTileRows * (op.routing.experts + 1) == op.bank.outputs &&
              op.bank.inputs % 8 == 0 && op.x.stride % 8 == 0,
          "experts: each needs whole tiles, and rows of x must be multiples of 8");
}

}  // namespace capy::experts
