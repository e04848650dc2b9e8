// What surrounds the vendor's NVFP4 GEMM. Only that GEMM needs sm_120; these run anywhere.
#include <cuda_fp8.h>

#include "common/launch.cuh"
#include "linear/formats.cuh"
#include "rounding/rounding.h"
#include "rounding/sixteen.cuh"

namespace capy {
namespace {

constexpr int kWarps = 8, kThreads = 32 * kWarps;
constexpr float kLargestCode = 6, kLargestScale = 448;

// Scales lie in tiles of 128 rows by 4 groups.
__device__ inline u8& scale_at(const Fp4Rows& m, int row, int group) {
  const int tile = row / kScaleRows * (m.columns / 64) + group / 4;
  return m.scales[size_t(tile) * 512 + row % 32 * 16 + row % kScaleRows / 32 * 4 + group % 4];
}

// Ties go to the even code.
__device__ inline u32 nearest_e2m1(float x) {
  const float a = fabsf(x);
  return (a > .25f) + (a >= .75f) + (a > 1.25f) + (a >= 1.75f) + (a > 2.5f) + (a >= 3.5f) +
         (a > 5.f) + 8 * (x < 0);
}

// A block to each token, and to each row that pads the scales.
__global__ void __launch_bounds__(kThreads) quantise_fp4_kernel(Rows<const bf16> x, Fp4Rows out) {
  __shared__ float peaks[kWarps];
  release_and_await();
  const int row = blockIdx.x, groups = out.columns / 16;
  if (row >= out.rows) {
    for (int group = threadIdx.x; group < groups; group += kThreads) scale_at(out, row, group) = 0;
    return;
  }
  float peak = 0x1p-60f;
  for (int group = threadIdx.x; group < groups; group += kThreads) {
    peak = fmaxf(peak, Sixteen(x[row] + 16 * group).peak());
  }
  peak = lane_max(peak);
  if (threadIdx.x % 32 == 0) peaks[threadIdx.x / 32] = peak;
  __syncthreads();
  const float factor =
      lane_max(peaks[threadIdx.x % kWarps], kWarps) / (kLargestCode * kLargestScale);
  if (threadIdx.x == 0) out.factors[row] = factor;
  for (int group = threadIdx.x; group < groups; group += kThreads) {
    const Sixteen values(x[row] + 16 * group);
    const __nv_fp8_e4m3 scale(values.peak() / (kLargestCode * factor));
    const float inverse = scale.__x ? 1 / (float(scale) * factor) : 0;
    u64 codes = 0;
#pragma unroll
    for (int i = 0; i < 16; ++i) codes |= u64(nearest_e2m1(values[i] * inverse)) << 4 * i;
    reinterpret_cast<u64*>(out.codes.data)[size_t(row) * groups + group] = codes;
    scale_at(out, row, group) = scale.__x;
  }
}

// A warp to each slab, and to each place for one in the rows that pad the scales.
__global__ void __launch_bounds__(kThreads)
    repack_fp4_kernel(const __grid_constant__ Weight weight, Fp4Rows out) {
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
    if (lane % 2 == 0) scale_at(out, row, column / 16) = __nv_fp8_e4m3(scales[i]).__x;
    if (padding) continue;
    reinterpret_cast<u32*>(out.codes.data)[(size_t(row) * out.columns + column) / 8] = codes[i];
    if (column == 0) out.factors[row] = weight.factors[row] * Nvfp4::kE2m1Correction;
  }
}

__global__ void apply_factors_kernel(bf16* product, const float* of_tokens, const float* of_rows,
                                     int width) {
  release_and_await();
  const int column = 8 * (blockIdx.y * blockDim.x + threadIdx.x);
  if (column >= width) return;
  product += size_t(blockIdx.x) * width + column;
  (Eight::load(product) * of_tokens[blockIdx.x] * Eight::load(of_rows + column)).store(product);
}

int padded_rows(const Fp4Rows& m) {
  require(m.columns % kSlabColumns == 0, "NVFP4 products need columns in multiples of 64");
  return ceil_div(m.rows, kScaleRows) * kScaleRows;
}

}  // namespace

void quantise_fp4(Rows<const bf16> x, const Fp4Rows& out, Stream stream) {
  launch(quantise_fp4_kernel, padded_rows(out), kThreads, 0, stream, x, out);
}

void repack_fp4(const Weight& weight, const Fp4Rows& out, Stream stream) {
  require(weight.segment_count == 1 && weight.segments[0].format == Format::kNvfp4 &&
              weight.outputs % kTileRows == 0,
          "repack_fp4: the weight must be whole tiles of NVFP4");
  const dim3 grid(ceil_div(weight.slabs(), kWarps), padded_rows(out) / kTileRows);
  launch(repack_fp4_kernel, grid, kThreads, 0, stream, weight, out);
}

void apply_factors(Ptr<bf16> product, const Fp4Rows& tokens, const Fp4Rows& weight, Stream stream) {
  launch(apply_factors_kernel, dim3(tokens.rows, ceil_div(weight.rows, 8 * 128)), 128, 0, stream,
         product, tokens.factors, weight.factors, weight.rows);
}

}  // namespace capy
