// One block rounds one token, in whichever kernel has just computed it.
#pragma once

#include <cuda_fp8.h>

#include "common/numeric.cuh"
#include "rounding/rounding.h"

namespace capy {

constexpr float kLargestInt8 = 127, kLargestE4m3 = 448, kLargestE2m1 = 6;
// No factor is zero, even for a row of zeros.
constexpr float kLeastPeak = 0x1p-60f;
// Float32 counts by ones from here, in both directions. So adding this rounds a small number to the
// nearest integer, and leaves that in the low bits.
constexpr float kIntegerBias = 0x1.8p23f;

// Byte `kByte` of each of four numbers.
template <int kByte>
__device__ inline u32 bytes_of(const float* x) {
  const auto pair = [&](int i) {
    return __byte_perm(__float_as_uint(x[i]), __float_as_uint(x[i + 1]), 0x40 + 0x11 * kByte);
  };
  return __byte_perm(pair(0), pair(2), 0x5410);
}

__device__ inline uint2 to_e4m3(const Eight& x) {
  const __nv_fp8x4_e4m3 low(float4{x[0], x[1], x[2], x[3]}), high(float4{x[4], x[5], x[6], x[7]});
  return {low.__x, high.__x};
}

// A code rises by 2, 1 and then 1/2 for each unit of the value. Ties go to the even code.
__device__ inline u32 to_e2m1(float x) {
  const float size = fabsf(x);
  const float code = fminf(fminf(fmaf(size, 2, kIntegerBias), size + (kIntegerBias + 2)),
                           fminf(fmaf(size, 0.5f, kIntegerBias + 4), kIntegerBias + 7));
  return (__float_as_uint(code) & 7) | (__float_as_uint(x) >> 28 & 8);
}

__device__ inline float peak_of(const Eight& x) {
  float peak = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) peak = fmaxf(peak, fabsf(x[i]));
  return peak;
}

// Multiplies the 64 values that eight lanes hold by the Hadamard matrix of `ops/int8.py`.
__device__ inline Eight rotate_slab(Eight x) {
  const auto butterflies = [&] {
#pragma unroll
    for (int bit = 1; bit < 8; bit *= 2) {
      x = Eight::of([&](int i) { return i & bit ? x[i ^ bit] - x[i] : x[i] + x[i ^ bit]; });
    }
  };
  butterflies();
  // Each bit of the index within a lane changes places with a bit of the lane's number.
#pragma unroll
  for (int bit = 1; bit < 8; bit *= 2) {
    const bool upper = threadIdx.x & 4 / bit;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (i & bit) continue;
      const float other = __shfl_xor_sync(kAllLanes, upper ? x[i] : x[i + bit], 4 / bit);
      x[i] = upper ? other : x[i];
      x[i + bit] = upper ? x[i + bit] : other;
    }
  }
  butterflies();
  return x;
}

// Whether this block's row only pads NVFP4's group scales. If so, it clears them.
__device__ inline bool clears_padding(const Rounded& out, int row) {
  if (row < out.rows) return false;
  for (int group = threadIdx.x; group < out.columns / 16; group += blockDim.x)
    out.group_scale(row, group) = 0;
  return true;
}

// Piece `i` of a thread starts at this column. Held in registers, these would spill on sm_120.
__device__ inline int piece_column(int i) { return 8 * (i * blockDim.x + thread_index()); }

// Pieces past the token's end must be zeros. It holds one block-wide barrier.
template <Rounding kRounding, int kPieces>
__device__ __forceinline__ void round_token(Eight (&pieces)[kPieces], int token,
                                            const Rounded& out) {
  __shared__ float warp_peaks[32];
  const int lane = threadIdx.x % 32;
  float peak = kLeastPeak;
#pragma unroll
  for (Eight& piece : pieces) {
    if constexpr (kRounding == Rounding::kInt8) piece = rotate_slab(piece);
    peak = fmaxf(peak, peak_of(piece));
  }
  // Positive floats are ordered as their bits are.
  const auto warp_max = [](float x) {
    return __uint_as_float(__reduce_max_sync(kAllLanes, __float_as_uint(x)));
  };
  peak = warp_max(peak);
  if (lane == 0) warp_peaks[threadIdx.x / 32] = peak;
  __syncthreads();
  peak = warp_max(lane < blockDim.x / 32 ? warp_peaks[lane] : 0);

  constexpr float kLargest = kRounding == Rounding::kInt8  ? kLargestInt8
                             : kRounding == Rounding::kFp8 ? kLargestE4m3
                                                           : kLargestE2m1 * kLargestE4m3;
  const float factor = peak / kLargest, inverse = kLargest / peak;
  // The rotation made the values eight times as large.
  if (threadIdx.x == 0) out.factors[token] = kRounding == Rounding::kInt8 ? factor / 8 : factor;
#pragma unroll
  for (int i = 0; i < kPieces; ++i) {
    const int column = piece_column(i);
    const size_t index = size_t(token) * out.columns + column;
    if constexpr (kRounding == Rounding::kInt8) {
      if (column >= out.slabs() * kSlabColumns) continue;
      const Eight x = Eight::of([&](int j) { return fmaf(pieces[i][j], inverse, kIntegerBias); });
      u8* chunk = out.int8_chunk(column / kSlabColumns, token, lane / 2 % 4);
      reinterpret_cast<uint2*>(chunk)[lane % 2] = {bytes_of<0>(x.v), bytes_of<0>(x.v + 4)};
    } else if constexpr (kRounding == Rounding::kFp8) {
      if (column >= out.columns) continue;
      *reinterpret_cast<uint2*>(out.codes + index) = to_e4m3(pieces[i] * inverse);
    } else {
      const __nv_fp8_e4m3 scale(lane_max(peak_of(pieces[i]), 2) / (kLargestE2m1 * factor));
      if (column >= out.columns) continue;
      const Eight x = pieces[i] * (scale.__x ? 1 / (float(scale) * factor) : 0);
      u32 codes = 0;
#pragma unroll
      for (int j = 0; j < 8; ++j) codes |= to_e2m1(x[j]) << 4 * j;
      *reinterpret_cast<u32*>(out.codes + index / 2) = codes;
      if (lane % 2 == 0) out.group_scale(token, column / 16) = scale.__x;
    }
  }
}

// Calls `body` with the rounding as a compile-time constant.
template <class Body>
void with_rounding(Rounding rounding, Body body) {
  if (rounding == Rounding::kInt8) return body.template operator()<Rounding::kInt8>();
  if (rounding == Rounding::kFp8) return body.template operator()<Rounding::kFp8>();
  body.template operator()<Rounding::kNvfp4>();
}

// What storing in BF16 leaves. A kernel that rounds its own results starts from this, so that it
// gives the same codes as `round_tokens` would.
__device__ inline Eight as_stored(const Eight& x) { return Eight::unpack(x.pack()); }

}  // namespace capy
