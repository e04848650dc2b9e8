// A block of the decode GEMM: one or two tiles of 32 rows, whose warps take turns along K.
//
// A token's sum is taken in an order that depends on the weight's shape alone.
#pragma once

#include "linear/gemm.cuh"

namespace capy::gemm_block {

constexpr int kWarps = 4;
// Stages in a warp's ring. Many blocks with short rings beat few with long ones.
constexpr int kDepth = 2;

struct Gemm {
  Weight weight;
  Activations<const bf16> x;
  int tokens;
  Activations<void> out;
  Epilogue epilogue;
  int ring_bytes;  // of one warp
  // So many blocks start during a norm or an exchange, which leaves the card's memory idle.
  int waiting_blocks;
};

// Each token takes kSpacing columns of the MMA. kTiled is whether `x` is.
template <int kTiles, int kOctets, int kSlabsAhead, int kSpacing = 1, bool kTiled = false>
struct Block {
  static constexpr int kRows = kTiles * kTileRows, kTokens = 8 * kOctets / kSpacing;
  static constexpr int kPartialStride = kRows + 4;
  static constexpr int kPartialBytes = kTokens * kPartialStride * sizeof(float);
  using Product = WarpProduct<kTiles, kOctets, kSlabsAhead, kDepth, kSpacing, kTiled>;

  const Gemm& gemm;
  const int lane = threadIdx.x % 32, warp = uniform(threadIdx.x / 32);
  const int first_token = blockIdx.x * kTokens;
  int first_tile = blockIdx.z * kTiles;
  float sums[kTiles][2][kOctets][4] = {};

  template <class Decoder>
  __device__ __forceinline__ void multiply(Decoder decoder, const Segment& segment, u8* ring,
                                           CopyRing<kDepth>& copies) {
    const int stages = gemm.weight.slabs() / Decoder::kSlabs;
    const int first = stages * blockIdx.y / gridDim.y + warp;
    const int stop = stages * (blockIdx.y + 1) / gridDim.y;
    const u8* weights =
        segment.data + size_t(first_tile - segment.first_tile) * stages * Decoder::kStageBytes;
    // Absent tokens repeat the last, and are never stored.
    const auto row_of = [&](int octet) {
      const int own = (kOctets < 4 ? lane : thread_index() % 32) / 4;  // spares four registers
      // Tiles have room for absent tokens, and then both octets share an address.
      if constexpr (kTiled && kOctets == 2) return (8 * octet + own) * kRunColumns;
      return min(first_token + (8 * octet + own) / kSpacing, gemm.tokens - 1) * int(gemm.x.stride);
    };
    // The norm of several tokens' parts does better to find the GPU empty: 2% of an MTP round.
    const bool releases_late = kOctets == 1 && gridDim.y > 1 && gemm.tokens > 1;
    Product::template stream<kWarps>(decoder, weights, stages, first, stop, gemm.x.data,
                                     gemm.weight.inputs, row_of, lane, ring, copies, sums,
                                     !releases_late, blockIdx.z < gemm.waiting_blocks);
    if (releases_late) release_next_kernel();
  }

  // Adds the warps' sums, through their spent rings, and writes them from `first_tile` on. This
  // thread's row is made of those that lie `elsewhere` floats from its own.
  __device__ __forceinline__ void finish(u8* rings, const float* factors, int elsewhere = 0) {
    const int lane = thread_index() % 32, warp = thread_index() / 32;
    const auto partials = [&](int w) {
      return reinterpret_cast<float*>(rings + w * gemm.ring_bytes);
    };
#pragma unroll
    for (int half = 0; half < 2 * kTiles; ++half) {
#pragma unroll
      for (int i = 0; i < 4 * kOctets; i += kSpacing) {
        const int token = (i / 4 * 8 + lane % 4 * 2 + i % 2) / kSpacing,
                  row = 16 * half + i % 4 / 2 * 8 + lane / 4;
        partials(warp)[token * kPartialStride + row] = sums[half / 2][half % 2][i / 4][i % 4];
      }
    }
    await_all_copies();
    __syncthreads();
    // The next kernel waits for this, so a thread takes all of its tokens at once.
    constexpr int kStep = kWarps / kTiles, kEach = ceil_div(kTokens, kStep);
    const int own = threadIdx.x % kRows, row = first_tile * kTileRows + own;
    const int token = warp / kTiles, left = gemm.tokens - first_token - token;
    if (left <= 0) return;
    float totals[kEach] = {};
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
#pragma unroll
      for (int w = 0; w < kWarps; ++w)
        totals[i] += partials(w)[(token + i * kStep) * kPartialStride + own + elsewhere];
      totals[i] *= factors[own];
    }
    const auto write = [&](auto* out, int column, bool has_column) {
      out += gemm.out.offset(blockIdx.y * gemm.tokens + first_token + token, column);
#pragma unroll
      for (int i = 0; i < kEach; ++i, out += kStep * gemm.out.stride) {
        if (has_column && row < gemm.weight.outputs && i * kStep < left) *out = totals[i];
      }
    };
    if (gemm.epilogue == Epilogue::kFloat)
      return write(static_cast<float*>(gemm.out.data), row, true);
    if (gemm.epilogue == Epilogue::kBf16)
      return write(static_cast<bf16*>(gemm.out.data), row, true);
#pragma unroll
    for (float& total : totals) total = silu(total) * __shfl_down_sync(kAllLanes, total, 16);
    write(static_cast<bf16*>(gemm.out.data), row / kTileRows * 16 + lane, lane < 16);
  }
};

inline bool tiles_pair_up(const Weight& weight) {
  return std::all_of(weight.segments, weight.segments + weight.segment_count,
                     [](const Segment& segment) { return segment.tiles % 2 == 0; });
}

}  // namespace capy::gemm_block
