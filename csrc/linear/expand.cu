// Packed weights back to plain BF16: whole, for the vendor's GEMM, or a row for each token.
#include "common/launch.cuh"
#include "linear/formats.cuh"

namespace capy {
namespace {

constexpr int kWarps = 8;

// Calls `emit(row within the tile, column, eight values)` for all that this lane holds of a slab.
template <class Emit>
__device__ __forceinline__ void decode_slab(const Weight& weight, int tile, int index, int lane,
                                            Emit emit) {
  const Segment& segment = segment_of(weight, tile);
  const float* factors = weight.factors + tile * kTileRows + lane / 4;
  with_format(segment.format, [&]<Format F>() {
    const size_t slabs_before = size_t(tile - segment.first_tile) * weight.slabs() + index;
    const Slab<F> slab(segment.data + slabs_before * slab_bytes(F), lane);
    uint4 values[2][2][2];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int m = i / 2, h = i % 2;
      u32 a[4], b[4];
      slab.fragment(m, 2 * h, a);
      slab.fragment(m, 2 * h + 1, b);
      float2 scales = {1, 1};
      if constexpr (Slab<F>::kScalesAfter) scales = slab.scales(m, h % Slab<F>::kGroups);
      values[m][0][h] =
          (Eight::unpack({a[0], a[2], b[0], b[2]}) * (scales.x * factors[16 * m])).pack();
      values[m][1][h] =
          (Eight::unpack({a[1], a[3], b[1], b[3]}) * (scales.y * factors[16 * m + 8])).pack();
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int column = index * kSlabColumns + 32 * (i % 2) + 8 * (lane % 4);
      if (column < weight.inputs)
        emit(i / 2 * 8 + lane / 4, column, values[i / 4][i / 2 % 2][i % 2]);
    }
  });
}

__global__ void __launch_bounds__(kWarps * 32)
    expand_kernel(const __grid_constant__ Weight weight, bf16* out) {
  release_and_await();
  const int slab = blockIdx.x * kWarps + threadIdx.x / 32, tile = blockIdx.y;
  if (slab >= weight.slabs()) return;
  decode_slab(weight, tile, slab, threadIdx.x % 32, [&](int row, int column, uint4 values) {
    row += tile * kTileRows;
    if (row < weight.outputs)
      *reinterpret_cast<uint4*>(out + size_t(row) * weight.inputs + column) = values;
  });
}

// Four lanes hold a row of a slab, so each thread plays one of those.
__global__ void __launch_bounds__(128)
    embed_kernel(const __grid_constant__ Weight weight, Rows<const int> tokens, int first_id,
                 bf16* out) {
  release_and_await();
  const int thread = blockIdx.z * blockDim.x + threadIdx.x, slab = thread / 4;
  if (slab >= weight.slabs()) return;
  const int wanted = tokens[blockIdx.y][blockIdx.x] - first_id;
  const bool held = wanted >= 0 && wanted < weight.outputs;
  const int source = held ? wanted : 0;
  out += size_t(blockIdx.y * gridDim.x + blockIdx.x) * weight.inputs;
  decode_slab(weight, source / kTileRows, slab, source % 8 * 4 + thread % 4,
              [&](int row, int column, uint4 values) {
                if (row == source % kTileRows)
                  *reinterpret_cast<uint4*>(out + column) = held ? values : uint4{};
              });
}

__global__ void swiglu_kernel(const bf16* gate_up, bf16* out, i64 outputs) {
  release_and_await();
  const i64 first = 8 * (i64(blockIdx.x) * blockDim.x + threadIdx.x);
  if (first >= outputs) return;
  const bf16* source = gate_up + first / 16 * 32 + first % 16;
  const Eight gate = Eight::load(source), up = Eight::load(source + 16);
  Eight::of([&](int i) { return silu(gate[i]) * up[i]; }).store(out + first);
}

}  // namespace

void expand(const Weight& weight, Ptr<bf16> out, Stream stream) {
  launch(expand_kernel, dim3(ceil_div(weight.slabs(), kWarps), weight.tiles()), kWarps * 32, 0,
         stream, weight, out);
}

void embed(const Weight& weight, Rows<const int> tokens, int sequences, int width, int first_id,
           Ptr<bf16> out, Stream stream) {
  const dim3 grid(width, sequences, ceil_div(4 * weight.slabs(), 128));
  launch(embed_kernel, grid, 128, 0, stream, weight, tokens, first_id, out);
}

void swiglu(Ptr<const bf16> gate_up, Ptr<bf16> out, i64 outputs, Stream stream) {
  launch(swiglu_kernel, (outputs / 8 + 255) / 256, 256, 0, stream, gate_up, out, outputs);
}

}  // namespace capy
