// The decoder of ggml's block types: from a stage's bytes to a lane's BF16 MMA fragments.
// `formats/gguf_layouts.py` describes the bytes.
#pragma once

#include <bit>

#include "gguf/gguf.h"
#include "linear/formats.cuh"

namespace capy::gguf {

constexpr int kStageSlabs = 2;

enum class Code { kInteger, kPair, kGrid, kSelectors, kShiftedGrid };

// As in `formats/gguf_layouts.py`, with the constants of `formats/gguf_blocks.py` that a decoder
// needs.
struct Layout {
  Code code;
  int code_bits, code_values, scale_bits, group, factors, signs, zero;
  float scale_bias;
  bool minimums = false;

  constexpr int code_bytes() const { return 256 * code_bits / code_values; }
  constexpr int sign_bytes() const { return 32 * signs; }
  constexpr int scale_bytes() const { return 256 * scale_bits / group * (minimums ? 2 : 1); }
  constexpr int slab_bytes() const { return code_bytes() + sign_bytes() + scale_bytes(); }
  constexpr int stage_bytes() const { return kStageSlabs * slab_bytes() + 2 * kTileRows * factors; }
  constexpr int index_bits() const { return code_bits - (code == Code::kShiftedGrid); }
  // An MMA step must lie under one scale, so small groups give a lane only 4 consecutive columns.
  constexpr int lane_columns() const { return group == 16 ? 4 : 8; }
  constexpr int entry_bytes() const { return code_values == 8 ? 8 : 4; }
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
    {Code::kInteger, 4, 1, 16, 32, 0, 0, 8, 0},        // q4_0
    {Code::kInteger, 5, 1, 16, 32, 0, 0, 16, 0},       // q5_0
    {Code::kInteger, 4, 1, 16, 32, 0, 0, 0, 0, true},  // q4_1
    {Code::kInteger, 5, 1, 16, 32, 0, 0, 0, 0, true},  // q5_1
    {Code::kInteger, 3, 1, 0, 64, 1, 0, 4, 0},         // q3_g128
    {Code::kInteger, 8, 1, 16, 32, 0, 0, 0, 0},        // q8_0
    {Code::kPair, 8, 2, 16, 32, 0, 0, 0, 0},           // iq4_nl
    {Code::kPair, 8, 2, 6, 32, 1, 0, 0, -32},          // iq4_xs
    {Code::kPair, 8, 2, 8, 16, 0, 0, 0, 0},            // mxfp4, nvfp4
    {Code::kSelectors, 8, 8, 4, 32, 1, 7, 0, 0.5},     // iq2_xxs
    {Code::kSelectors, 9, 8, 4, 16, 1, 7, 0, 0.5},     // iq2_xs
    {Code::kSelectors, 10, 8, 4, 16, 1, 8, 0, 0.5},    // iq2_s
    {Code::kGrid, 8, 4, 4, 32, 1, 7, 0, 0.5},          // iq3_xxs
    {Code::kGrid, 9, 4, 4, 32, 1, 8, 0, 0.5},          // iq3_s
    {Code::kShiftedGrid, 12, 8, 3, 16, 1, 0, 0, 0.5},  // iq1_s, iq1_m
};
constexpr int kLayoutCount = sizeof kLayouts / sizeof(Layout);

// Whether a lane holds runs of four columns. It holds runs of eight in the plain formats too.
__device__ inline bool has_runs_of_four(int number) {
  constexpr u32 kMask = [] {
    u32 mask = 0;
    for (int i = 0; i < kLayoutCount; ++i) mask |= (kLayouts[i].lane_columns() == 4) << i;
    return mask;
  }();
  return number >= 0 && kMask >> number & 1;
}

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

// The kBytes that belong to one of kOwners owners, in registers. They are stored in pieces of 16
// bytes while they last, then of 8, 4, 2 and 1, and each piece for all owners side by side. Bit
// positions are constants once loops are unrolled.
template <int kBytes, int kOwners>
class BitString {
 public:
  __device__ __forceinline__ BitString(const u8* bytes, int lane) {
    load<0>(bytes, lane / (32 / kOwners));
  }

  __device__ __forceinline__ u32 word(int index) const { return words_[index]; }

  // A word with bits `first` to `first + count` from bit `to` up, among other bits.
  __device__ __forceinline__ u32 bits(int first, int count, int to = 0) const {
    const int index = first / 32, from = first % 32;
    if (from + count > 32) return __funnelshift_r(word(index), word(index + 1), from - to);
    return from >= to ? word(index) >> (from - to) : word(index) << (to - from);
  }

