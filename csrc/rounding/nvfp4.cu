// What surrounds the vendor's NVFP4 GEMM. Only that GEMM needs sm_120; these run anywhere.
#include <cuda_fp8.h>

#include "common/launch.cuh"
#include "linear/formats.cuh"
#include "rounding/factors.cuh"
#include "rounding/rounding.h"

namespace capy {
namespace {

constexpr int kWarps = 8, kThreads = 32 * kWarps;

// A warp to each slab, and to each place for one in the rows that pad the scales.
__global__ void __launch_bounds__(kThreads)
    repack_fp4_kernel(const __grid_constant__ Weight weight, Rounded out) {
  using Nvfp4 = Slab<Format::kNvfp4>;
  release_and_await();
  const int lane = threadIdx.x % 32, index = blockIdx.x * kWarps + threadIdx.x / 32;
  if (index * kSlabColumns >= weight.inputs) return;
  const bool padding = blockIdx.y >= weight.tiles();
  const size_t slabs_before = padding ? 0 : size_t(blockIdx.y) * weight.slabs() + index;
  const Nvfp4 slab(weight.segments[0].data + slabs_before * slab_bytes(Format::kNvfp4), lane);
  // All loads come before any store, which the compiler must assume could change them.
  u32 codes[8];
  float scales[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    codes[i] = slab.e2m1_codes(i / 4, i / 2 % 2, i % 2);
    scales[i] = padding ? 0 : slab.e2m1_scale(i / 4, i / 2 % 2, i % 2);
  }
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const int row = blockIdx.y * kTileRows + i / 2 * 8 + lane / 4;
    const int column = index * kSlabColumns + i % 2 * 32 + lane % 4 * 8;
    if (lane % 2 == 0) out.group_scale(row, column / 16) = __nv_fp8_e4m3(scales[i]).__x;
    if (padding) continue;
    reinterpret_cast<u32*>(out.codes.data)[(size_t(row) * out.columns + column) / 8] = codes[i];
    if (column == 0) out.factors[row] = weight.factors[row] * Nvfp4::kE2m1Correction;
  }
}

__global__ void apply_factors_kernel(bf16* product, Factors factors) {
  release_and_await();
  const int token = blockIdx.x, column = 8 * (blockIdx.y * blockDim.x + threadIdx.x);
  if (column >= factors.columns) return;
  product += size_t(token) * factors.columns + column;
  with_factors(Eight::load(product), factors, token, column).store(product);
}

}  // namespace

void repack_fp4(const Weight& weight, const Rounded& out, Stream stream) {
  require(weight.segment_count == 1 && weight.segments[0].format == Format::kNvfp4 &&
              weight.outputs % kTileRows == 0,
          "repack_fp4: the weight must be whole tiles of NVFP4");
  const dim3 grid(ceil_div(weight.slabs(), kWarps), out.padded_rows() / kTileRows);
  launch(repack_fp4_kernel, grid, kThreads, 0, stream, weight, out);
}

void apply_factors(Ptr<bf16> product, Factors factors, Stream stream) {
  const dim3 grid(factors.tokens, ceil_div(factors.columns, 8 * 128));
  launch(apply_factors_kernel, grid, 128, 0, stream, product, factors);
}

}  // namespace capy
