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

__host__ __device__ constexpr int stage_slabs(Format format) { return code_bits(format) < 8 ? 2 : 1; }
__host__ __device__ constexpr int stage_bytes(Format format) { return stage_slabs(format) * slab_bytes(format); }

struct Gemm {
  Weight weight;
  Rows<const bf16> x;
  int tokens;
  Rows<void> out;
  Epilogue epilogue;
  int ring_bytes;  // of one warp
};

// What only the epilogue needs waits in shared memory, as the main loop has no register to spare.
struct BlockRows {
  int first, stop;
  float factors[2 * kTileRows];
};

// kTiles tiles of rows times kOctets groups of 8 tokens.
template <int kTiles, int kOctets>
struct Block {
  static constexpr int kAhead = kOctets < 4 ? kDepth : 1;  // as registers allow
  static constexpr int kRows = kTiles * kTileRows, kTokens = 8 * kOctets;
  static constexpr int kPartialStride = kRows + 4;
  static constexpr int kPartialBytes = kTokens * kPartialStride * sizeof(float);

  const Gemm& gemm;
  const int lane = threadIdx.x % 32, warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);
  const int first_token = blockIdx.x * kTokens;
  float sums[kTiles][2][kOctets][4] = {};

  // `tile` counts within the segment.
  template <Format F>
  __device__ __forceinline__ void multiply(const Segment& segment, int tile, u8* ring, CopyBarrier* barriers) {
    constexpr int kSlabs = stage_slabs(F), kBytes = stage_bytes(F), kColumns = kSlabs * kSlabColumns;
    const int stages = gemm.weight.slabs() / kSlabs;
    const int first = stages * blockIdx.y / gridDim.y + warp;
    const int stop = stages * (blockIdx.y + 1) / gridDim.y;
    const u8* weights = segment.data + size_t(tile) * stages * kBytes;
    // A segment's odd last tile is simply multiplied twice.
    const int next_tile = tile + 1 < segment.tiles ? stages * kBytes : 0;

    const auto fetch = [&](int stage, int slot) {
      barriers[slot].expect(kTiles * kBytes);
#pragma unroll
      for (int t = 0; t < kTiles; ++t) {
        barriers[slot].copy_once(ring + (slot * kTiles + t) * kBytes, weights + stage * kBytes + t * next_tile, kBytes);
      }
    };
    if (lane == 0) {
      for (int slot = 0; slot < kDepth; ++slot) barriers[slot].init();
      CopyBarrier::publish_inits();
      for (int slot = 0; slot < kDepth && first + slot * kWarps < stop; ++slot) fetch(first + slot * kWarps, slot);
    }
    __syncwarp();
    await_previous_kernel();
    release_next_kernel();

    // Absent tokens and columns repeat present ones: the former are never stored, and the latter
    // meet zero weights.
    const int last_column = gemm.weight.inputs - 8;

    using Inputs = uint4[kSlabs][2][kOctets];
    const auto load = [&](int stage, Inputs& b) {
      const int token = first_token + lane / 4;
      int rows[kOctets];
#pragma unroll
      for (int o = 0; o < kOctets; ++o) rows[o] = min(token + 8 * o, gemm.tokens - 1) * int(gemm.x.stride);
#pragma unroll
      for (int i = 0; i < 2 * kSlabs; ++i) {
        const int column = min(stage * kColumns + 32 * i + 8 * (lane % 4), last_column);
#pragma unroll
        for (int o = 0; o < kOctets; ++o) b[i / 2][i % 2][o] = *reinterpret_cast<const uint4*>(gemm.x.data + (rows[o] + column));
      }
    };
    // Activations come from L2, which is slow while weights stream, so they load kAhead early.
    Inputs inputs[kAhead];
#pragma unroll
    for (int i = 0; i < kAhead; ++i) load(first + i * kWarps, inputs[i]);

    for (int stage = first, parity = 0; stage < stop; parity ^= 1) {
#pragma unroll
      for (int slot = 0; slot < kDepth; ++slot) {
        Inputs& b = inputs[slot % kAhead];
        if (stage >= stop) break;
        barriers[slot].wait(parity);
#pragma unroll
        for (int s = 0; s < kSlabs; ++s) {
#pragma unroll
          for (int t = 0; t < kTiles; ++t) {
            accumulate(Slab<F>(ring + (slot * kTiles + t) * kBytes + s * slab_bytes(F), lane), b[s], sums[t]);
          }
        }
        if (stage + kAhead * kWarps < stop) load(stage + kAhead * kWarps, b);
        __syncwarp();
        if (lane == 0 && stage + kDepth * kWarps < stop) fetch(stage + kDepth * kWarps, slot);
        stage += kWarps;
      }
    }
  }

  template <Format F>
  __device__ __forceinline__ static void accumulate(const Slab<F>& slab, const uint4 (&b)[2][kOctets], float (&sums)[2][kOctets][4]) {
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
  __device__ __forceinline__ void finish(u8* rings, const BlockRows& rows) {
    const auto partials = [&](int w) { return reinterpret_cast<float*>(rings + w * gemm.ring_bytes); };
#pragma unroll
    for (int half = 0; half < 2 * kTiles; ++half) {
#pragma unroll
      for (int i = 0; i < 4 * kOctets; ++i) {
        const int token = i / 4 * 8 + lane % 4 * 2 + i % 2, row = 16 * half + i % 4 / 2 * 8 + lane / 4;
        partials(warp)[token * kPartialStride + row] = sums[half / 2][half % 2][i / 4][i % 4];
      }
    }
    await_word_copies();
    __syncthreads();
    const int local_row = threadIdx.x % kRows, row = rows.first + local_row;
    const int tokens = min(kTokens, gemm.tokens - first_token);
    for (int token = threadIdx.x / kRows; token < tokens; token += kWarps * 32 / kRows) {
      float sum = 0;
#pragma unroll
      for (int w = 0; w < kWarps; ++w) sum += partials(w)[token * kPartialStride + local_row];
      sum *= rows.factors[local_row];
      const float up = __shfl_down_sync(kAllLanes, sum, 16);
      if (row >= rows.stop) continue;
      const i64 start = (blockIdx.y * gemm.tokens + first_token + token) * gemm.out.stride;
      if (gemm.epilogue == Epilogue::kFloat) {
        static_cast<float*>(gemm.out.data)[start + row] = sum;
      } else if (gemm.epilogue == Epilogue::kBf16) {
        static_cast<bf16*>(gemm.out.data)[start + row] = sum;
      } else if (lane < 16) {
        static_cast<bf16*>(gemm.out.data)[start + row / 32 * 16 + lane] = silu(sum) * up;
      }
    }
  }
};

