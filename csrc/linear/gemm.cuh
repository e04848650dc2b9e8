// One warp's product of a few tokens with packed weights, at the speed of reading the weights.
//
// Weights are the MMA's A operand and tokens its 8 columns. The warp feeds itself from a private
// ring in shared memory, so the main loop has no block-wide barrier. With dependent launch, the
// ring fills while the previous kernel still runs.
#pragma once

#include <algorithm>

#include "common/copy.cuh"
#include "linear/formats.cuh"

namespace capy {

__host__ __device__ constexpr int stage_slabs(Format format) {
  return code_bits(format) < 8 ? 2 : 1;
}
__host__ __device__ constexpr int stage_bytes(Format format) {
  return stage_slabs(format) * slab_bytes(format);
}

// What the main loop needs to know of a format.
template <Format F, bool kLoadsEarly = false>
struct PlainDecoder {
  static constexpr int kSlabs = stage_slabs(F), kStageBytes = stage_bytes(F);
  // Consecutive columns of a slab that a lane holds: 8 or 4.
  static constexpr int kLaneColumns = 8;

  // Called before the first slab is decoded.
  __device__ void await_tables() const {}
  __device__ Slab<F, kLoadsEarly> slab(const u8* stage, int index, int lane) const {
    return {stage + index * slab_bytes(F), lane};
  }
};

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
  // `row_of(octet)` is where this lane's token starts in `x`. Unless it `releases` the next kernel,
  // the caller does.
  template <int kStep, class Decoder, class RowOf>
  __device__ __forceinline__ static void stream(Decoder decoder, const u8* weights, int stages,
                                                int first, int stop, const bf16* const& x,
                                                const int& columns, RowOf row_of, int lane,
                                                u8* ring, CopyRing<kDepth>& copies, Sums& sums,
                                                bool releases = true) {
    constexpr int kSlabs = Decoder::kSlabs, kBytes = Decoder::kStageBytes;
    constexpr int kAhead = std::min(kSlabsAhead, kDepth * kSlabs),
                  kTurns = ceil_div(kAhead, kSlabs);
    // So many of a stage's loads are needed too soon to wait for the stage's refill.
    constexpr int kEager = kTurns > 1 ? 0 : kSlabs - 1;
    const auto fetch = [&](int stage, int buffer) {
      if (stage >= stop) return copies.skip();
      copies.fill(buffer, lane, kTiles * kBytes, [&](auto copy) {
#pragma unroll
        for (int t = 0; t < kTiles; ++t)
          copy(ring + (buffer * kTiles + t) * kBytes, weights + (t * stages + stage) * kBytes,
               kBytes);
      });
    };
    Inputs inputs[kAhead];
    // The warp's slab number `later`, counted from the start of `stage`.
    const auto load = [&](int stage, int later, Inputs& b) {
      stage += later / kSlabs * kStep;
      if (kAhead == 1 || stage < stop) {
        load_inputs<Decoder::kLaneColumns>(x, columns, row_of, stage * kSlabs + later % kSlabs,
                                           lane, b);
      }
    };
    copy_and_load(
        [&] {
          copies.init(lane);
          for (int buffer = 0; buffer < kDepth; ++buffer) fetch(first + buffer * kStep, buffer);
          __syncwarp();
        },
        [&] {
          await_previous_kernel();
          if (releases) release_next_kernel();
#pragma unroll
          for (int i = 0; i < kAhead; ++i) load(first, i, inputs[i]);
        });
    decoder.await_tables();
    for (int stage = first; stage < stop;) {
#pragma unroll
      for (int turn = 0; turn < kTurns && stage < stop; ++turn, stage += kStep) {
        const int buffer = kTurns == kDepth ? turn : u32(stage - first) / kStep % kDepth;
        copies.wait(buffer, u32(stage - first) / (kDepth * kStep) % 2);
        // Unrolled, the widest shape decodes so far ahead that it spills on sm_120.
#pragma unroll(kAhead > 1 ? kSlabs : 1)
        for (int s = 0; s < kSlabs; ++s) {
          Inputs& b = inputs[(turn * kSlabs + s) % kAhead];
#pragma unroll
          for (int t = 0; t < kTiles; ++t) {
            accumulate(decoder.slab(ring + (buffer * kTiles + t) * kBytes, s, lane), b, sums[t]);
          }
          if (s < kEager) load(stage, s + kAhead, b);
        }
        __syncwarp();
        copy_and_load([&] { fetch(stage + kDepth * kStep, buffer); },
                      [&] {
#pragma unroll
                        for (int s = kEager; s < kSlabs; ++s)
                          load(stage, s + kAhead, inputs[(turn * kSlabs + s) % kAhead]);
                      });
      }
    }
  }

