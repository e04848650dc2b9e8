// The decode GEMM: a few tokens times packed weights, at the speed of reading the weights.
//
// Weights are the MMA's A operand and tokens its 8 columns. A block owns one or two tiles of 32
// rows, and its warps take turns along K. Each warp feeds itself from a private ring in shared
// memory, filled by the copy engine, so the main loop has no block-wide barrier and loads of
// activations do not queue behind DRAM. The rings fill while the previous kernel still runs.
//
// A token's sum is taken in an order that depends on the weight's shape alone.
#include <algorithm>

#include "common/launch.cuh"
#include "linear/formats.cuh"

namespace capy {
namespace {

constexpr int kWarps = 4;
// Stages in a warp's ring. Many blocks with short rings beat few with long ones.
constexpr int kDepth = 2;

__host__ __device__ constexpr int stage_slabs(Format format) {
  return code_bits(format) < 8 ? 2 : 1;
}
__host__ __device__ constexpr int stage_bytes(Format format) {
  return stage_slabs(format) * slab_bytes(format);
}

struct Gemm {
  Weight weight;
  Rows<const bf16> x;
  int tokens;
  Rows<void> out;
  Epilogue epilogue;
  int ring_bytes;  // of one warp
};

// kTiles tiles of rows times kOctets groups of 8 tokens. Activations come from L2, which is slow
// while weights stream, so they load up to kSlabsAhead early.
template <int kTiles, int kOctets, int kSlabsAhead>
struct Block {
  static constexpr int kRows = kTiles * kTileRows, kTokens = 8 * kOctets;
  static constexpr int kPartialStride = kRows + 4;
  static constexpr int kPartialBytes = kTokens * kPartialStride * sizeof(float);
  using Inputs = uint4[2][kOctets];

  const Gemm& gemm;
  const int lane = threadIdx.x % 32, warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);
  const int first_token = blockIdx.x * kTokens, first_tile = blockIdx.z * kTiles;
  float sums[kTiles][2][kOctets][4] = {};

  template <Format F>
  __device__ __forceinline__ void multiply(const Segment& segment, u8* ring,
                                           CopyBarrier* barriers) {
    constexpr int kSlabs = stage_slabs(F), kBytes = stage_bytes(F);
    constexpr int kAhead = std::min(kSlabsAhead, kDepth * kSlabs),
                  kTurns = ceil_div(kAhead, kSlabs);
    const int stages = gemm.weight.slabs() / kSlabs;
    const int first = stages * blockIdx.y / gridDim.y + warp;
    const int stop = stages * (blockIdx.y + 1) / gridDim.y;
    const u8* weights = segment.data + size_t(first_tile - segment.first_tile) * stages * kBytes;

    const auto fetch = [&](int stage, int slot) {
      if (stage >= stop) return;
      barriers[slot].expect(kTiles * kBytes);
#pragma unroll
      for (int t = 0; t < kTiles; ++t) {
        barriers[slot].copy_once(ring + (slot * kTiles + t) * kBytes,
                                 weights + (t * stages + stage) * kBytes, kBytes);
      }
    };
    if (lane == 0) {
      for (int slot = 0; slot < kDepth; ++slot) barriers[slot].init();
      CopyBarrier::publish_inits();
      for (int slot = 0; slot < kDepth; ++slot) fetch(first + slot * kWarps, slot);
    }
    __syncwarp();
    await_previous_kernel();
    release_next_kernel();

    Inputs inputs[kAhead];
    // The warp's slab number `later`, counted from the start of `stage`.
    const auto load = [&](int stage, int later, Inputs& b) {
      stage += later / kSlabs * kWarps;
      if (kAhead == 1 || stage < stop) load_inputs(stage * kSlabs + later % kSlabs, b);
    };
#pragma unroll
    for (int i = 0; i < kAhead; ++i) load(first, i, inputs[i]);
    for (int stage = first; stage < stop;) {
#pragma unroll
      for (int turn = 0; turn < kTurns && stage < stop; ++turn, stage += kWarps) {
        const int slot = kTurns > 1 ? turn : u32(stage - first) / kWarps % kDepth;
        barriers[slot].wait(u32(stage - first) / (kDepth * kWarps) % 2);
        // Unrolled, the widest shape decodes so far ahead that it spills on sm_120.
#pragma unroll(kAhead > 1 ? kSlabs : 1)
        for (int s = 0; s < kSlabs; ++s) {
          Inputs& b = inputs[(turn * kSlabs + s) % kAhead];
#pragma unroll
          for (int t = 0; t < kTiles; ++t) {
            accumulate(Slab<F>(ring + (slot * kTiles + t) * kBytes + s * slab_bytes(F), lane), b,
                       sums[t]);
          }
          load(stage, s + kAhead, b);
        }
        __syncwarp();
        if (lane == 0) fetch(stage + kDepth * kWarps, slot);
      }
    }
  }

  // Absent tokens and columns repeat present ones: the former are never stored, and the latter
  // meet zero weights.
  __device__ __forceinline__ void load_inputs(int slab, Inputs& b) const {
    const int column = min(slab * kSlabColumns + 8 * (lane % 4), gemm.weight.inputs - 8);
    const int second = column + 32 < gemm.weight.inputs ? 4 : 0;
#pragma unroll
    for (int o = 0; o < kOctets; ++o) {
      const int row = min(first_token + 8 * o + lane / 4, gemm.tokens - 1) * int(gemm.x.stride);
      const uint4* source = reinterpret_cast<const uint4*>(gemm.x.data + (row + column));
      b[0][o] = source[0];
      b[1][o] = source[second];
    }
  }

  template <Format F>
  __device__ __forceinline__ static void accumulate(const Slab<F>& slab, const Inputs& b,
                                                    float (&sums)[2][kOctets][4]) {
    constexpr int kSteps = 4 / Slab<F>::kGroups;
#pragma unroll
    for (int part = 0; part < 2 * Slab<F>::kGroups; ++part) {
      const int group = part / 2, m = part % 2;
      float unscaled[kOctets][4] = {};
      auto& into = Slab<F>::kScalesAfter ? unscaled : sums[m];
#pragma unroll
      for (int step = group * kSteps; step < (group + 1) * kSteps; ++step) {
        u32 a[4];
        slab.fragment(m, step, a);
#pragma unroll
        for (int o = 0; o < kOctets; ++o) {
          const uint4& eight = b[step / 2][o];
          mma(into[o], a, step % 2 ? eight.z : eight.x, step % 2 ? eight.w : eight.y);
        }
      }
      if constexpr (Slab<F>::kScalesAfter) {
        const float2 scales = slab.scales(m, group);
#pragma unroll
        for (int i = 0; i < 4 * kOctets; ++i) {
          float& sum = sums[m][i / 4][i % 4];
          sum = fmaf(unscaled[i / 4][i % 4], i % 4 < 2 ? scales.x : scales.y, sum);
        }
      }
    }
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
  gemm.ring_bytes = Shape::kPartialBytes;
  for (int i = 0; i < gemm.weight.segment_count; ++i) {
    gemm.ring_bytes =
        std::max(gemm.ring_bytes, kDepth * kTiles * stage_bytes(gemm.weight.segments[i].format));
  }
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
