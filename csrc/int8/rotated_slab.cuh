// From a packed slab in any format to a lane's share of its rotated values.
//
// The Hadamard matrix has the sign (-1)^popcount(reversed(p) & c) between output p and column c, so
// each of the six bits can be done on its own. The tensor cores do the four that vary within an MMA
// step, exactly, since the codes are BF16 and the signs too. The scales follow, and then the two
// bits that tell the steps apart.
#pragma once

#include "gguf/layouts.cuh"
#include "rounding/token.cuh"

namespace capy::int8 {

// A lane has outputs 16 t to 16 t + 15 of the rows 8 i + g, where t = lane % 4 and g = lane / 4.
class RotatedSlabs {
 public:
  // Each value of row 8 i + g is multiplied by `gains[i]`.
  __device__ RotatedSlabs(const Segment& segment, int lane, const float (&gains)[4])
      : segment_(segment),
        lane_(lane),
        in_blocks_(gguf::layout_of(segment_) >= 0),
        gains_{gains[0], gains[1], gains[2], gains[3]} {
    // Of a step's columns, a lane holds a run of four in ggml's layouts and half a run of eight in
    // the others. So the bit that the second MMA adds, and the steps' low bit, change places.
    const int first_column = (in_blocks_ ? 4 : 8) * (lane % 4), g = lane / 4;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int reversed = g / 4 + g / 2 % 2 * 2 + g % 2 * 8 + i / 2 * (in_blocks_ ? 4 : 16);
      const auto sign = [&](int c) { return __popc(reversed & first_column + c) % 2 ? -1.f : 1.f; };
      signs_[i / 2][i % 2] = pack_pair(sign(i % 2 * 2), sign(i % 2 * 2 + 1));
    }
  }

  // Calls `body(i, the lane's 16 values of row 8 i + g)`, in the order that `to_codes` undoes.
  // `index` counts slabs from `bytes`: the segment's data, or a copy of some of its pairs of slabs.
  template <class Body>
  __device__ __forceinline__ void rotate(const u8* bytes, size_t index, Body body) const {
    const Decoded decoded = decode(bytes, index);
#pragma unroll
    for (int m = 0; m < 2; ++m) {
      float steps[4][2][4] = {};
#pragma unroll
      for (int i = 0; i < 8; ++i)
        mma(steps[i / 2][i % 2], decoded.levels[m][i / 2], signs_[i % 2][0], signs_[i % 2][1]);
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const auto of_row = [&](float2 both) { return (r ? both.y : both.x) * gains_[2 * m + r]; };
        float values[16];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int j = i / 2, e = i % 2;
          float x[4];
#pragma unroll
          for (int step = 0; step < 4; ++step) {
            x[step] = steps[step][j][2 * r + e] * of_row(decoded.scales[m][step]);
            // A constant's rotation is zero but for its first output.
            if (i == 0) x[step] -= of_row(decoded.minimums[m][step]) * (lane_ % 4 ? 0 : 16);
          }
          const float sums[2] = {x[0] + x[1], x[2] + x[3]}, gaps[2] = {x[0] - x[1], x[2] - x[3]};
          float* out = values + 4 * e + 2 * j;
          out[0] = sums[0] + sums[1], out[1] = sums[0] - sums[1];
          out[8] = gaps[0] + gaps[1], out[9] = gaps[0] - gaps[1];
        }
        body(2 * m + r, values);
      }
    }
  }

  // The nearest integers, as bytes in the order of the outputs.
  __device__ __forceinline__ uint4 to_codes(const float (&values)[16]) const {
    u32 words[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float* x = values + 4 * i;
      words[i] = low_bytes(x[0] + kIntegerBias, x[1] + kIntegerBias, x[2] + kIntegerBias,
                           x[3] + kIntegerBias);
    }
    const u32 low = in_blocks_ ? 0x5410 : 0x3210, high = in_blocks_ ? 0x7632 : 0x7654;
    return {__byte_perm(words[0], words[2], low), __byte_perm(words[1], words[3], low),
            __byte_perm(words[0], words[2], high), __byte_perm(words[1], words[3], high)};
  }

 private:
  // Indexed by [rows 16 m..][MMA step].
  struct Decoded {
    u32 levels[2][4][4];
    float2 scales[2][4], minimums[2][4];
  };

  // Only this much is compiled once for each format.
  __device__ __forceinline__ Decoded decode(const u8* bytes, size_t index) const {
    Decoded out;
    const auto take = [&]<class Decoder>(const Decoder& decoder) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int m = i / 4, step = i % 4, group = step * Decoder::kGroups / 4;
        decoder.fragment(m, step, out.levels[m][step]);
        out.scales[m][step] = {1, 1}, out.minimums[m][step] = {};
        if constexpr (Decoder::kScalesAfter) out.scales[m][step] = decoder.scales(m, group);
        if constexpr (Decoder::kHasMinimums) out.minimums[m][step] = decoder.minimums(m, group);
      }
    };
    if (!in_blocks_) {
      with_format(segment_.format,
                  [&]<Format F>() { take(Slab<F>(bytes + index * slab_bytes(F), lane_)); });
    } else {
      gguf::with_layout(gguf::layout_of(segment_), [&]<int kNumber>() {
        using Decoder = gguf::Slab<kNumber>;
        take(Decoder(bytes + index / gguf::kStageSlabs * Decoder::kStageBytes,
                     index % gguf::kStageSlabs, {segment_.data - Decoder::kTableBytes, 0}, lane_));
      });
    }
    return out;
  }

  const Segment& segment_;
  int lane_;
  bool in_blocks_;
  float gains_[4];
  u32 signs_[2][2];
};

// What a code of a row is worth. The rotation makes values eight times as large.
__device__ inline float factor_of(bf16 peak) { return float(peak) / kLargestInt8; }
__device__ inline float gain_of(float row_factor, bf16 peak) {
  return row_factor * __fdividef(kLargestInt8 / 8, peak);
}

}  // namespace capy::int8
