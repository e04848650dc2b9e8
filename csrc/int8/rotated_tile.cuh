// One warp's way from a packed tile in any format to its rotated values, a slab at a time.
//
// The Hadamard matrix has the sign (-1)^popcount(reversed(p) & c) between output p and column c, so
// each of the six bits can be done on its own. The tensor cores do the four that vary within an MMA
// step, exactly, since the codes are BF16 and the signs too. The scales follow, and then the two
// bits that tell the steps apart.
#pragma once

#include "common/copy.cuh"
#include "gguf/layouts.cuh"
#include "rounding/token.cuh"

namespace capy::int8 {

// A warp's ring in shared memory holds kDepth stages of two slabs.
constexpr int kDepth = 2, kStageSlabs = gguf::kStageSlabs;

struct RingSizes {
  int stage_bytes[Weight::kMostSegments] = {}, ring_bytes = 0;

  explicit RingSizes(const Weight& weight) {
    for (int i = 0; i < weight.segment_count; ++i) {
      const Segment& segment = weight.segments[i];
      const int layout = gguf::layout_of(segment);
      stage_bytes[i] = layout < 0 ? tile_bytes(segment.format, kStageSlabs)
                                  : gguf::tile_bytes(layout, kStageSlabs);
      ring_bytes = std::max(ring_bytes, kDepth * stage_bytes[i]);
    }
  }
};

// What a code of a row is worth, and what makes codes of the row's unscaled values. The rotation
// leaves those eight times as large.
__device__ inline float factor_of(bf16 peak) { return float(peak) * (1 / kLargestInt8); }
__device__ inline float gain_of(float row_factor, bf16 peak) {
  return row_factor * __fdividef(kLargestInt8 / 8, peak);
}

// A lane gets outputs 16 t to 16 t + 15 of the rows 8 i + g, where t = lane % 4 and g = lane / 4.
class RotatedTile {
 public:
  // Float32 has eight bits of fraction at this size. So in a sum that starts from it, the second
  // byte is the nearest integer.
  static constexpr float kCodeBias = 0x1.8p15f + 0.5f;

  // Starts to copy the slabs from `first`, which is even, up to `stop`.
  __device__ RotatedTile(const Weight& weight, const RingSizes& sizes, int tile, int first,
                         int stop, u8* ring, CopyRing<kDepth>& copies)
      : segment_(segment_of(weight, tile)),
        stage_bytes_(sizes.stage_bytes[&segment_ - weight.segments]),
        stages_(ceil_div(stop - first, kStageSlabs)),
        source_(segment_.data + (size_t(tile - segment_.first_tile) * weight.slabs() + first) /
                                    kStageSlabs * stage_bytes_),
        ring_(ring),
        copies_(copies) {
    copies_.init(lane_);
    for (int stage = 0; stage < kDepth; ++stage) fetch(stage);
    __syncwarp();
    // Of a step's columns, a lane holds a run of four in some of ggml's layouts, and else half a
    // run of eight. So the bit that the second MMA adds, and the steps' low bit, change places.
    const int first_column = (runs_of_four_ ? 4 : 8) * (lane_ % 4), g = lane_ / 4;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int reversed = g / 4 + g / 2 % 2 * 2 + g % 2 * 8 + i / 2 * (runs_of_four_ ? 4 : 16);
      const auto sign = [&](int c) { return __popc(reversed & first_column + c) % 2 ? -1.f : 1.f; };
      signs_[i / 2][i % 2] = pack_pair(sign(i % 2 * 2), sign(i % 2 * 2 + 1));
    }
  }

  // Takes the next slab, and calls `body(i, values)` with the lane's 16 values of row 8 i + g,
  // times `gains[i]`, plus `bias`. They are in the order that `to_codes` undoes.
  template <class Body>
  __device__ __forceinline__ void rotate_next(const float (&gains)[4], float bias, Body body) {
    const int stage = taken_ / kStageSlabs, within = taken_++ % kStageSlabs;
    if (within == 0) copies_.wait(stage % kDepth, stage / kDepth % 2);
    const Decoded decoded = decode(buffer_of(stage), within);
    __syncwarp();
    if (within == kStageSlabs - 1) fetch(stage + kDepth);
#pragma unroll
    for (int m = 0; m < 2; ++m) {
      float steps[4][2][4] = {};
#pragma unroll
      for (int i = 0; i < 8; ++i)
        mma(steps[i / 2][i % 2], decoded.levels[m][i / 2], signs_[i % 2][0], signs_[i % 2][1]);
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const auto of_row = [&](float2 both) { return r ? both.y : both.x; };
        // A constant's rotation is zero but for its first output.
        const float gain = gains[2 * m + r], minimum_gain = lane_ % 4 ? 0 : -16 * gain;
        float values[16];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int j = i / 2, e = i % 2;
          float x[4];
#pragma unroll
          for (int step = 0; step < 4; ++step) {
            x[step] = steps[step][j][2 * r + e] * (of_row(decoded.scales[m][step]) * gain);
            if (step == 0) x[step] += bias;
            if (i == 0) x[step] += of_row(decoded.minimums[m][step]) * minimum_gain;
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

  // Values with kCodeBias as bytes, in the order of the outputs.
  __device__ __forceinline__ uint4 to_codes(const float (&values)[16]) const {
    u32 words[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) words[i] = bytes_of<1>(values + 4 * i);
    if (!runs_of_four_) return {words[0], words[1], words[2], words[3]};
    return {__byte_perm(words[0], words[2], 0x5410), __byte_perm(words[1], words[3], 0x5410),
            __byte_perm(words[0], words[2], 0x7632), __byte_perm(words[1], words[3], 0x7632)};
  }

 private:
  // Indexed by [rows 16 m..][MMA step].
  struct Decoded {
    u32 levels[2][4][4];
    float2 scales[2][4], minimums[2][4];
  };

  __device__ u8* buffer_of(int stage) const { return ring_ + stage % kDepth * stage_bytes_; }

  __device__ __forceinline__ void fetch(int stage) {
    if (stage >= stages_) return copies_.skip();
    copies_.fill(stage % kDepth, lane_, stage_bytes_, [&](auto copy) {
      copy(buffer_of(stage), source_ + stage * stage_bytes_, stage_bytes_);
    });
  }

  // Only this much is compiled once for each format.
  __device__ __forceinline__ Decoded decode(const u8* stage, int within) const {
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
    if (layout_ >= 0) {
      gguf::with_layout(layout_, [&]<int kNumber>() {
        using Decoder = gguf::Slab<kNumber>;
        take(Decoder(stage, within, {segment_.data - Decoder::kTableBytes, 0}, lane_));
      });
    } else {
      with_format(Format(layout_ + kPlainFormats),
                  [&]<Format F>() { take(Slab<F>(stage + within * slab_bytes(F), lane_)); });
    }
    return out;
  }

  const Segment& segment_;
  const int lane_ = threadIdx.x % 32, layout_ = gguf::layout_of(segment_);
  const bool runs_of_four_ = gguf::has_runs_of_four(layout_);
  const int stage_bytes_, stages_;
  const u8* source_;
  u8* ring_;
  CopyRing<kDepth>& copies_;
  u32 signs_[2][2], taken_ = 0;
};

}  // namespace capy::int8