 private:
  template <int kDone>
  __device__ __forceinline__ void load(const u8* bytes, int owner) {
    constexpr int kLeft = kBytes - kDone;
    if constexpr (kLeft > 0) {
      constexpr int kSize = std::min(16u, std::bit_floor(u32(kLeft)));
      const u8* piece = bytes + kDone * kOwners + kSize * owner;
      u32* to = words_ + kDone / 4;
      if constexpr (kSize == 16) {
        const uint4 four = *reinterpret_cast<const uint4*>(piece);
        to[0] = four.x, to[1] = four.y, to[2] = four.z, to[3] = four.w;
      } else if constexpr (kSize == 8) {
        const uint2 two = *reinterpret_cast<const uint2*>(piece);
        to[0] = two.x, to[1] = two.y;
      } else if constexpr (kSize == 1) {
        static_assert(kDone % 4 == 2);
        *to |= *piece << 16;
      } else {
        *to = *reinterpret_cast<const std::conditional_t<kSize == 4, u32, uint16_t>*>(piece);
      }
      load<kDone + kSize>(bytes, owner);
    }
  }

  u32 words_[kBytes / 4 + 1];
};

// A lane's share of 32 rows x 64 columns. Fragments hold the levels, which BF16 holds exactly. The
// caller multiplies them by the scales and takes off the minimums, in float32.
//
// A masked field is a subnormal number, which one multiplication brings into the normal range,
// though not up to its true size. The row's factor makes up for that (`Layout.shrinkage`).
//
// The table has 2^kCopyBits copies of each entry side by side. Lanes that read different copies
// never meet in a bank.
template <int kNumber, int kCopyBits = 0>
class Slab {
  static constexpr Layout k = kLayouts[kNumber];
  static constexpr Code kCode = k.code;
  static constexpr int kCodeBits = k.code_bits, kCodeValues = k.code_values,
                       kIndexBits = k.index_bits(), kScaleBits = k.scale_bits, kFactors = k.factors,
                       kSigns = k.signs, kZero = k.zero;
  static constexpr int kCodeBytes = k.code_bytes(), kSignBytes = k.sign_bytes(),
                       kScaleBytes = k.scale_bytes(), kSlabBytes = k.slab_bytes();
  // Where a lane holds only four of eight columns, two lanes share their code or their seven signs.
  static constexpr bool kInFours = k.lane_columns() == 4;
  static constexpr int kCodeOwners = kCodeValues == 8 && kInFours ? 16 : 32,
                       kSignOwners = kSigns == 7 && kInFours ? 16 : 32;
  static constexpr int kEntryBits = std::countr_zero(u32(k.entry_bytes()));
  static constexpr float kScaleBias = k.scale_bias;

 public:
  static constexpr int kStageBytes = k.stage_bytes(), kTableBytes = k.table_bytes() << kCopyBits;
  static constexpr int kGroups = kSlabColumns / k.group, kLaneColumns = k.lane_columns();
  static constexpr bool kScalesAfter = true, kHasMinimums = k.minimums, kInRegisters = true;

  __device__ __forceinline__ Slab(const u8* stage, int slab, Table table, int lane)
      : codes_(stage + slab * kSlabBytes, lane),
        signs_(stage + slab * kSlabBytes + kCodeBytes, lane),
        scales_(stage + slab * kSlabBytes + kCodeBytes + kSignBytes, lane),
        factors_(stage + kStageSlabs * kSlabBytes, lane),
        table_(table),
        lane_(lane) {}

  // The A operand of rows 16m.. in MMA step 0..3.
  __device__ __forceinline__ void fragment(int m, int step, u32 (&a)[4]) const {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      uint2 pairs;
      if constexpr (kCode == Code::kInteger) {
        pairs = {integer_pair(m, 4 * step + r), integer_pair(m, 4 * step + 2 + r)};
      } else if constexpr (kCode == Code::kPair) {
        pairs = {entry(16 * m + 4 * step + 2 * r), entry(16 * m + 4 * step + 2 * r + 1)};
      } else if constexpr (kCode == Code::kGrid) {
        pairs = grid_pairs(m, step, r);
      } else if constexpr (kCode == Code::kSelectors) {
        pairs = selected_pairs(m, step, r);
      } else {
        pairs = shifted_pairs(m, 2 * step + r);
      }
      a[r] = pairs.x, a[r + 2] = pairs.y;
    }
  }

