// One warp's work in the wide GEMM of any format (`wide.cuh`): a tile of rows times a block's
// tokens, over a chain of K's stages.
#pragma once

#include "linear/wide_pass.cuh"

namespace capy::wide {

// What a warp copies with one instruction.
constexpr int kWarpCopyBytes = 32 * 16;

// A block takes up to kTiles tiles at a time, and up to kOctets groups of 8 tokens.
template <int kMostTiles, int kMostOctets>
struct Shape {
  static constexpr int kTiles = kMostTiles, kOctets = kMostOctets;
  static constexpr int kChainThreads = 32 * kTiles, kThreads = kChains * kChainThreads;
  // A chain's shared memory has two sides, each for a slab of inputs. After a pass it holds half
  // of the chain's sums at a time.
  static constexpr int kChainBytes =
      std::bit_ceil(u32(8 * kOctets) * std::max(2 * kTokenBytes, kTiles * kTileRows * 2));
  static constexpr int kSideBytes = kChainBytes / 2;

  // [rows 16m..][octet], each laid out as the C operand of `mma`.
  using Sums = float[2][kOctets][4];
};

// A token's eight 16-byte chunks are reordered by this, so that lanes meet no bank conflict whether
// they read eight columns at a time or four.
__device__ inline int chunk_swizzle(int token) { return (token & 1) << 2 | (token & 2); }

// A lane's part in copying its chain's inputs. The warps fill one side while they read the other.
template <class Shape>
class InputCopier {
 public:
  static constexpr int kTokenStep = Shape::kChainThreads / 8;

  __device__ InputCopier(const Gemm& gemm, const Place& place, u8* shared, int slab)
      : gemm_(gemm), shared_(shared) {
    const int token = 4 * place.seat + place.lane / 8, chunk = place.lane % 8;
    const u32 row = (first_token(gemm) + token) * u32(gemm.x.stride);
    from_ = row + slab * kSlabColumns + 8 * chunk, last_ = row + gemm.weight.inputs - 8;
    to_ = place.chain * Shape::kChainBytes + token * kTokenBytes +
          16 * (chunk ^ chunk_swizzle(token));
    tokens_ = token_count(gemm) - token;
  }

  __device__ void advance(int slabs) { from_ += slabs * kSlabColumns, to_ ^= Shape::kSideBytes; }

  // Absent columns repeat present ones, and meet zero weights. Absent tokens are never stored.
  __device__ __forceinline__ void start() const {
    const u8* from = reinterpret_cast<const u8*>(gemm_.x.data + min(from_, last_));
#pragma unroll
    for (int token = 0; token < 8 * Shape::kOctets; token += kTokenStep) {
      if (token < tokens_) start_chunk_copy(shared_ + to_ + token * kTokenBytes, from);
      from += gemm_.copy_stride;
    }
  }

 private:
  const Gemm& gemm_;
  u8* shared_;
  u32 from_, last_, to_;
  int tokens_;
};

// Both addresses are this lane's own. The last copy overlaps the one before it, which costs less
// than leaving lanes out.
template <int kBytes>
__device__ __forceinline__ void start_weight_copy(u8* to, const u8* from) {
  static_assert(kBytes >= kWarpCopyBytes);
#pragma unroll
  for (int done = 0; done < kBytes; done += kWarpCopyBytes) {
    const int at = min(done, kBytes - kWarpCopyBytes);
    start_chunk_copy(to + at, from + at);
  }
}

// Part of a slab, decoded into registers: half of it, unless one scale covers the whole.
template <class Shape, class Slab, int kLaneColumns>
class Piece {
 public:
  static constexpr int kCount = Slab::kScalesAfter && Slab::kGroups == 1 ? 1 : 2;

  __device__ __forceinline__ Piece(const Slab& slab, int index) : index_(index) {
#pragma unroll
    for (int m = 0; m < 2; ++m) {
#pragma unroll
      for (int step = 0; step < kSteps; ++step)
        slab.fragment(m, index * kSteps + step, a_[m][step]);
#pragma unroll
      for (int g = 0; g < kGroups; ++g) {
        if constexpr (Slab::kScalesAfter) scales_[m][g] = slab.scales(m, index * kGroups + g);
        if constexpr (Slab::kHasMinimums) minimums_[m][g] = slab.minimums(m, index * kGroups + g);
      }
    }
  }

  // `shared + offset` is this lane's first input in the slab's first octet.
  __device__ __forceinline__ void multiply(const u8* shared, int offset, int tokens,
                                           typename Shape::Sums& sums) const {
#pragma unroll
    for (int octet = 0; octet < Shape::kOctets; ++octet) {
      if (octet && octet % 2 == 0 && 8 * octet >= tokens) return;
      uint2 b[kSteps];
#pragma unroll
      for (int step = 0; step < kSteps; step += kLaneColumns / 4) {
        const int at = (offset ^ 32 * (index_ * kSteps + step)) + 8 * octet * kTokenBytes;
        load_inputs(shared + at, &b[step]);
      }
#pragma unroll
      for (int i = 0; i < 2 * kGroups; ++i) accumulate(i % 2, i / 2, b, sums[i % 2][octet]);
    }
  }

 private:
  static constexpr int kSteps = 4 / kCount, kGroups = ceil_div(Slab::kGroups, kCount);
  static constexpr int kGroupSteps = kSteps / kGroups;
  static constexpr u32 kMinusOnes = 0xbf80 * kBothHalves;

