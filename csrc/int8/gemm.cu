// The product of int8 tokens and int8 weights. Its sums are exact, so no tiling changes a bit.
//
// A warp multiplies 64 tokens by 64 rows. Slabs of both operands pass through a ring in shared
// memory, and each half of a slab is in registers while the half before it is multiplied.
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

// Copies kCount rows of an operand, a slab at a time. What stands in for absent rows is harmless.
template <int kCount, int kThreads>
class SlabCopies {
 public:
  __device__ SlabCopies(const Rounded& operand, int first_row)
      : from_(operand.codes + first_row * kSlabColumns + 16 * threadIdx.x),
        bytes_left_((operand.rows - first_row) * kSlabColumns - 16 * threadIdx.x),
        slab_bytes_(operand.rows * kSlabColumns) {}

  __device__ __forceinline__ void start_next(u8* to) {
#pragma unroll
    for (int offset = 0; offset < kCount * kSlabColumns; offset += 16 * kThreads) {
      if (offset < bytes_left_) start_chunk_copy(to + 16 * threadIdx.x + offset, from_ + offset);
    }
    from_ += slab_bytes_;
  }

 private:
  const u8* from_;
  int bytes_left_, slab_bytes_;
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
__global__ void __launch_bounds__(Tile::kThreads, 256 / Tile::kThreads) gemm_kernel(Gemm op) {
  extern __shared__ __align__(128) u8 ring[];
  constexpr int kStages = Tile::kStages, kTokenBytes = Tile::kTokens * kSlabColumns;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, slabs = op.x.slabs();
  const int first_token = blockIdx.x * Tile::kTokens, first_row = blockIdx.y * Tile::kRows;
  const int warp_token = warp % 2 * 64, warp_row = warp / 2 * 64;

  SlabCopies<Tile::kTokens, Tile::kThreads> tokens(op.x, first_token);
  SlabCopies<Tile::kRows, Tile::kThreads> weights(op.weight, first_row);
  const auto fetch = [&](int slab, u8* stage) {
    if (slab < slabs) tokens.start_next(stage), weights.start_next(stage + kTokenBytes);
    close_copy_group();
  };
  const auto place = [&](int row, int chunk) {
    return (row + spread(lane % 8)) * kSlabColumns + (chunk ^ lane % 8 / 2) * 16;
  };
  const int token_place = place(warp_token + lane / 8 % 2 * 2, lane / 16),
            weight_place = kTokenBytes + place(warp_row + lane / 16 * 2, lane / 8 % 2);
  const auto load = [&](const u8* stage, int half, Fragments& into) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      into.weights[i] = load_matrices(stage + (weight_place ^ 32 * half) + 16 * kSlabColumns * i);
#pragma unroll
    for (int i = 0; i < 4; ++i)
      into.tokens[i] = load_matrices(stage + (token_place ^ 32 * half) + 16 * kSlabColumns * i);
  };

  await_previous_kernel();
  for (int slab = 0; slab < kStages; ++slab) fetch(slab, ring + slab * Tile::kStageBytes);
  await_copy_groups<kStages - 1>();
  __syncthreads();
  Sums sums = {};
  Fragments first, second;
  load(ring, 0, first);
  int offset = 0;
#pragma unroll 1
  for (int slab = 0; slab < slabs; ++slab) {
    u8* stage = ring + offset;
    offset = offset == (kStages - 1) * Tile::kStageBytes ? 0 : offset + Tile::kStageBytes;
    load(stage, 1, second);
    first.add_product_to(sums);
    await_copy_groups<kStages - 2>();
    __syncthreads();  // The next stage is full, and all warps have read this one.
    load(ring + offset, 0, first);
    fetch(slab + kStages, stage);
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
