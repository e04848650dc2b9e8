// Packed weights as rotated int8 codes, in the product's own tiles.
#include "common/launch.cuh"
#include "int8/int8.h"
#include "int8/rotated_tile.cuh"

namespace capy::int8 {
namespace {

constexpr int kWarps = 4, kWarpSlabs = 8;

// Grid: tiles, runs of slabs; a warp to each. It writes codes if it has `peaks`, and else finds
// them. One kernel does both, since each would be slow to compile.
__global__ void __launch_bounds__(kWarps * 32, 3)
    expand_kernel(const __grid_constant__ gguf::Weight weight,
                  const __grid_constant__ RingSizes sizes, const bf16* peaks, Rounded out) {
  extern __shared__ __align__(128) u8 rings[];
  __shared__ CopyRing<kDepth> copies[kWarps];
  const int lane = threadIdx.x % 32, warp = uniform(threadIdx.x / 32);
  const int index = blockIdx.x * kWarps + warp;
  const int first = blockIdx.y * kWarpSlabs, stop = min(first + kWarpSlabs, out.slabs());
  release_and_await();
  if (index >= weight.rows.tiles()) return;
  RotatedTile tile(weight.rows, sizes, index, first, stop, rings + warp * sizes.ring_bytes,
                   copies[warp]);
  int rows[4];
  float gains[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    rows[i] = gguf::place_of(weight, index * kTileRows + i / 2 * 16) + i % 2 * 8 + lane / 4;
    const int row = min(rows[i], out.rows - 1);
    const float factor = weight.rows.factors[row];
    gains[i] = peaks ? gain_of(factor, peaks[row]) : factor / 8;
    if (peaks && first == 0) out.factors[row] = factor_of(peaks[row]);
  }
#pragma unroll 1
  for (int slab = first; slab < stop; ++slab) {
    tile.rotate_next(gains, peaks ? tile.kCodeBias : 0, [&](int i, const float (&values)[16]) {
      if (peaks) {
        const uint4 codes = tile.to_codes(values);
        if (rows[i] < out.rows)
          *reinterpret_cast<uint4*>(out.int8_chunk(slab, rows[i], lane % 4)) = codes;
        return;
      }
      float peak = 0;
#pragma unroll
      for (const float value : values) peak = fmaxf(peak, fabsf(value));
      // Positive floats are ordered as their bits are. Most slabs need not write.
      if (rows[i] < out.rows && peak > out.factors[rows[i]])
        atomicMax(reinterpret_cast<u32*>(out.factors + rows[i]), __float_as_uint(peak));
    });
  }
}

void launch_expand(const gguf::Weight& weight, const bf16* peaks, const Rounded& out,
                   Stream stream) {
  const RingSizes sizes(weight.rows);
  const dim3 grid(ceil_div(weight.rows.tiles(), kWarps), ceil_div(out.slabs(), kWarpSlabs));
  launch(expand_kernel, grid, kWarps * 32, kWarps * sizes.ring_bytes, stream, weight, sizes, peaks,
         out);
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
