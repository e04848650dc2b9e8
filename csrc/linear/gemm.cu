// The decode GEMM: a few tokens times packed weights, at the speed of reading the weights.
//
// Weights are the MMA's A operand and tokens its 8 columns. A block owns a tile of 32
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

// One tile of rows times kOctets groups of 8 tokens. Activations come from L2, which is slow while
// weights stream, so they load kAhead stages early.
template <int kOctets, int kAhead>
struct Block {
  static constexpr int kTokens = 8 * kOctets;
  static constexpr int kPartialStride = kTileRows + 4;
  static constexpr int kPartialBytes = kTokens * kPartialStride * sizeof(float);

  const Gemm& gemm;
  const int lane = threadIdx.x % 32, warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);
  const int first_token = blockIdx.x * kTokens;
  float sums[2][kOctets][4] = {};

  template <Format F>
  __device__ __forceinline__ void multiply(const Segment& segment, u8* ring,
                                           CopyBarrier* barriers) {
    constexpr int kSlabs = stage_slabs(F), kBytes = stage_bytes(F);
    const int stages = gemm.weight.slabs() / kSlabs;
    const int first = stages * blockIdx.y / gridDim.y + warp;
    const int stop = stages * (blockIdx.y + 1) / gridDim.y;
    const u8* weights = segment.data + size_t(blockIdx.z - segment.first_tile) * stages * kBytes;

    const auto fetch = [&](int stage, int slot) {
      if (stage >= stop) return;
      barriers[slot].expect(kBytes);
      barriers[slot].copy_once(ring + slot * kBytes, weights + stage * kBytes, kBytes);
    };
    if (lane == 0) {
      for (int slot = 0; slot < kDepth; ++slot) barriers[slot].init();
      CopyBarrier::publish_inits();
      for (int slot = 0; slot < kDepth; ++slot) fetch(first + slot * kWarps, slot);
    }
    __syncwarp();
    await_previous_kernel();
    release_next_kernel();

    uint4 inputs[kAhead][kSlabs][2][kOctets] = {};
#pragma unroll
    for (int i = 0; i < kAhead; ++i) load_inputs(first + i * kWarps, inputs[i]);
    for (int stage = first, parity = 0; stage < stop; parity ^= 1) {
#pragma unroll
      for (int slot = 0; slot < kDepth && stage < stop; ++slot, stage += kWarps) {
        auto& b = inputs[slot % kAhead];
        barriers[slot].wait(parity);
#pragma unroll
        for (int s = 0; s < kSlabs; ++s)
          accumulate(Slab<F>(ring + slot * kBytes + s * slab_bytes(F), lane), b[s]);
        if (stage + kAhead * kWarps < stop) load_inputs(stage + kAhead * kWarps, b);
        __syncwarp();
        if (lane == 0) fetch(stage + kDepth * kWarps, slot);
      }
    }
  }

  // Columns past the end keep older inputs, which meet zero weights.
  template <int kSlabs>
  __device__ __forceinline__ void load_inputs(int stage, uint4 (&b)[kSlabs][2][kOctets]) const {
    const int first = stage * kSlabs * kSlabColumns + 8 * (lane % 4);
#pragma unroll
    for (int o = 0; o < kOctets; ++o) {
      // Absent tokens repeat the last one, and are never stored.
      const int row = min(first_token + 8 * o + lane / 4, gemm.tokens - 1) * int(gemm.x.stride);
      const uint4* source = reinterpret_cast<const uint4*>(gemm.x.data + (row + first));
#pragma unroll
      for (int i = 0; i < 2 * kSlabs; ++i) {
        if (first + 32 * i < gemm.weight.inputs) b[i / 2][i % 2][o] = source[4 * i];
      }
    }
  }

  template <Format F>
  __device__ __forceinline__ void accumulate(const Slab<F>& slab, const uint4 (&b)[2][kOctets]) {
    constexpr int kSteps = 4 / Slab<F>::kGroups;
#pragma unroll
    for (int group = 0; group < Slab<F>::kGroups; ++group) {
      float unscaled[2][kOctets][4] = {};
      auto& into = Slab<F>::kScalesAfter ? unscaled : sums;
#pragma unroll
      for (int i = 0; i < 2 * kSteps; ++i) {
        const int step = group * kSteps + i / 2, m = i % 2;
        u32 a[4];
        slab.fragment(m, step, a);
#pragma unroll
        for (int o = 0; o < kOctets; ++o) {
          const uint4& eight = b[step / 2][o];
          mma(into[m][o], a, step % 2 ? eight.z : eight.x, step % 2 ? eight.w : eight.y);
        }
      }
#pragma unroll
      for (int m = 0; m < 2 && Slab<F>::kScalesAfter; ++m) {
        const float2 scales = slab.scales(m, group);
#pragma unroll
        for (int i = 0; i < 4 * kOctets; ++i) {
          float& sum = sums[m][i / 4][i % 4];
          sum = fmaf(unscaled[m][i / 4][i % 4], i % 4 < 2 ? scales.x : scales.y, sum);
        }
      }
    }
  }

  // Adds the warps' sums, through their spent rings, and writes them.
  __device__ __forceinline__ void finish(u8* rings, const float* factors) {
    const auto partials = [&](int w) {
      return reinterpret_cast<float*>(rings + w * gemm.ring_bytes);
    };
#pragma unroll
    for (int m = 0; m < 2; ++m) {
#pragma unroll
      for (int i = 0; i < 4 * kOctets; ++i) {
        const int token = i / 4 * 8 + lane % 4 * 2 + i % 2, row = 16 * m + i % 4 / 2 * 8 + lane / 4;
        partials(warp)[token * kPartialStride + row] = sums[m][i / 4][i % 4];
      }
    }
    await_word_copies();
    __syncthreads();
    const int row = blockIdx.z * kTileRows + lane;
    for (int token = warp; token < min(kTokens, gemm.tokens - first_token); token += kWarps) {
      float sum = 0;
#pragma unroll
      for (int w = 0; w < kWarps; ++w) sum += partials(w)[token * kPartialStride + lane];
      sum *= factors[lane];
      const float up = __shfl_down_sync(kAllLanes, sum, 16);
      if (row >= gemm.weight.outputs) continue;
      const i64 start = (blockIdx.y * gemm.tokens + first_token + token) * gemm.out.stride;
      if (gemm.epilogue == Epilogue::kFloat) {
        static_cast<float*>(gemm.out.data)[start + row] = sum;
      } else if (gemm.epilogue == Epilogue::kBf16) {
        static_cast<bf16*>(gemm.out.data)[start + row] = sum;
      } else if (lane < 16) {
        static_cast<bf16*>(gemm.out.data)[start + blockIdx.z * 16 + lane] = silu(sum) * up;
      }
    }
  }
};

