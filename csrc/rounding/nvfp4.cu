// What surrounds the vendor's NVFP4 GEMM. Only that GEMM needs sm_120; these run anywhere.
#include <cuda_fp8.h>

#include "common/launch.cuh"
#include "linear/formats.cuh"
#include "rounding/factors.cuh"
#include "rounding/rounding.h"

namespace capy {
namespace {

constexpr int kBlockTiles = kScaleRows / kTileRows, kBlockSlabs = 4;
constexpr int kThreads = 32 * kBlockTiles * kBlockSlabs;
constexpr int kSlabRowBytes = kSlabColumns / 2, kSlabScaleBytes = kScaleRows * kSlabColumns / 16;

// A warp decodes each slab. The results pass through shared memory, since a lane's own are too
// scattered to be written well.
__global__ void __launch_bounds__(kThreads)
    repack_fp4_kernel(const __grid_constant__ Weight weight, Rounded out) {
  using Nvfp4 = Slab<Format::kNvfp4>;
  // A row's padding spares the decoders any bank conflict.
  __shared__ __align__(16) u32 codes[kScaleRows][kBlockSlabs * kSlabRowBytes / 4 + 4];
  __shared__ __align__(16) u8 scales[kBlockSlabs][kSlabScaleBytes];
  release_and_await();
  const int lane = threadIdx.x % 32, own_slab = threadIdx.x / 32 % kBlockSlabs,
            own_tile = threadIdx.x / 32 / kBlockSlabs;
  const int first_slab = blockIdx.x * kBlockSlabs, first_row = blockIdx.y * kScaleRows;
  const int index = first_slab + own_slab, tile = first_row / kTileRows + own_tile;
  const bool padding = tile >= weight.tiles() || index >= out.slabs();
  const size_t slabs_before = padding ? 0 : size_t(tile) * weight.slabs() + index;
  const Nvfp4 slab(weight.segments[0].data + slabs_before * slab_bytes(Format::kNvfp4), lane);
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const int m = i / 4, r = i / 2 % 2, h = i % 2;
    const int row = own_tile * kTileRows + i / 2 * 8 + lane / 4, word = 4 * h + lane % 4;
    codes[row][own_slab * kSlabRowBytes / 4 + word] = slab.e2m1_codes(m, r, h);
    const __nv_fp8_e4m3 scale(padding ? 0 : slab.e2m1_scale(m, r, h));
    if (lane % 2 == 0) scales[own_slab][Rounded::scale_place(row, word / 2)] = scale.__x;
  }
  __syncthreads();

  constexpr int kRowChunks = kBlockSlabs * kSlabRowBytes / 16;
  const int slabs = min(kBlockSlabs, out.slabs() - first_slab);
#pragma unroll
  for (int i = 0; i < kScaleRows * kRowChunks; i += kThreads) {
    const int row = (i + threadIdx.x) / kRowChunks, chunk = threadIdx.x % kRowChunks;
    if (first_row + row >= out.rows || 16 * chunk >= slabs * kSlabRowBytes) continue;
    u8* to = out.codes + (size_t(first_row + row) * out.slabs() + first_slab) * kSlabRowBytes;
    reinterpret_cast<uint4*>(to)[chunk] = reinterpret_cast<const uint4*>(codes[row])[chunk];
  }
  if (16 * threadIdx.x < slabs * kSlabScaleBytes) {
    reinterpret_cast<uint4*>(&out.group_scale(first_row, 4 * first_slab))[threadIdx.x] =
        reinterpret_cast<const uint4*>(scales)[threadIdx.x];
  }
  const int row = first_row + threadIdx.x;
  if (first_slab == 0 && threadIdx.x < kScaleRows && row < out.rows)
    out.factors[row] = weight.factors[row] * Nvfp4::kE2m1Correction;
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
  const dim3 grid(ceil_div(out.slabs(), kBlockSlabs), out.padded_rows() / kScaleRows);
  launch(repack_fp4_kernel, grid, kThreads, 0, stream, weight, out);
}

void apply_factors(Ptr<bf16> product, Factors factors, Stream stream) {
  const dim3 grid(factors.tokens, ceil_div(factors.columns, 8 * 128));
  launch(apply_factors_kernel, grid, 128, 0, stream, product, factors);
}

}  // namespace capy
