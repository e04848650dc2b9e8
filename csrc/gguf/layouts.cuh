// The decoder of ggml's block types: from a stage's bytes to a lane's BF16 MMA fragments.
#pragma once

#include "gguf/gguf.h"
#include "linear/formats.cuh"

namespace capy::gguf {

constexpr int kStageSlabs = 2;

enum class Code { kInteger, kPair, kGrid, kShiftedGrid };

// As in `formats/gguf_layouts.py`, with the constants of `formats/gguf_blocks.py` that a decoder needs.
struct Layout {
  Code code;
  int code_bits, code_values, scale_bits, group, factors, signs, zero;
  float scale_bias;
  bool minimums = false;

  constexpr int code_bytes() const { return 256 * code_bits / code_values; }
  constexpr int sign_bytes() const { return 32 * signs; }
  constexpr int scale_bytes() const { return 256 * scale_bits / group; }
  constexpr int slab_bytes() const {
    return code_bytes() + sign_bytes() + scale_bytes() * (minimums ? 2 : 1);
  }
  constexpr int stage_bytes() const { return kStageSlabs * slab_bytes() + 2 * kTileRows * factors; }
  constexpr int index_bits() const { return code_bits - (code == Code::kShiftedGrid); }
  constexpr int table_bytes() const {
    if (code == Code::kPair) return scale_bits == 8 ? 2048 : 1024;
    return code == Code::kInteger ? 0 : code_values << index_bits();
  }
};

constexpr Layout kLayouts[] = {
    {Code::kInteger, 2, 1, 4, 16, 2, 0, 0, 0, true},   // q2_k
    {Code::kInteger, 3, 1, 6, 16, 1, 0, 4, -32},       // q3_k
    {Code::kInteger, 4, 1, 6, 32, 2, 0, 0, 0, true},   // q4_k
    {Code::kInteger, 5, 1, 6, 32, 2, 0, 0, 0, true},   // q5_k
    {Code::kInteger, 6, 1, 8, 16, 1, 0, 32, -128},     // q6_k
    {Code::kInteger, 5, 1, 16, 32, 0, 0, 16, 0},       // q5_0
    {Code::kInteger, 4, 1, 16, 32, 0, 0, 0, 0, true},  // q4_1
    {Code::kInteger, 5, 1, 16, 32, 0, 0, 0, 0, true},  // q5_1
    {Code::kInteger, 3, 1, 0, 64, 1, 0, 4, 0},         // q3_g128
    {Code::kInteger, 8, 1, 16, 32, 0, 0, 0, 0},        // q8_0
    {Code::kPair, 8, 2, 16, 32, 0, 0, 0, 0},           // q4_0, iq4_nl
    {Code::kPair, 8, 2, 6, 32, 1, 0, 0, -32},          // iq4_xs
    {Code::kPair, 8, 2, 8, 16, 0, 0, 0, 0},            // mxfp4, nvfp4
    {Code::kGrid, 8, 8, 4, 32, 1, 7, 0, 0.5},          // iq2_xxs
    {Code::kGrid, 9, 8, 4, 16, 1, 7, 0, 0.5},          // iq2_xs
    {Code::kGrid, 10, 8, 4, 16, 1, 8, 0, 0.5},         // iq2_s
    {Code::kGrid, 8, 4, 4, 32, 1, 7, 0, 0.5},          // iq3_xxs
    {Code::kGrid, 9, 4, 4, 32, 1, 8, 0, 0.5},          // iq3_s
    {Code::kShiftedGrid, 12, 8, 3, 16, 1, 0, 0, 0.5},  // iq1_s, iq1_m
};
constexpr int kLayoutCount = sizeof kLayouts / sizeof(Layout);

// Calls `body` with the layout's number as a compile-time constant.
template <int kFirst = 0, int kStop = kLayoutCount, class Body>
__device__ __forceinline__ void with_layout(int number, Body body) {
  constexpr int kMiddle = (kFirst + kStop) / 2;
  if constexpr (kMiddle == kFirst) {
    body.template operator()<kFirst>();
  } else if (number < kMiddle) {
    with_layout<kFirst, kMiddle>(number, body);
  } else {
    with_layout<kMiddle, kStop>(number, body);
  }
}

// `offset` is a multiple of the table's size, so that it joins an index at no cost.
struct Table {
  const u8* origin;
  u32 offset;
};

// One owner's string of kCount fields. Indices are constants once loops are unrolled.
template <int kBits, int kCount, int kOwners>
class Fields {
 public:
  __device__ Fields(const u8* bytes, int lane) : bytes_(bytes), owner_(lane / (32 / kOwners)) {}

