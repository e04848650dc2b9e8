// One decoder for each weight format: from a slab's bytes to a lane's BF16 MMA fragments.
#pragma once

#include "common/numeric.cuh"
#include "linear/linear.h"

namespace capy {

__host__ __device__ constexpr int code_bits(Format format) {
  constexpr int bits[] = {16, 8, 4, 4, 5, 6, 8, 8, 4};
  return bits[int(format)];
}

__host__ __device__ constexpr int slab_bytes(Format format) {
  constexpr int scale_bytes[] = {0, 0, 128, 64, 64, 64, 128, 64, 192};
  return 256 * code_bits(format) + scale_bytes[int(format)];
}

__device__ inline const Segment& segment_of(const Weight& weight, int tile) {
  const Segment* segment = weight.segments;
  while (tile >= segment->first_tile + segment->tiles) ++segment;
  return *segment;
}

// Calls `body` with the format as a compile-time constant.
template <class Body>
__device__ __forceinline__ void with_format(Format format, Body body) {
  switch (format) {
    case Format::kDense:
      return body.template operator()<Format::kDense>();
    case Format::kFp8:
      return body.template operator()<Format::kFp8>();
    case Format::kNvfp4:
      return body.template operator()<Format::kNvfp4>();
    case Format::kQ4:
      return body.template operator()<Format::kQ4>();
    case Format::kQ5:
      return body.template operator()<Format::kQ5>();
    case Format::kQ6:
      return body.template operator()<Format::kQ6>();
    case Format::kQ8:
      return body.template operator()<Format::kQ8>();
    case Format::kFp8Groups:
      return body.template operator()<Format::kFp8Groups>();
    case Format::kQ4Zeros:
      return body.template operator()<Format::kQ4Zeros>();
  }
}

constexpr u32 kBothHalves = 0x00010001;
constexpr u32 kBoth128 = 0x4300 * kBothHalves;  // BF16 counts by ones from 128

__device__ inline u32 subtract_pairs(u32 a, u32 b) {
  return bits_as<u32>(__hsub2(bits_as<__nv_bfloat162>(a), bits_as<__nv_bfloat162>(b)));
}

// Pair `j` of two bit streams of unsigned codes, each plus 128, in BF16. `word(i)` reads them.
template <int kBits, class Word>
__device__ __forceinline__ u32 biased_pair(Word word, int j) {
  const int index = j * kBits / 16, shift = j * kBits % 16, here = min(kBits, 16 - shift);
  const u32 all = (1 << kBits) - 1, first = (1 << here) - 1;
  const u32 biased = mask_or(word(index) >> shift, first * kBothHalves, kBoth128);
  if (here == kBits) return biased;
  return mask_or(word(index + 1) << here, (all ^ first) * kBothHalves, biased);
}

// The signed bytes at the low end of each half, in BF16.
__device__ inline u32 byte_pair(u32 bytes) {
  const u32 low = mask_or(bytes, 0x7f * kBothHalves, kBoth128),
            sign = mask_or(bytes, 0x80 * kBothHalves, kBoth128);
  return subtract_pairs(low, sign);
}

// The E4M3 values at the low or the high end of each half, in BF16. Their bits, moved to the low
// end of BF16's exponent, are worth value * 2^-120.
__device__ __forceinline__ u32 fp8_pair(u32 w, bool is_high) {
  using Pair = __nv_bfloat162;
  const u32 high = is_high ? w : w << 8, moved = is_high ? w >> 4 : w << 4;
  const u32 tiny = mask_or(high, 0x8000 * kBothHalves, moved & 0x07f0 * kBothHalves);
  return bits_as<u32>(__hmul2(bits_as<Pair>(tiny), bits_as<Pair>(0x7b80 * kBothHalves)));
}

// Puts each code's sign in BF16's place, and its size at the low end of the exponent.
__device__ __forceinline__ void spread_e2m1(u32 w, u32 (&a)[4]) {
  a[0] = w;
  a[1] = __funnelshift_r(w, w, 3);
  a[2] = __funnelshift_r(w, w, 6);
  a[3] = (w & 0x001b001b) * (1 << 3 | 1 << 8 | 1 << 14);
}

// Codes become value * 2^-126 and scales value * 2^119; the row's factor restores the 2^7.
__device__ __forceinline__ void decode_nvfp4(u32 w, u32 scale_bytes, int h, u32 (&a)[4]) {
  using Pair = __nv_bfloat162;
  constexpr u32 kSignAndMagnitude = 0x81c081c0;
  spread_e2m1(w, a);
  const Pair scales =
      bits_as<Pair>(__byte_perm(scale_bytes, 0, h ? 0x4342 : 0x4140) * 16 + 0x76807680);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const Pair scale = i % 2 ? __high2bfloat162(scales) : __low2bfloat162(scales);
    a[i] = bits_as<u32>(__hmul2(bits_as<Pair>(a[i] & kSignAndMagnitude), scale));
  }
}

