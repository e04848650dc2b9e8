// The decode GEMM. A block owns one or two tiles of 32 rows, and its warps take turns along K.
//
// A token's sum is taken in an order that depends on the weight's shape alone.
#include "common/launch.cuh"
#include "linear/gemm.cuh"

namespace capy {
namespace {

constexpr int kWarps = 4;
// Stages in a warp's ring. Many blocks with short rings beat few with long ones.
constexpr int kDepth = 2;

struct Gemm {
  Weight weight;
  Rows<const bf16> x;
  int tokens;
  Rows<void> out;
  Epilogue epilogue;
  int ring_bytes;  // of one warp
};

template <int kTiles, int kOctets, int kSlabsAhead>
struct Block {
  static constexpr int kRows = kTiles * kTileRows, kTokens = 8 * kOctets;
  static constexpr int kPartialStride = kRows + 4;
  static constexpr int kPartialBytes = kTokens * kPartialStride * sizeof(float);
  using Product = WarpProduct<kTiles, kOctets, kSlabsAhead, kDepth>;

  const Gemm& gemm;
  const int lane = threadIdx.x % 32, warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);
  const int first_token = blockIdx.x * kTokens, first_tile = blockIdx.z * kTiles;
  float sums[kTiles][2][kOctets][4] = {};

  template <Format F>
  __device__ __forceinline__ void multiply(const Segment& segment, u8* ring,
                                           CopyBarrier* barriers) {
    const int stages = gemm.weight.slabs() / stage_slabs(F);
    const int first = stages * blockIdx.y / gridDim.y + warp;
    const int stop = stages * (blockIdx.y + 1) / gridDim.y;
    const u8* weights =
        segment.data + size_t(first_tile - segment.first_tile) * stages * stage_bytes(F);
    // Absent tokens repeat the last, and are never stored.
    const auto row_of = [&](int octet) {
      return min(first_token + 8 * octet + lane / 4, gemm.tokens - 1) * int(gemm.x.stride);
    };
    Product::template multiply<F, kWarps>(weights, stages, first, stop, gemm.x.data,
                                          gemm.weight.inputs, row_of, lane, ring, barriers, sums);
  }

  // Adds the warps' sums, through their spent rings, and writes them.
  __device__ __forceinline__ void finish(u8* rings, const float* factors) {
    const int lane = thread_index() % 32, warp = thread_index() / 32;
    const auto partials = [&](int w) {
      return reinterpret_cast<float*>(rings + w * gemm.ring_bytes);
    };
#pragma unroll
    for (int half = 0; half < 2 * kTiles; ++half) {
#pragma unroll
      for (int i = 0; i < 4 * kOctets; ++i) {
        const int token = i / 4 * 8 + lane % 4 * 2 + i % 2,
                  row = 16 * half + i % 4 / 2 * 8 + lane / 4;
        partials(warp)[token * kPartialStride + row] = sums[half / 2][half % 2][i / 4][i % 4];
      }
    }
    await_word_copies();
    __syncthreads();
    const int own = threadIdx.x % kRows, row = first_tile * kTileRows + own;
    for (int token = warp / kTiles; token < min(kTokens, gemm.tokens - first_token);
         token += kWarps / kTiles) {
      float sum = 0;
#pragma unroll
      for (int w = 0; w < kWarps; ++w) sum += partials(w)[token * kPartialStride + own];
      sum *= factors[own];
      const float up = __shfl_down_sync(kAllLanes, sum, 16);
      if (row >= gemm.weight.outputs) continue;
      const i64 start = (blockIdx.y * gemm.tokens + first_token + token) * gemm.out.stride;
      if (gemm.epilogue == Epilogue::kFloat) {
        static_cast<float*>(gemm.out.data)[start + row] = sum;
      } else if (gemm.epilogue == Epilogue::kBf16) {
        static_cast<bf16*>(gemm.out.data)[start + row] = sum;
      } else if (lane < 16) {
        static_cast<bf16*>(gemm.out.data)[start + row / kTileRows * 16 + lane] = silu(sum) * up;
      }
    }
  }
};

// Grid: groups of tokens (adjacent, so that they share weights in L2), parts of K, tiles.
template <class Block, int kBlocksPerSm>
__global__ void __launch_bounds__(kWarps * 32,
                                  CAPY_BY_TARGET(kBlocksPerSm,
                                                 Block::kRows > kTileRows ? 2 : kBlocksPerSm))
    gemm_kernel(const __grid_constant__ Gemm gemm) {
  extern __shared__ __align__(128) u8 rings[];
  __shared__ CopyBarrier barriers[kWarps][kDepth];
  __shared__ float factors[Block::kRows];
  if (threadIdx.x < Block::kRows)
    start_word_copy(&factors[threadIdx.x],
                    gemm.weight.factors + blockIdx.z * Block::kRows + threadIdx.x);

  Block block{gemm};
  const Segment& segment = segment_of(gemm.weight, block.first_tile);
  with_format(segment.format, [&]<Format F>() {
    block.template multiply<F>(segment, rings + block.warp * gemm.ring_bytes, barriers[block.warp]);
  });
  block.finish(rings, factors);
}

template <int kTiles, int kOctets, int kSlabsAhead, int kBlocksPerSm>
void launch_gemm(Gemm gemm, int parts, Stream stream) {
  using Shape = Block<kTiles, kOctets, kSlabsAhead>;
  gemm.ring_bytes = std::max(Shape::kPartialBytes, Shape::Product::ring_bytes(gemm.weight));
  const dim3 grid(ceil_div(gemm.tokens, Shape::kTokens), parts, gemm.weight.tiles() / kTiles);
  launch(gemm_kernel<Shape, kBlocksPerSm>, grid, kWarps * 32, kWarps * gemm.ring_bytes, stream,
         gemm);
}

}  // namespace

void gemm(const Weight& weight, Rows<const bf16> x, int tokens, Rows<void> out, int epilogue,
          int parts, Stream stream) {
  require(weight.inputs % 8 == 0 && x.stride % 8 == 0, "gemm: rows of x must be multiples of 8");
  const Gemm gemm{weight, x, tokens, out, Epilogue(epilogue)};
  const bool tiles_pair_up =
      std::all_of(weight.segments, weight.segments + weight.segment_count,
                  [](const Segment& segment) { return segment.tiles % 2 == 0; });
  if (tokens <= 8 || !tiles_pair_up) return launch_gemm<1, 1, 4, 5>(gemm, parts, stream);
  // From here a block would read more activations than weights, so it takes two tiles.
  if (tokens <= 16) return launch_gemm<2, 2, 2, 3>(gemm, parts, stream);
  launch_gemm<2, 4, 1, 2>(gemm, parts, stream);
}

}  // namespace capy