 private:
  // Absent columns repeat present ones, and meet zero weights. `columns` is a multiple of 8, or of
  // 32 where lanes hold fours.
  template <int kLaneColumns, class RowOf>
  __device__ __forceinline__ static void load_inputs(const bf16* const& x, const int& columns,
                                                     RowOf row_of, int slab, int lane, Inputs& b) {
    constexpr int kReach = kLaneColumns == 8 ? 8 : 20;
    const int column = min(slab * kSlabColumns + kLaneColumns * (lane % 4), columns - kReach);
    const int second = column + 32 < columns ? 4 : 0;
#pragma unroll
    for (int o = 0; o < kOctets; ++o) {
      const int row = row_of(o);
      const uint4* source = reinterpret_cast<const uint4*>(x + (row + column));
      b[0][o] = eight<kLaneColumns>(source);
      b[1][o] = eight<kLaneColumns>(source + second);
    }
  }

  // A lane's inputs in two MMA steps: side by side, or two fours that are 16 columns apart.
  template <int kLaneColumns>
  __device__ __forceinline__ static uint4 eight(const uint4* source) {
    if constexpr (kLaneColumns == 8) {
      return *source;
    } else {
      const uint2* fours = reinterpret_cast<const uint2*>(source);
      const uint2 low = fours[0], high = fours[4];
      return {low.x, low.y, high.x, high.y};
    }
  }

  template <class Slab>
  __device__ __forceinline__ static void accumulate(const Slab& slab, const Inputs& b,
                                                    float (&sums)[2][kOctets][4]) {
    constexpr int kSteps = 4 / Slab::kGroups;
#pragma unroll
    for (int part = 0; part < 2 * Slab::kGroups; ++part) {
      const int group = part / 2, m = part % 2;
      float unscaled[kOctets][4] = {};
      auto& into = Slab::kScalesAfter ? unscaled : sums[m];
#pragma unroll
      for (int step = group * kSteps; step < (group + 1) * kSteps; ++step) {
        u32 a[4];
        slab.fragment(m, step, a);
#pragma unroll
        for (int o = 0; o < kOctets; ++o) multiply_step(a, b, step, o, into[o]);
      }
      if constexpr (Slab::kScalesAfter) add_scaled(unscaled, slab.scales(m, group), sums[m]);
      if constexpr (Slab::kHasMinimums) {
        // Every row's is the same product, so the compiler makes it once for all halves and tiles.
        constexpr u32 kMinusOnes = 0xbf80 * kBothHalves;
        float negated[kOctets][4] = {};
#pragma unroll
        for (int i = 0; i < kSteps * kOctets; ++i) {
          multiply_step({kMinusOnes, kMinusOnes, kMinusOnes, kMinusOnes}, b,
                        group * kSteps + i / kOctets, i % kOctets, negated[i % kOctets]);
        }
        add_scaled(negated, slab.minimums(m, group), sums[m]);
      }
    }
  }

  __device__ __forceinline__ static void multiply_step(const u32 (&a)[4], const Inputs& b, int step,
                                                       int octet, float (&into)[4]) {
    const uint4& eight = b[step / 2][octet];
    mma(into, a, step % 2 ? eight.z : eight.x, step % 2 ? eight.w : eight.y);
  }

  __device__ __forceinline__ static void add_scaled(const float (&terms)[kOctets][4], float2 scales,
                                                    float (&sums)[kOctets][4]) {
#pragma unroll
    for (int i = 0; i < 4 * kOctets; ++i) {
      float& sum = sums[i / 4][i % 4];
      sum = fmaf(terms[i / 4][i % 4], i % 4 < 2 ? scales.x : scales.y, sum);
      settle(sum);
    }
  }
};

}  // namespace capy