// Grid: groups of tokens (adjacent, so that they share weights in L2), parts of K, tiles.
template <int kOctets, int kAhead, int kBlocksPerSm>
__global__ void __launch_bounds__(kWarps * 32, kBlocksPerSm)
    gemm_kernel(const __grid_constant__ Gemm gemm) {
  extern __shared__ __align__(128) u8 rings[];
  __shared__ CopyBarrier barriers[kWarps][kDepth];
  __shared__ float factors[kTileRows];
  if (threadIdx.x < kTileRows)
    start_word_copy(&factors[threadIdx.x],
                    gemm.weight.factors + blockIdx.z * kTileRows + threadIdx.x);

  Block<kOctets, kAhead> block{gemm};
  const Segment& segment = segment_of(gemm.weight, blockIdx.z);
  with_format(segment.format, [&]<Format F>() {
    block.template multiply<F>(segment, rings + block.warp * gemm.ring_bytes, barriers[block.warp]);
  });
  block.finish(rings, factors);
}

template <int kOctets, int kAhead, int kBlocksPerSm>
void launch_gemm(Gemm gemm, int parts, Stream stream) {
  gemm.ring_bytes = Block<kOctets, kAhead>::kPartialBytes;
  for (int i = 0; i < gemm.weight.segment_count; ++i) {
    gemm.ring_bytes =
        std::max(gemm.ring_bytes, kDepth * stage_bytes(gemm.weight.segments[i].format));
  }
  const dim3 grid(ceil_div(gemm.tokens, 8 * kOctets), parts, gemm.weight.tiles());
  launch(gemm_kernel<kOctets, kAhead, kBlocksPerSm>, grid, kWarps * 32, kWarps * gemm.ring_bytes,
         stream, gemm);
}

}  // namespace

void gemm(const Weight& weight, Rows<const bf16> x, int tokens, Rows<void> out, int epilogue,
          int parts, Stream stream) {
  require(weight.inputs % 8 == 0 && x.stride % 8 == 0, "gemm: rows of x must be multiples of 8");
  const Gemm gemm{weight, x, tokens, out, Epilogue(epilogue)};
  if (tokens <= 8) return launch_gemm<1, 2, 5>(gemm, parts, stream);
  if (tokens <= 16)
    return tuning[4] == 1   ? launch_gemm<2, 1, 4>(gemm, parts, stream)
           : tuning[4] == 2 ? launch_gemm<2, 2, 4>(gemm, parts, stream)
                            : launch_gemm<2, 2, 3>(gemm, parts, stream);
  if (tuning[4] == 1) return launch_gemm<2, 1, 4>(gemm, parts, stream);
  if (tuning[4] == 2) return launch_gemm<4, 1, 3>(gemm, parts, stream);
  launch_gemm<4, 1, 2>(gemm, parts, stream);
}

}  // namespace capy
