// One warp's product of a few tokens with packed weights, at the speed of reading the weights.
//
// Weights are the MMA's A operand and tokens its 8 columns. The warp feeds itself from a private
// ring in shared memory, filled by the copy engine, so the main loop has no block-wide barrier and
// loads of activations do not queue behind DRAM. The ring fills while the previous kernel runs.
#pragma once

#include <algorithm>

#include "linear/formats.cuh"

namespace capy {

__host__ __device__ constexpr int stage_slabs(Format format) {
  return code_bits(format) < 8 ? 2 : 1;
}
__host__ __device__ constexpr int stage_bytes(Format format) {
  return stage_slabs(format) * slab_bytes(format);
}

// kTiles tiles of rows times kOctets groups of 8 tokens, through a ring of kDepth stages.
// Activations come from L2, which is slow while weights stream, so they load up to kSlabsAhead
// early.
template <int kTiles, int kOctets, int kSlabsAhead, int kDepth>
struct WarpProduct {
  using Inputs = uint4[2][kOctets];
  // [tile][rows 16m..][octet], each laid out as the C operand of `mma`.
  using Sums = float[kTiles][2][kOctets][4];

  static int ring_bytes(const Weight& weight) {
    int most = 0;
    for (int i = 0; i < weight.segment_count; ++i) {
      most = std::max(most, kDepth * kTiles * stage_bytes(weight.segments[i].format));
    }
    return most;
  }

  // Takes stages first, first + kStep, ... below stop, of tiles that have `stages` each.
  // `row_of(octet)` is where this lane's token starts in `x`.
  template <Format F, int kStep, class RowOf>
  __device__ __forceinline__ static void multiply(const u8* weights, int stages, int first,
                                                  int stop, const bf16* const& x,
                                                  const int& columns, RowOf row_of, int lane,
                                                  u8* ring, CopyBarrier* barriers, Sums& sums) {
    constexpr int kSlabs = stage_slabs(F), kBytes = stage_bytes(F);
    constexpr int kAhead = std::min(kSlabsAhead, kDepth * kSlabs),
                  kTurns = ceil_div(kAhead, kSlabs);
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
      for (int slot = 0; slot < kDepth; ++slot) fetch(first + slot * kStep, slot);
    }
    __syncwarp();
    await_previous_kernel();
    release_next_kernel();

    Inputs inputs[kAhead];
    // The warp's slab number `later`, counted from the start of `stage`.
    const auto load = [&](int stage, int later, Inputs& b) {
      stage += later / kSlabs * kStep;
      if (kAhead == 1 || stage < stop) {
        load_inputs(x, columns, row_of, stage * kSlabs + later % kSlabs, lane, b);
      }
    };
#pragma unroll
    for (int i = 0; i < kAhead; ++i) load(first, i, inputs[i]);
    for (int stage = first; stage < stop;) {
#pragma unroll
      for (int turn = 0; turn < kTurns && stage < stop; ++turn, stage += kStep) {
        const int slot = kTurns == kDepth ? turn : u32(stage - first) / kStep % kDepth;
        barriers[slot].wait(u32(stage - first) / (kDepth * kStep) % 2);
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
        if (lane == 0) fetch(stage + kDepth * kStep, slot);
      }
    }
  }

 private:
  // Absent columns repeat present ones, and meet zero weights.
  template <class RowOf>
  __device__ __forceinline__ static void load_inputs(const bf16* const& x, const int& columns,
                                                     RowOf row_of, int slab, int lane, Inputs& b) {
    const int column = min(slab * kSlabColumns + 8 * (lane % 4), columns - 8);
    const int second = column + 32 < columns ? 4 : 0;
#pragma unroll
    for (int o = 0; o < kOctets; ++o) {
      const int row = row_of(o);
      const uint4* source = reinterpret_cast<const uint4*>(x + (row + column));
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
};

}  // namespace capy
