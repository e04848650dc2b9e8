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

// kTiles tiles of rows times kOctets groups of 8 columns, through a ring of kDepth stages.
// Activations come from L2, which is slow while weights stream, so they load up to kSlabsAhead
// early. With a kSpacing of 2 only the even columns get sums, which halves the work of scaling.
template <int kTiles, int kOctets, int kSlabsAhead, int kDepth, int kSpacing = 1,
          bool kTiled = false>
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
  // the caller does. A warp that `waits` long for the kernel before brings one more stage to L2.
  template <int kStep, class Decoder, class RowOf>
  __device__ __forceinline__ static void stream(Decoder decoder, const u8* weights, int stages,
                                                int first, int stop, const bf16* const& x,
                                                const int& columns, RowOf row_of, int lane,
                                                u8* ring, CopyRing<kDepth>& copies, Sums& sums,
                                                bool releases = true, bool waits = false) {
    using Slab = decltype(decoder.slab(ring, 0, lane));
    constexpr int kSlabs = Decoder::kSlabs, kBytes = Decoder::kStageBytes;
    constexpr int kAhead = std::min(kSlabsAhead, kDepth * kSlabs),
                  kTurns = ceil_div(kAhead, kSlabs);
    constexpr int kStageColumns = kSlabs * kSlabColumns, kStride = kStep * kStageColumns;
    // Tiled activations have so many tokens between one run of columns and the next.
    constexpr int kSpread = kTiled ? 8 * kOctets : 1;
    // So many of a stage's loads are needed too soon to wait for the stage's refill.
    constexpr int kEager = kTurns > 1 ? 0 : kSlabs - 1;
    // With a whole stage in registers, its buffer can be refilled before its second slab is used.
    constexpr bool kRefillsEarly =
        !kCopiesHoldUpLoads && Slab::kInRegisters && kSlabs == 2 && kTiles == 1 && kAhead > 1;

    // The loop counts down the columns that are left, so that all its bounds are constants.
    const int end = min(columns, stop * kStageColumns);
    int left = end - first * kStageColumns;
    const u8* next_weights = weights + first * kBytes;
    const auto fetch = [&](int stages_later, int buffer) {
      if (left > stages_later * kStride) {
        copies.fill(buffer, lane, kTiles * kBytes, [&](auto copy) {
#pragma unroll
          for (int t = 0; t < kTiles; ++t)
            copy(ring + (buffer * kTiles + t) * kBytes, next_weights + t * stages * kBytes, kBytes);
        });
      } else {
        copies.skip();
      }
      next_weights += kStep * kBytes;
    };
    Inputs inputs[kAhead] = {};
    // The warp's slab number `later`, counted from the start of the present stage.
    const auto load = [&](int later, Inputs& b) {
      const int within = Decoder::kLaneColumns * (lane % 4), own_left = left - within;
      const int offset = later / kSlabs * kStride + later % kSlabs * kSlabColumns;
#pragma unroll
      for (int o = 0; o < kOctets; ++o) {
        // Whole runs are spread out, and a lane's place within one is not.
        const bf16* source = x + (row_of(o) + kSpread * (end - own_left) - (kSpread - 1) * within);
        // Absent columns keep earlier inputs, and meet zero weights.
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const int at = offset + 32 * half;
          if (own_left > at) b[half][o] = eight<Decoder::kLaneColumns>(source + kSpread * at);
        }
      }
    };
    copies.init(lane);
    for (int buffer = 0; buffer < kDepth; ++buffer) fetch(buffer, buffer);
    if (waits && lane < kTiles && left > kDepth * kStride)
      prefetch_to_l2(next_weights + lane * stages * kBytes, kBytes);
    __syncwarp();
    await_previous_kernel();
    if (releases) release_next_kernel();
#pragma unroll
    for (int i = 0; i < kAhead; ++i) load(i, inputs[i]);
    decoder.await_tables();
    u32 minus_ones[4] = {};
    if constexpr (Slab::kHasMinimums) {
      // The shuffle hides that these are constants, which would be set up anew for each MMA.
#pragma unroll
      for (int i = 0; i < 4; ++i)
        minus_ones[i] = __shfl_sync(kAllLanes, lane < 4 ? 0xbf80 * kBothHalves : 0, i);
    }
    for (u32 done = 0; left > 0;) {
#pragma unroll
      for (int turn = 0; turn < kTurns && left > 0; ++turn, ++done, left -= kStride) {
        const int buffer = kTurns == kDepth ? turn : done % kDepth;
        copies.wait(buffer, done / kDepth % 2);
        const auto slab = [&](int s, int t) {
          return decoder.slab(ring + (buffer * kTiles + t) * kBytes, s, lane);
        };
        const auto inputs_of = [&](int s) -> Inputs& {
          return inputs[(turn * kSlabs + s) % kAhead];
        };
        const auto refill_and_load = [&](int first_slab, int stop_slab) {
          __syncwarp();
          copy_and_load([&] { fetch(kDepth, buffer); },
                        [&] {
#pragma unroll
                          for (int s = first_slab; s < stop_slab; ++s)
                            load(s + kAhead, inputs_of(s));
                        });
        };
        if constexpr (kRefillsEarly) {
          const auto earlier = slab(0, 0), later = slab(1, 0);
          accumulate(earlier, inputs_of(0), minus_ones, sums[0]);
          refill_and_load(0, 1);
          accumulate(later, inputs_of(1), minus_ones, sums[0]);
          load(1 + kAhead, inputs_of(1));
        } else {
          // Unrolled, the widest shape decodes so far ahead that it spills on sm_120.
#pragma unroll(kAhead > 1 ? kSlabs : 1)
          for (int s = 0; s < kSlabs; ++s) {
#pragma unroll
            for (int t = 0; t < kTiles; ++t)
              accumulate(slab(s, t), inputs_of(s), minus_ones, sums[t]);
            if (s < kEager) load(s + kAhead, inputs_of(s));
          }
          refill_and_load(kEager, kSlabs);
        }
      }
    }
  }

 private:
  // A lane's inputs in two MMA steps: side by side, or two fours that are 16 columns apart. In the
  // second case the weight's columns must be a multiple of 32.
  template <int kLaneColumns>
  __device__ __forceinline__ static uint4 eight(const bf16* source) {
    if constexpr (kLaneColumns == 8) {
      return *reinterpret_cast<const uint4*>(source);
    } else {
      const uint2* fours = reinterpret_cast<const uint2*>(source);
      const uint2 low = fours[0], high = fours[4];
      return {low.x, low.y, high.x, high.y};
    }
  }

  template <class Slab>
  __device__ __forceinline__ static void accumulate(const Slab& slab, const Inputs& b,
                                                    const u32 (&minus_ones)[4],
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
        float negated[kOctets][4] = {};
#pragma unroll
        for (int i = 0; i < kSteps * kOctets; ++i) {
          multiply_step(minus_ones, b, group * kSteps + i / kOctets, i % kOctets,
                        negated[i % kOctets]);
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
    for (int i = 0; i < 4 * kOctets; i += kSpacing) {
      float& sum = sums[i / 4][i % 4];
      sum = fmaf(terms[i / 4][i % 4], i % 4 < 2 ? scales.x : scales.y, sum);
      settle(sum);
    }
  }
};

}  // namespace capy