  // Both are of rows 16m + g and 16m + g + 8.
  __device__ __forceinline__ float2 scales(int m, int group) const {
    if constexpr (kScaleBits == 16) {
      return floats(scales_.word(2 * group + m));
    } else if constexpr (kScaleBits == 0) {
      return floats(factors_.word(m));
    } else if constexpr (kFactors == 0) {
      return {small_float(group, 2 * m), small_float(group, 2 * m + 1)};
    } else {
      return products(m, group, factors_.word(m), kScaleBias, 1);
    }
  }

  __device__ __forceinline__ float2 minimums(int m, int group) const {
    if constexpr (kScaleBits == 16) {
      const float2 both = floats(scales_.word(2 * (kGroups + group) + m));
      return {both.x * kLevelUnit, both.y * kLevelUnit};
    } else {
      return products(m, kGroups + group, factors_.word(2 + m), 0, kLevelUnit);
    }
  }

 private:
  using Pair = __nv_bfloat162;
  // BF16's largest power of two turns the subnormal whose bits are n into n * kLevelUnit.
  static constexpr u32 kLargestPower = 0x7f00;
  static constexpr float kLevelUnit = 0x1p-6f;

  __device__ static float2 floats(u32 halves) { return __half22float2(bits_as<__half2>(halves)); }

  __device__ u32 look_up(u32 offset) const {
    return *reinterpret_cast<const u32*>(table_.origin + offset);
  }

  // This lane's word of the table entry that a code picks.
  __device__ __forceinline__ u32 entry(int field) const {
    constexpr int kShift = kEntryBits + kCopyBits;
    const u32 own = table_.offset | 4 * lane_ % (1 << kShift);
    if constexpr (kCodeBits == 8) {
      return look_up(multiply_add_byte(codes_.word(field / 4), field % 4, 1 << kShift, own));
    }
    const u32 code = codes_.bits(field * kCodeBits, kIndexBits, kShift);
    return look_up(mask_or(code, ((1 << kIndexBits) - 1) << kShift, own));
  }

  // A byte for each of the four columns that this lane has in a step.
  __device__ __forceinline__ u32 grid_entry(int m, int step, int r) const {
    if constexpr (kCodeValues == 8 && !kInFours) {
      static_assert(kCodeBits == 8);
      const u32 own = table_.offset | 8 * lane_ % (8 << kCopyBits);
      const u32 offset = multiply_add_byte(codes_.word(m), step / 2 * 2 + r, 8 << kCopyBits, own);
      // Two steps share this load. A plain choice of word would let the compiler split it in two.
      const uint2 both = *reinterpret_cast<const uint2*>(table_.origin + offset);
      return select_bytes(both.x, both.y, step % 2 ? 0x7654 : 0x3210);
    } else {
      return entry(8 * m + 2 * step + r);
    }
  }

  // Pair `j` of two bit streams. BF16 is linear in its low eight bits, so the codes that lie within
  // one byte need no shift between them.
  __device__ __forceinline__ u32 integer_pair(int m, int j) const {
    const int index = 2 * (j * kCodeBits / 16) + m, first = j * kCodeBits % 16;
    if constexpr (kCodeBits == 8) {
      return byte_pair(codes_.word(index) >> first);
    } else {
      const int place = first % 8 + kCodeBits <= 8 ? first % 8 : 0,
                here = min(kCodeBits, 16 - first);
      const u32 all = (1 << kCodeBits) - 1, low = (1 << here) - 1;
      u32 tiny = codes_.word(index) >> (first - place) & (low << place) * kBothHalves;
      if (here < kCodeBits) {
        tiny = mask_or(codes_.word(index + 2) << here, (all ^ low) * kBothHalves, tiny);
      }
      const Pair gain = bits_as<Pair>((kLargestPower - (place << 7)) * kBothHalves);
      if constexpr (kZero == 0) return bits_as<u32>(__hmul2(bits_as<Pair>(tiny), gain));
      constexpr u32 kMinusZero = std::bit_cast<u32>(-kZero * kLevelUnit) >> 16;
      return bits_as<u32>(
          __hfma2(bits_as<Pair>(tiny), gain, bits_as<Pair>(kMinusZero * kBothHalves)));
    }
  }

  // A size and its sign are the two bytes of a subnormal BF16.
  __device__ __forceinline__ uint2 grid_pairs(int m, int step, int r) const {
    const u32 sizes = grid_entry(m, step, r);
    const u32 tops = signs(m, step) << (7 - sign_bit(m, step, r)) & 0x80808080;
    const auto pair = [&](u32 selectors) {
      return bits_as<u32>(__hmul2(bits_as<Pair>(__byte_perm(sizes, tops, selectors)),
                                  bits_as<Pair>(kLargestPower * kBothHalves)));
    };
    return {pair(0x5140), pair(0x7362)};
  }