  __device__ __forceinline__ u32 word(int index) const {
    const u8* words = bytes_ + 4 * kOwners * index;
    if (32 * index + 16 == kBits * kCount) return reinterpret_cast<const uint16_t*>(words)[owner_];
    return reinterpret_cast<const u32*>(words)[owner_];
  }

  // A word with the field from bit `to` up, among other bits.
  __device__ __forceinline__ u32 at(int index, int to = 0) const {
    const int first = index * kBits / 32, from = index * kBits % 32;
    if (from + kBits > 32) return __funnelshift_r(word(first), word(first + 1), from - to);
    return from >= to ? word(first) >> (from - to) : word(first) << (to - from);
  }

 private:
  const u8* bytes_;
  int owner_;
};

// A lane's share of 32 rows x 64 columns. Fragments hold the levels, which BF16 holds exactly. The
// caller multiplies them by the scales and takes off the minimums, in float32.
template <int kNumber>
class Slab {
  static constexpr Layout k = kLayouts[kNumber];
  static constexpr Code kCode = k.code;
  static constexpr int kCodeBits = k.code_bits, kCodeValues = k.code_values,
                       kIndexBits = k.index_bits(), kScaleBits = k.scale_bits, kFactors = k.factors,
                       kSigns = k.signs, kZero = k.zero;
  static constexpr int kSignsAt = k.code_bytes(), kScalesAt = kSignsAt + k.sign_bytes(),
                       kMinimumsAt = kScalesAt + k.scale_bytes(), kSlabBytes = k.slab_bytes();
  static constexpr float kScaleBias = k.scale_bias;

 public:
  static constexpr int kStageBytes = k.stage_bytes(), kTableBytes = k.table_bytes();
  static constexpr int kGroups = kSlabColumns / k.group;
  static constexpr bool kScalesAfter = true, kHasMinimums = k.minimums;

  __device__ Slab(const u8* stage, int slab, Table table, int lane)
      : bytes_(stage + slab * kSlabBytes),
        factors_(reinterpret_cast<const u32*>(stage + kStageSlabs * kSlabBytes) + lane / 4 * 2),
        table_(table),
        lane_(lane) {}

  // The A operand of rows 16m.. in MMA step 0..3.
  __device__ __forceinline__ void fragment(int m, int step, u32 (&a)[4]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int c = i / 2, r = i % 2, field = 8 * m + 2 * step + r;
      if constexpr (kCode == Code::kInteger) {
        a[i] = integer_pair(m, 4 * step + i);
      } else if constexpr (kCode == Code::kPair) {
        a[i] = look_up(Fields<8, 32, 32>(bytes_, lane_).at(2 * field + c, 2), 0x3fc, 0);
      } else {
        a[i] = grid_pair(field, c);
      }
    }
  }

  // Both are of rows 16m + g and 16m + g + 8.
  __device__ __forceinline__ float2 scales(int m, int group) const {
    const Scales scales(bytes_ + kScalesAt, lane_);
    const int first = 2 * (m * kGroups + group);
    if constexpr (kScaleBits == 16) {
      return __half22float2(bits_as<__half2>(scales.word(first / 2)));
    } else if constexpr (kScaleBits == 0) {
      return __half22float2(bits_as<__half2>(factors_[m]));
    } else if constexpr (kFactors == 0) {
      return {__uint_as_float(look_up(scales.at(first, 2), 0x3fc, 1024)),
              __uint_as_float(look_up(scales.at(first + 1, 2), 0x3fc, 1024))};
    } else {
      return products(scales, first, factors_[m]);
    }
  }

