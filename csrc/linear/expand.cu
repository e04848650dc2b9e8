// What surrounds the vendor's GEMM in prefill, and the embedding: packed weights as plain rows.
#include "common/launch.cuh"
#include "linear/formats.cuh"
#include "rounding/token.cuh"

namespace capy {
namespace {

constexpr int kWarps = 8;

__device__ inline void store(bf16* out, const Eight& x) { x.store(out); }

__device__ inline void store(u8* out, const Eight& x) {
  *reinterpret_cast<uint2*>(out) = to_e4m3(x);
}

// Calls `emit(row within the tile, column, eight values)` for all that this lane holds of a slab.
// Each row is divided by its divisor, if there are any.
template <class Emit>
__device__ __forceinline__ void decode_slab(const Weight& weight, const float* divisors, int tile,
                                            int index, int lane, Emit emit) {
  const Segment& segment = segment_of(weight, tile);
  float factors[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int row = min(tile * kTileRows + 8 * i + lane / 4, weight.outputs - 1);
    factors[i] = divisors ? __fdividef(weight.factors[row], divisors[row]) : weight.factors[row];
  }
  with_format(segment.format, [&]<Format F>() {
    const size_t slabs_before = size_t(tile - segment.first_tile) * weight.slabs() + index;
    const Slab<F> slab(segment.data + slabs_before * slab_bytes(F), lane);
    // All loads come before any store, which the compiler must assume could change them.
    u32 a[2][4][4];
    float2 scales[2][2];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int m = i / 4, step = i % 4;
      slab.fragment(m, step, a[m][step]);
      scales[m][step / 2] =
          Slab<F>::kScalesAfter ? slab.scales(m, step / 2 % Slab<F>::kGroups) : float2{1, 1};
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int m = i / 4, r = i / 2 % 2, h = i % 2,
                column = index * kSlabColumns + 32 * h + 8 * (lane % 4);
      const auto &first = a[m][2 * h], &second = a[m][2 * h + 1];
      const Eight codes = Eight::unpack({first[r], first[r + 2], second[r], second[r + 2]});
      const float scale = (r ? scales[m][h].y : scales[m][h].x) * factors[i / 2];
      if (column < weight.inputs) emit(i / 2 * 8 + lane / 4, column, codes * scale);
    }
  });
}

template <class Out>
__global__ void __launch_bounds__(kWarps * 32)
    expand_kernel(const __grid_constant__ Weight weight, const float* divisors, Out* out) {
  release_and_await();
  const int slab = blockIdx.x * kWarps + threadIdx.x / 32, tile = blockIdx.y;
  if (slab >= weight.slabs()) return;
  decode_slab(weight, divisors, tile, slab, threadIdx.x % 32,
              [&](int row, int column, const Eight& values) {
                row += tile * kTileRows;
                if (row < weight.outputs) store(out + size_t(row) * weight.inputs + column, values);
              });
}

template <class Out>
void launch_expand(const Weight& weight, const float* divisors, Out* out, Stream stream) {
  const dim3 grid(ceil_div(weight.slabs(), kWarps), weight.tiles());
  launch(expand_kernel<Out>, grid, kWarps * 32, 0, stream, weight, divisors, out);
}

// Four lanes hold a row of a slab, so each thread plays one of those.
__global__ void __launch_bounds__(128)
    embed_kernel(const __grid_constant__ Weight weight, Rows<const int> tokens, int first_id,
                 bf16* out) {
  release_and_await();
  const int thread = blockIdx.z * blockDim.x + threadIdx.x, slab = thread / 4;
  if (slab >= weight.slabs()) return;
  const int own_row = tokens[blockIdx.y][blockIdx.x] - first_id;
  const bool held = own_row >= 0 && own_row < weight.outputs;
  const int source = held ? own_row : 0;
  out += size_t(blockIdx.y * gridDim.x + blockIdx.x) * weight.inputs;
  decode_slab(weight, nullptr, source / kTileRows, slab, source % 8 * 4 + thread % 4,
              [&](int row, int column, const Eight& values) {
                if (row == source % kTileRows) store(out + column, held ? values : Eight{});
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

size_t tile_bytes(Format format, int slabs) { return size_t(slabs) * slab_bytes(format); }

void expand(const Weight& weight, Ptr<bf16> out, Stream stream) {
  launch_expand(weight, nullptr, out.data, stream);
}

void expand_fp8(const Weight& weight, Ptr<const float> scales, Ptr<u8> out, Stream stream) {
  launch_expand(weight, scales, out.data, stream);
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