  // The levels are 8, 25 and 43, and with either sign their BF16 forms have only seven different
  // bytes. An entry's nibbles select those. A sign flips one bit of the high byte's selector: row g
  // flips the first and row g + 8 the second, so that they share a shift.
  __device__ __forceinline__ uint2 selected_pairs(int m, int step, int r) const {
    // The spare byte keeps this in a register, where a constant would be moved into one each time.
    const u32 low_bytes = 0x2cc800 | lane_ << 24, high_bytes = r ? 0x42c1c241 : 0x42c2c141;
    const int from = sign_bit(m, step, 0);
    const u32 flips = from <= 4 ? signs(m, step) << (4 - from) : signs(m, step) >> (from - 4);
    const u32 selectors = grid_entry(m, step, r) ^ (flips & 0x10101010 << r);
    // Adding zero in FP16 moves the upper half down, and spares the busy integer unit a shift.
    const __half2 upper = __hadd2(__high2half2(bits_as<__half2>(selectors)), bits_as<__half2>(0u));
    return {select_bytes(low_bytes, high_bytes, selectors),
            select_bytes(low_bytes, high_bytes, bits_as<u32>(upper))};
  }

  __device__ __forceinline__ uint2 shifted_pairs(int m, int field) const {
    const u32 bytes = entry(8 * m + field);
    const u32 twice_top_bit = codes_.bits((8 * m + field) * kCodeBits + kIndexBits, 1, 1) & 2;
    const u32 bias = kBoth128 + (8 + twice_top_bit) * kBothHalves;
    // With the constant second, each selector would cost a move into a register.
    return {subtract_pairs(__byte_perm(kBoth128, bytes, 0x1514), bias),
            subtract_pairs(__byte_perm(kBoth128, bytes, 0x1716), bias)};
  }

  // A byte for each of the four columns that this lane has in a step. Where seven bytes in eight
  // are stored they are running parities, so a sign is the difference between two neighbours.
  __device__ __forceinline__ u32 signs(int m, int step) const {
    if constexpr (kSigns == 8) {
      return signs_.word(m);
    } else if constexpr (kInFours) {
      const u32 first = signs_.word(m), last = m ? signs_.bits(88, 24) : signs_.word(2) & 0xffffff;
      return select_bytes(first, last, lane_ % 2 ? 0x7654 : 0x3210) ^
             select_bytes(first, last, lane_ % 2 ? 0x6543 : 0x2107);
    } else {
      return signs_.word(step % 2) ^ (step % 2 ? signs_.bits(24, 32) : signs_.word(0) << 8);
    }
  }

  // Which bit of those bytes is the sign.
  __device__ static int sign_bit(int m, int step, int r) {
    return (kSigns == 8 || kInFours ? 2 * step : 4 * m + step / 2 * 2) + r;
  }

  // The scale table follows the table of pairs.
  __device__ __forceinline__ float small_float(int group, int row) const {
    const u32 own = table_.offset | 1024 << kCopyBits | 4 * lane_ % (4 << kCopyBits);
    return __uint_as_float(
        look_up(multiply_add_byte(scales_.word(group), row, 4 << kCopyBits, own)));
  }

  // Two rows' fields plus `bias`, times their factors, `unit` and 2^-38, exactly. Float32 is linear
  // in its low 24 bits, so the fields that fit there need no shift between them.
  __device__ __forceinline__ float2 products(int m, int group, u32 factors, float bias,
                                             float unit) const {
    constexpr int kRows = kScaleBits <= 6 ? 4 : 2;
    const auto product = [&](int row, float factor) {
      const int place = row % kRows * kScaleBits, first = (4 * group + row) * kScaleBits - place;
      const u32 tiny = scales_.bits(first, kRows * kScaleBits) & ((1 << kScaleBits) - 1) << place;
      const float gain = factor * (unit * 0x1p111f / (1 << place));
      if (bias == 0) return __uint_as_float(tiny) * gain;
      return fmaf(__uint_as_float(tiny), gain, factor * (bias * unit * 0x1p-38f));
    };
    return {product(2 * m, floats(factors).x), product(2 * m + 1, floats(factors).y)};
  }

  BitString<kCodeBytes / kCodeOwners, kCodeOwners> codes_;
  BitString<kSignBytes / kSignOwners, kSignOwners> signs_;
  BitString<kScaleBytes / 8, 8> scales_;
  BitString<8 * kFactors, 8> factors_;
  Table table_;
  int lane_;
};

}  // namespace capy::gguf