  __device__ __forceinline__ float2 minimums(int m, int group) const {
    const Scales minimums(bytes_ + kMinimumsAt, lane_);
    const int first = 2 * (m * kGroups + group);
    if constexpr (kScaleBits == 16) {
      return __half22float2(bits_as<__half2>(minimums.word(first / 2)));
    } else {
      return products(minimums, first, factors_[kTileRows / 2 + m]);
    }
  }

 private:
  using Scales = Fields<kScaleBits, 4 * kGroups, 8>;

  __device__ u32 look_up(u32 bits, u32 mask, u32 fixed) const {
    const u32 offset = mask_or(bits, mask, table_.offset | fixed);
    return *reinterpret_cast<const u32*>(table_.origin + offset);
  }

  __device__ __forceinline__ u32 integer_pair(int m, int j) const {
    const auto word = [&](int index) {
      const uint2 both = reinterpret_cast<const uint2*>(bytes_)[32 * index + lane_];
      return m ? both.y : both.x;
    };
    if constexpr (kCodeBits == 8) {
      return byte_pair(word(j / 2) >> j % 2 * 8);
    } else {
      return subtract_pairs(biased_pair<kCodeBits>(word, j), kBoth128 + kZero * kBothHalves);
    }
  }

  // Two lanes share a code of eight values, and look up half of its bytes each.
  __device__ __forceinline__ u32 grid_pair(int field, int c) const {
    constexpr int kShift = kCodeValues == 8 ? 3 : 2;
    const u32 code = Fields<kCodeBits, 16, 128 / kCodeValues>(bytes_, lane_).at(field, kShift);
    const u32 bytes = look_up(code, ((1 << kIndexBits) - 1) << kShift, 4 * lane_ % kCodeValues);
    // With the constant second, each selector would cost a move into a register.
    const u32 biased = __byte_perm(kBoth128, bytes, c ? 0x1716 : 0x1514);
    if constexpr (kCode == Code::kShiftedGrid) {
      const u32 twice_top_bit = code >> (kShift + kIndexBits - 1) & 2;
      return subtract_pairs(biased, kBoth128 + (8 + twice_top_bit) * kBothHalves);
    } else {
      return mask_or(signs(c) << (15 - field), 0x8000 * kBothHalves,
                     subtract_pairs(biased, kBoth128));
    }
  }

  // Of this lane's columns 2c and 2c + 1, in the low and the high half.
  __device__ __forceinline__ u32 signs(int c) const {
    const Fields<16, kSigns, 16> columns(bytes_ + kSignsAt, lane_);
    if (kSigns == 8) return columns.word(lane_ % 2 * 2 + c);
    u32 later = columns.word(2 + c);
    if (c) {  // the eighth sign makes the parity even
      const u32 halves = columns.word(0) ^ columns.word(1) ^ columns.word(2) ^ later;
      later = mask_or(halves ^ halves << 16, 0xffff0000, later);
    }
    return lane_ % 2 ? later : columns.word(c);
  }

  // Two fields times their rows' factors, exactly. Float32 counts by ones from 2^23.
  __device__ __forceinline__ static float2 products(const Scales& fields, int first, u32 factors) {
    const auto number = [&](int index) {
      const u32 biased = mask_or(fields.at(index), (1 << kScaleBits) - 1, 0x4b000000);
      return __uint_as_float(biased) - (0x1p23f - kScaleBias);
    };
    const float2 factor = __half22float2(bits_as<__half2>(factors));
    return {number(first) * factor.x, number(first + 1) * factor.y};
  }

  const u8* bytes_;
  const u32* factors_;
  Table table_;
  int lane_;
};

}  // namespace capy::gguf
