// Packed weights as rotated int8 codes, in the product's own tiles.
#include "common/launch.cuh"
#include "int8/int8.h"
#include "int8/rotated_slab.cuh"

namespace capy::int8 {
namespace {

constexpr int kWarps = 4;

// A warp to each slab. It writes codes if it has `peaks`, and else finds them: one kernel does
// both, since each would be slow to compile.
__global__ void __launch_bounds__(kWarps * 32, 4)
    expand_kernel(const __grid_constant__ gguf::Weight weight, const bf16* peaks, Rounded out) {
  const int lane = threadIdx.x % 32, slab = blockIdx.x * kWarps + threadIdx.x / 32;
  const int tile = blockIdx.y;
  release_and_await();
  if (slab >= out.slabs()) return;
  int rows[4];
  float gains[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    rows[i] = gguf::place_of(weight, tile * kTileRows + i / 2 * 16) + i % 2 * 8 + lane / 4;
    const int row = min(rows[i], out.rows - 1);
    const float factor = weight.rows.factors[row];
    gains[i] = peaks ? gain_of(factor, peaks[row]) : factor / 8;
  }
  const Segment& segment = segment_of(weight.rows, tile);
  const RotatedSlabs slabs(segment, lane, gains);
  const size_t index = size_t(tile - segment.first_tile) * weight.rows.slabs() + slab;
  slabs.rotate(segment.data, index, [&](int i, const float(&values)[16]) {
    if (rows[i] >= out.rows) return;
    if (peaks) {
      *reinterpret_cast<uint4*>(out.int8_chunk(slab, rows[i], lane % 4)) = slabs.to_codes(values);
      if (slab == 0) out.factors[rows[i]] = factor_of(peaks[rows[i]]);
    } else {
      float peak = 0;
#pragma unroll
      for (const float value : values) peak = fmaxf(peak, fabsf(value));
      // Positive floats are ordered as their bits are. Most slabs need not write.
      if (peak > out.factors[rows[i]])
        atomicMax(reinterpret_cast<u32*>(out.factors + rows[i]), __float_as_uint(peak));
    }
  });
}

void launch_expand(const gguf::Weight& weight, const bf16* peaks, const Rounded& out,
                   Stream stream) {
  const dim3 grid(ceil_div(out.slabs(), kWarps), weight.rows.tiles());
  launch(expand_kernel, grid, kWarps * 32, 0, stream, weight, peaks, out);
}

}  // namespace

void find_peaks(const gguf::Weight& weight, Ptr<float> peaks, Stream stream) {
  const Rounded out{Rounding::kInt8, {}, {}, peaks, weight.rows.outputs, weight.rows.inputs};
  launch_expand(weight, nullptr, out, stream);
}

void expand(const gguf::Weight& weight, Ptr<const bf16> peaks, const Rounded& out, Stream stream) {
  launch_expand(weight, peaks, out, stream);
}

}  // namespace capy::int8
