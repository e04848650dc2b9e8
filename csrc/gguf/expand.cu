// Weights in ggml's block types as plain rows, for prefill and the embedding.
#include <cuda_fp8.h>

#include "common/launch.cuh"
#include "gguf/layouts.cuh"

namespace capy::gguf {
namespace {

constexpr int kWarps = 8;

__device__ inline void store(bf16* out, float4 x) {
  *reinterpret_cast<uint2*>(out) = {pack_pair(x.x, x.y), pack_pair(x.z, x.w)};
}

__device__ inline void store(u8* out, float4 x) {
  *reinterpret_cast<u32*>(out) = __nv_fp8x4_e4m3(x).__x;
}

// Calls `emit(row, column, four values)` for all that this lane holds of a slab. Each row is
// divided by its divisor, if there are any.
template <class Emit>
__device__ __forceinline__ void decode_slab(const Weight& weight, const float* divisors, int tile,
                                            int index, int lane, Emit emit) {
  const capy::Weight& all = weight.rows;
  const Segment& segment = segment_of(all, tile);
  const size_t stages_before =
      (size_t(tile - segment.first_tile) * all.slabs() + index) / kStageSlabs;
  const bool in_fours = has_runs_of_four(layout_of(segment));
  u32 levels[2][4][4];
  float2 scales[2][4], minimums[2][4] = {};
  with_layout(layout_of(segment), [&]<int kNumber>() {
    using Decoder = Slab<kNumber>;
    const Decoder slab(segment.data + stages_before * Decoder::kStageBytes, index % kStageSlabs,
                       {segment.data - Decoder::kTableBytes, 0}, lane);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int m = i / 4, step = i % 4, group = step * Decoder::kGroups / 4;
      slab.fragment(m, step, levels[m][step]);
      scales[m][step] = slab.scales(m, group);
      if constexpr (Decoder::kHasMinimums) minimums[m][step] = slab.minimums(m, group);
    }
  });
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int m = i / 2, r = i % 2,
              row = place_of(weight, tile * kTileRows + 16 * m) + 8 * r + lane / 4;
    if (row >= all.outputs) continue;
    const float factor = divisors ? __fdividef(all.factors[row], divisors[row]) : all.factors[row];
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      const int column =
          index * kSlabColumns +
          (in_fours ? 16 * step + 4 * (lane % 4) : step / 2 * 32 + 8 * (lane % 4) + step % 2 * 4);
      const float scale = r ? scales[m][step].y : scales[m][step].x,
                  minimum = r ? minimums[m][step].y : minimums[m][step].x;
      const auto value = [&](float level) { return fmaf(level, scale, -minimum) * factor; };
      const float2 a = unpack_pair(levels[m][step][r]), b = unpack_pair(levels[m][step][r + 2]);
      if (column < all.inputs) emit(row, column, {value(a.x), value(a.y), value(b.x), value(b.y)});
    }
  }
}

// To E4M3 if there are divisors, else to BF16. It is one kernel since each is slow to compile.
__global__ void __launch_bounds__(kWarps * 32)
    expand_kernel(const __grid_constant__ Weight weight, const float* divisors, void* out) {
  release_and_await();
  const int slab = blockIdx.x * kWarps + threadIdx.x / 32;
  if (slab >= weight.rows.slabs()) return;
  decode_slab(weight, divisors, blockIdx.y, slab, threadIdx.x % 32,
              [&](int row, int column, float4 values) {
                const size_t at = size_t(row) * weight.rows.inputs + column;
                if (divisors) return store(static_cast<u8*>(out) + at, values);
                store(static_cast<bf16*>(out) + at, values);
              });
}

void launch_expand(const Weight& weight, const float* divisors, void* out, Stream stream) {
  const dim3 grid(ceil_div(weight.rows.slabs(), kWarps), weight.rows.tiles());
  launch(expand_kernel, grid, kWarps * 32, 0, stream, weight, divisors, out);
}

// Four lanes hold a row of a slab, so each thread plays one of those.
__global__ void __launch_bounds__(128)
    embed_kernel(const __grid_constant__ Weight weight, Rows<const int> tokens, int first_id,
                 bf16* out) {
  release_and_await();
  const int thread = blockIdx.z * blockDim.x + threadIdx.x, slab = thread / 4;
  if (slab >= weight.rows.slabs()) return;
  const int own_row = tokens[blockIdx.y][blockIdx.x] - first_id;
  const bool held = own_row >= 0 && own_row < weight.rows.outputs;
  const int source = held ? own_row : 0;
  out += size_t(blockIdx.y * gridDim.x + blockIdx.x) * weight.rows.inputs;
  decode_slab(weight, nullptr, source / kTileRows, slab, source % 8 * 4 + thread % 4,
              [&](int row, int column, float4 values) {
                if (row == source) store(out + column, held ? values : float4{});
              });
}

}  // namespace

size_t tile_bytes(int layout, int slabs) {
  require(layout >= 0 && layout < std::size(kLayouts), "there is no gguf layout of this number");
  return size_t(slabs) / kStageSlabs * kLayouts[layout].stage_bytes();
}

void expand(const Weight& weight, Ptr<bf16> out, Stream stream) {
  for_each_part(weight, [&](const Weight& part, int first_row, bool plain) {
    bf16* rows = out + size_t(first_row) * part.rows.inputs;
    if (plain) return capy::expand(part.rows, {rows}, stream);
    launch_expand(part, nullptr, rows, stream);
  });
}

void expand_fp8(const Weight& weight, Ptr<const float> scales, Ptr<u8> out, Stream stream) {
  for_each_part(weight, [&](const Weight& part, int first_row, bool plain) {
    u8* rows = out + size_t(first_row) * part.rows.inputs;
    if (plain) return capy::expand_fp8(part.rows, {scales + first_row}, {rows}, stream);
    launch_expand(part, scales + first_row, rows, stream);
  });
}

void embed(const Weight& weight, Rows<const int> tokens, int sequences, int width, int first_id,
           Ptr<bf16> out, Stream stream) {
  for_each_part(weight, [](const Weight& part, int, bool plain) {
    require(!plain && !part.interleaved, "an embedding cannot mix gguf blocks with other formats");
  });
  const dim3 grid(width, sequences, ceil_div(4 * weight.rows.slabs(), 128));
  launch(embed_kernel, grid, 128, 0, stream, weight, tokens, first_id, out);
}

}  // namespace capy::gguf