  __device__ __forceinline__ static void load_inputs(const u8* source, uint2* b) {
    if constexpr (kLaneColumns == 4) {
      *b = *reinterpret_cast<const uint2*>(source);
    } else {
      const uint4 eight = *reinterpret_cast<const uint4*>(source);
      b[0] = uint2{eight.x, eight.y}, b[1] = uint2{eight.z, eight.w};
    }
  }

  // These must be the operations of `WarpProduct::accumulate`, in its order.
  __device__ __forceinline__ void accumulate(int m, int group, const uint2 (&b)[kSteps],
                                             float (&sums)[4]) const {
    float unscaled[4] = {}, negated[4] = {};
#pragma unroll
    for (int step = group * kGroupSteps; step < (group + 1) * kGroupSteps; ++step) {
      mma(Slab::kScalesAfter ? unscaled : sums, a_[m][step], b[step].x, b[step].y);
      // Both halves get the same product, so the compiler makes it once.
      if constexpr (Slab::kHasMinimums)
        mma(negated, {kMinusOnes, kMinusOnes, kMinusOnes, kMinusOnes}, b[step].x, b[step].y);
    }
    if constexpr (Slab::kScalesAfter) add_scaled(unscaled, scales_[m][group], sums);
    if constexpr (Slab::kHasMinimums) add_scaled(negated, minimums_[m][group], sums);
  }

  __device__ __forceinline__ static void add_scaled(const float (&terms)[4], float2 scales,
                                                    float (&sums)[4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      sums[i] = fmaf(terms[i], i < 2 ? scales.x : scales.y, sums[i]);
      settle(sums[i]);
    }
  }

  int index_;
  u32 a_[2][kSteps][4];
  float2 scales_[2][kGroups], minimums_[2][kGroups];
};

// Afterwards none of the chain's warps still reads the last slab, and the copies of all have
// arrived, but for each one's kPending latest groups.
template <class Shape, int kPending = 0>
__device__ __forceinline__ void meet_chain(const Place& place) {
  if constexpr (kPending == 0) close_copy_group();
  await_copy_groups<kPending>();
  meet_warps(1 + place.chain, Shape::kChainThreads);
}

// A warp that has no tile in this pass still copies its share of the inputs.
template <class Shape>
__device__ __forceinline__ void help_chain(const Gemm& gemm, const Place& place, const Pass& pass,
                                           u8* shared) {
  const int slabs = gemm.sizes[pass.segment].stage_slabs, stop = pass.stop * slabs;
  int slab = (pass.first + place.chain) * slabs;
  InputCopier<Shape> copier(gemm, place, shared, slab);
  while (slab < stop) {
    const int step = slabs_to_next(slab & (slabs - 1), slabs);  // A stage has one slab or two.
    meet_chain<Shape>(place);
    copier.advance(step);
    if ((slab += step) < stop) copier.start();
  }
}

// Adds this warp's chain to `sums`. The copies of its first weights and inputs have been started.
// `buffer` holds `Decoder::kBufferSlabs` slabs, and is refilled as soon as they are in registers.
template <class Shape, class Decoder>
__device__ __forceinline__ void multiply_chain(const Gemm& gemm, const Decoder& decoder,
                                               const Place& place, const Pass& pass, u8* shared,
                                               u8* buffer, typename Shape::Sums& sums) {
  using SlabPiece = Piece<Shape, decltype(decoder.slab(buffer, 0, 0)), Decoder::kLaneColumns>;
  constexpr int kSlabs = Decoder::kSlabs, kHeld = Decoder::kBufferSlabs;
  constexpr int kSlabBytes = Decoder::kStageBytes / kSlabs;
  const int first = pass.first + place.chain, token = place.lane / 4;
  InputCopier<Shape> copier(gemm, place, shared, first * kSlabs);
  const u8* weights = pass.weights + first * Decoder::kStageBytes + 16 * place.lane;
  int offset = place.chain * Shape::kChainBytes + token * kTokenBytes +
               (place.lane % 4 * 2 * Decoder::kLaneColumns ^ 16 * chunk_swizzle(token));

  // Groups of copies take turns: a slab's inputs, and then its weights.
  close_copy_group(), close_copy_group();
  for (int stages = pass.stop - first; stages > 0; stages -= kChains) {
    // One buffer cannot hide DRAM's latency, so the next stage comes as far as L2.
    if (stages > kChains && place.lane == 0)
      prefetch_to_l2(weights + kChains * Decoder::kStageBytes, Decoder::kStageBytes);
#pragma unroll 1
    for (int s = 0; s < kSlabs; ++s) {
      const bool goes_on = s + 1 < kSlabs || stages > kChains;
      const int step = slabs_to_next(s, kSlabs);
      meet_chain<Shape, 1>(place);
      copier.advance(step);
      if (goes_on) copier.start();
      close_copy_group();
      await_copy_groups<1>();
      __syncwarp();
#pragma unroll
      for (int index = 0; index < SlabPiece::kCount; ++index) {
        const SlabPiece piece(decoder.slab(buffer, s % kHeld, place.lane), index);
        if (index == SlabPiece::kCount - 1) {
          weights += step * kSlabBytes;
          __syncwarp();
          if (goes_on && (s + 1) % kHeld == 0)
            start_weight_copy<kHeld * kSlabBytes>(buffer + 16 * place.lane, weights);
          close_copy_group();
        }
        piece.multiply(shared, offset, token_count(gemm), sums);
      }
      offset ^= Shape::kSideBytes;
    }
  }
}

}  // namespace capy::wide
