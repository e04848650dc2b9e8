// The product of int8 tokens and int8 weights. Its sums are exact, so no tiling changes a bit.
//
// A warp multiplies 64 tokens by 64 rows. Slabs of both operands pass through a ring in shared
// memory, and each half of a slab is in registers while the half before it is multiplied.
#include "common/copy.cuh"
#include "common/launch.cuh"
#include "common/numeric.cuh"
#include "int8/int8.h"

namespace capy::int8 {
namespace {

struct Gemm {
  Rounded x, weight;
  bf16* out;
  bool swiglu;
};

template <int kRowWarps_, int kStages_>
struct Tile {
  static constexpr int kRowWarps = kRowWarps_, kStages = kStages_;
  static constexpr int kTokens = 128, kRows = 64 * kRowWarps, kThreads = 64 * kRowWarps;
  static constexpr int kStageBytes = (kTokens + kRows) * kSlabColumns;
};

// MMA row or column `n` of the first matrix of a pair is this one of 16; the second's is two on. So
// a lane's four results for a token are consecutive.
__device__ inline int spread(int n) { return n / 2 * 4 + n % 2; }

// [16 tokens][8 weight rows], each laid out as the C operand of `mma_bytes`.
using Sums = int[4][8][4];

// Half a slab of a warp's operands, 16 rows to an element.
struct Fragments {
  uint4 tokens[4], weights[4];

  __device__ __forceinline__ void add_product_to(Sums& sums) const {
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      // Each MMA shares an operand with the one before it.
      const int m = i / 8, n = m % 2 ? 7 - i % 8 : i % 8;
      const uint4 a = tokens[m], b = weights[n / 2];
      mma_bytes(sums[m][n], {a.x, a.y, a.z, a.w}, n % 2 ? b.z : b.x, n % 2 ? b.w : b.y);
    }
  }
};

__device__ __forceinline__ void write(const Gemm& op, const Sums& sums, int first_token,
                                      int first_row) {
  const int lane = threadIdx.x % 32, rows = op.weight.rows, own = lane % 4 * 4;
  float4 row_factors[4];
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    const int row = min(first_row + 16 * j + own, rows - 4);
    row_factors[j] = *reinterpret_cast<const float4*>(op.weight.factors + row);
  }
  const auto token_of = [&](int i) {
    return first_token + i / 2 * 16 + spread(lane / 4) + i % 2 * 2;
  };
  float token_factors[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) token_factors[i] = op.x.factors[min(token_of(i), op.x.rows - 1)];
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    if (token_of(i) >= op.x.rows) continue;
    const auto results = [&](int j) {
      const int *low = sums[i / 2][2 * j] + i % 2 * 2, *high = sums[i / 2][2 * j + 1] + i % 2 * 2;
      const float factor = token_factors[i];
      const float4 f = row_factors[j];
      return float4{low[0] * factor * f.x, low[1] * factor * f.y, high[0] * factor * f.z,
                    high[1] * factor * f.w};
    };
    const auto store = [&](size_t index, float4 x) {
      *reinterpret_cast<uint2*>(op.out + index + own) = {pack_pair(x.x, x.y), pack_pair(x.z, x.w)};
    };
#pragma unroll
    for (int j = 0; j < 4; j += 2) {
      const int row = first_row + 16 * j;
      const size_t index = size_t(token_of(i)) * rows + row;
      const float4 a = results(j), b = results(j + 1);
      if (row >= rows) continue;
      if (op.swiglu) {
        store(index / 2, {silu(a.x) * b.x, silu(a.y) * b.y, silu(a.z) * b.z, silu(a.w) * b.w});
      } else {
        store(index, a);
        if (row + 16 < rows) store(index + 16, b);
      }
    }
  }
}