// Grid: groups of tokens (adjacent, so that they share weights in L2), parts of K, tiles.
template <int kTiles, int kOctets, int kBlocksPerSm>
__global__ void __launch_bounds__(kWarps * 32, kBlocksPerSm) gemm_kernel(const __grid_constant__ Gemm gemm) {
  extern __shared__ __align__(128) u8 rings[];
  __shared__ CopyBarrier barriers[kWarps][kDepth];

  const Segment* segment = gemm.weight.segments;
  int tile = blockIdx.z * kTiles;
  for (; tile >= segment->tiles; ++segment) tile -= ceil_div(segment->tiles, kTiles) * kTiles;
  const int first_row = (segment->first_tile + tile) * kTileRows;
  const int stop_row = min((segment->first_tile + segment->tiles) * kTileRows, gemm.weight.outputs);

  Block<kTiles, kOctets> block{gemm};
  __shared__ BlockRows rows;
  if (threadIdx.x == 0) rows.first = first_row, rows.stop = stop_row;
  if (threadIdx.x < block.kRows) start_word_copy(&rows.factors[threadIdx.x], gemm.weight.factors + min(first_row + int(threadIdx.x), stop_row - 1));
  with_format(segment->format, [&]<Format F>() {
    block.template multiply<F>(*segment, tile, rings + block.warp * gemm.ring_bytes, barriers[block.warp]);
  });
  block.finish(rings, rows);
}

template <int kTiles, int kOctets, int kBlocksPerSm>
void launch_gemm(Gemm gemm, int parts, Stream stream) {
  int blocks = 0, stage = 0;
  for (int i = 0; i < gemm.weight.segment_count; ++i) {
    blocks += ceil_div(gemm.weight.segments[i].tiles, kTiles);
    stage = std::max(stage, kTiles * stage_bytes(gemm.weight.segments[i].format));
  }
  gemm.ring_bytes = std::max(kDepth * stage, Block<kTiles, kOctets>::kPartialBytes);
  const dim3 grid(ceil_div(gemm.tokens, 8 * kOctets), parts, blocks);
  launch(gemm_kernel<kTiles, kOctets, kBlocksPerSm>, grid, kWarps * 32, kWarps * gemm.ring_bytes, stream, gemm);
}

}  // namespace

void gemm(const Weight& weight, Rows<const bf16> x, int tokens, Rows<void> out, int epilogue, int parts, Stream stream) {
  require(weight.inputs % 8 == 0 && x.stride % 8 == 0, "gemm: rows of x must be multiples of 8");
  const Gemm gemm{weight, x, tokens, out, Epilogue(epilogue)};
  if (tokens <= 8) return launch_gemm<1, 1, 5>(gemm, parts, stream);
  if (tokens <= 16) return launch_gemm<1, 2, 3>(gemm, parts, stream);
  // Now activations outweigh a tile's weights by far, so each block takes two tiles.
  launch_gemm<2, 4, 2>(gemm, parts, stream);
}

}  // namespace capy