// A lane's share of 32 rows x 64 columns. Fragments are exact. FP16 scales are left out, since
// a code times one does not fit BF16; the caller applies them in float32.
//
// Words that are loaded where they are used come singly, and meet bank conflicts. A kernel with
// registers to spare has them all loaded early, in pairs.
template <Format F, bool kLoadsEarly = false>
class Slab {
 public:
  static constexpr bool kScalesAfter = F >= Format::kQ4, kHasMinimums = false;
  static constexpr int kGroups = F == Format::kQ8 || F == Format::kQ4Zeros ? 2 : 1;
  // Whether it reads no more of its bytes once it is constructed.
  static constexpr bool kInRegisters = kLoadsEarly && kGroups == 1;

  __device__ __forceinline__ Slab(const u8* bytes, int lane)
      : words_(reinterpret_cast<const uint2*>(bytes) + lane),
        scales_(reinterpret_cast<const uint2*>(bytes + 256 * kBits) +
                (F == Format::kNvfp4 ? lane / 2 : lane / 4)),
        zeros_(reinterpret_cast<const u32*>(bytes + 256 * kBits + 128) + lane / 4) {
    if constexpr (kLoadsEarly) {
#pragma unroll
      for (int i = 0; i < kBits; ++i) loaded_words_[i] = words_[32 * i];
      if constexpr (F == Format::kNvfp4 || kScalesAfter) loaded_scales_ = *scales_;
    }
  }

  // The A operand of rows 16m.. in MMA step 0..3.
  __device__ __forceinline__ void fragment(int m, int step, u32 (&a)[4]) const {
    if constexpr (F == Format::kNvfp4) {
      decode_nvfp4(word(m, step), scale_word(m, 0), step / 2, a);
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) a[i] = pair(m, 4 * step + i);
    }
  }

  // Of rows 16m + g and 16m + g + 8.
  __device__ float2 scales(int m, int group) const {
    return __half22float2(bits_as<__half2>(scale_word(m, group)));
  }

  // NVFP4 as it was stored, for row 16m + 8r + g in half h of the slab: this lane's eight codes,
  // and their scale. With these, a row's factor must be multiplied by kE2m1Correction.
  static constexpr float kE2m1Correction = 0x1p-7f;

  __device__ __forceinline__ u32 e2m1_codes(int m, int r, int h) const {
    u32 codes = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      u32 a[4];
      spread_e2m1(word(m, 2 * h + i / 2), a);
      const u32 pair = a[i % 2 * 2 + r];
      const u32 both = (pair >> 6 & 7 * kBothHalves) | (pair >> 12 & 8 * kBothHalves);
      codes |= ((both | both >> 12) & 255) << 8 * i;
    }
    return codes;
  }

  __device__ float e2m1_scale(int m, int r, int h) const {
    return __uint_as_float(((scale_word(m, 0) >> 8 * (2 * h + r) & 255) + (118 << 3)) << 20);
  }

 private:
  static constexpr int kBits = code_bits(F);
  using Pair = __nv_bfloat162;

  __device__ static u32 half(uint2 both, int m) { return m ? both.y : both.x; }
  __device__ u32 word(int m, int index) const {
    return half(kLoadsEarly ? loaded_words_[index] : words_[32 * index], m);
  }
  __device__ u32 scale_word(int m, int group) const {
    return half(kLoadsEarly && group == 0 ? loaded_scales_ : scales_[8 * group], m);
  }

  __device__ __forceinline__ u32 pair(int m, int j) const {
    const int index = j * kBits / 16, shift = j * kBits % 16;
    const u32 w = word(m, index);
    if constexpr (F == Format::kDense) {
      return w;
    } else if constexpr (F == Format::kFp8 || F == Format::kFp8Groups) {
      return fp8_pair(w, shift);
    } else if constexpr (F == Format::kQ8) {
      return byte_pair(w >> shift);
    } else if constexpr (F == Format::kQ4) {
      // BF16 is linear in its low eight bits, so a byte's two codes need no shift between them.
      // They become value * 2^-6, which the row's factor restores.
      const u32 tiny = (shift < 8 ? w : w >> 8) & (shift % 8 ? 0xf0 : 0x0f) * kBothHalves;
      const u32 gain = shift % 8 ? 0x7d00 : 0x7f00, minus_an_eighth = 0xbe00;
      return bits_as<u32>(__hfma2(bits_as<Pair>(tiny), bits_as<Pair>(gain * kBothHalves),
                                  bits_as<Pair>(minus_an_eighth * kBothHalves)));
    } else {
      const u32 biased = biased_pair<kBits>([&](int i) { return word(m, i); }, j);
      u32 zero = kBoth128 + (kBothHalves << (kBits - 1));
      if constexpr (F == Format::kQ4Zeros)
        zero = __byte_perm(zeros_[j / 8 * 8], kBoth128, 0x5050 + 0x0101 * (2 * m + j % 2));
      return subtract_pairs(biased, zero);
    }
  }

  const uint2 *words_, *scales_;
  const u32* zeros_;
  uint2 loaded_words_[kBits], loaded_scales_;
};

}  // namespace capy