// Grid: tokens, rows. Blocks that run together then share their weights.
template <class Tile>
__global__ void __launch_bounds__(Tile::kThreads, 256 / Tile::kThreads)
    gemm_kernel(const __grid_constant__ Gemm op) {
  extern __shared__ __align__(128) u8 ring[];
  constexpr int kStages = Tile::kStages, kTokenBytes = Tile::kTokens * kSlabColumns;
  __shared__ BlockCopyBarrier<Tile::kThreads> barriers[kStages];
  const int lane = threadIdx.x % 32, warp = uniform(threadIdx.x / 32);
  const int slabs = op.x.slabs();
  const int first_token = blockIdx.x * Tile::kTokens, first_row = blockIdx.y * Tile::kRows;
  const int warp_token = warp % 2 * 64, warp_row = warp / 2 * 64;

  // What stands in for absent rows is harmless.
  const u32 token_bytes = min(Tile::kTokens, op.x.rows - first_token) * kSlabColumns,
            weight_bytes = min(Tile::kRows, op.weight.rows - first_row) * kSlabColumns;
  const auto fetch = [&](int slab, int stage) {
    if (slab >= slabs) return;
    u8* bytes = ring + stage * Tile::kStageBytes;
    barriers[stage].fill(warp, slab, token_bytes + weight_bytes, [&](auto copy) {
      copy(bytes, op.x.int8_chunk(slab, first_token, 0), token_bytes);
      copy(bytes + kTokenBytes, op.weight.int8_chunk(slab, first_row, 0), weight_bytes);
    });
  };
  const auto place = [&](int row, int chunk) {
    return (row + spread(lane % 8)) * kSlabColumns + (chunk ^ lane % 8 / 2) * 16;
  };
  const int token_place = place(warp_token + lane / 8 % 2 * 2, lane / 16),
            weight_place = kTokenBytes + place(warp_row + lane / 16 * 2, lane / 8 % 2);
  const auto load = [&](int stage, int half, Fragments& into) {
    const u8* bytes = ring + stage * Tile::kStageBytes;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      into.weights[i] = load_matrices(bytes + (weight_place ^ 32 * half) + 16 * kSlabColumns * i);
#pragma unroll
    for (int i = 0; i < 4; ++i)
      into.tokens[i] = load_matrices(bytes + (token_place ^ 32 * half) + 16 * kSlabColumns * i);
  };

  if (threadIdx.x < kStages) barriers[threadIdx.x].init();
  __syncthreads();
  await_previous_kernel();
  fence_global_for_copies();
#pragma unroll 1
  for (int slab = 0; slab < kStages; ++slab) fetch(slab, slab);
  Sums sums = {};
  Fragments first, second;
  barriers[0].wait(0);
  load(0, 0, first);
  u32 stage = 0, parity = 0;
#pragma unroll 1
  for (int slab = 0; slab < slabs; ++slab) {
    const u32 spent = stage;
    if (++stage == kStages) stage = 0, parity ^= 1;
    load(spent, 1, second);
    first.add_product_to(sums);
    __syncthreads();
    fetch(slab + kStages, spent);
    if (slab + 1 < slabs) barriers[stage].wait(parity);
    load(stage, 0, first);
    second.add_product_to(sums);
  }
  release_next_kernel();
  write(op, sums, first_token + warp_token, first_row + warp_row);
}

template <class Tile>
void launch_tiles(const Gemm& op, Stream stream) {
  const dim3 grid(ceil_div(op.x.rows, Tile::kTokens), ceil_div(op.weight.rows, Tile::kRows));
  launch(gemm_kernel<Tile>, grid, Tile::kThreads, Tile::kStages * Tile::kStageBytes, stream, op);
}

}  // namespace

void gemm(const Rounded& x, const Rounded& weight, Ptr<bf16> out, bool swiglu, bool wide,
          Stream stream) {
  require(weight.rows % (swiglu ? 32 : 16) == 0, "int8_gemm: the weight has a partial run of rows");
  const Gemm op{x, weight, out, swiglu};
  wide ? launch_tiles<Tile<4, 4>>(op, stream) : launch_tiles<Tile<2, 3>>(op, stream);
}

}  // namespace capy::int8
