// Head norms, RoPE and rotation; then keys and values go to the cache and queries to a buffer.
#include "attention/batch.cuh"
#include "attention/codecs.cuh"
#include "common/launch.cuh"
#include "rounding/factors.cuh"

namespace capy {
namespace {

constexpr int kThreads = 128;

struct Store {
  Rows<const bf16> qkv;
  Factors factors;
  int query_heads;
  const float *query_gain, *key_gain;
  float eps;
  const float* frequencies;
  int frequency_count;
  float rope_scale;
  Rows<const int> offsets;
  Batch batch;
  KvCache cache;
  bf16* queries;
};

__device__ Eight rope(const HeadLanes& lanes, const Eight& x, const Eight& frequencies,
                      int half_lanes, const Eight& positions) {
  const bool low = lanes.index < half_lanes, rotates = lanes.index < 2 * half_lanes;
  const int partner = lanes.first + (!rotates ? lanes.index
                                     : low    ? lanes.index + half_lanes
                                              : lanes.index - half_lanes);
  return Eight::of([&](int i) {
    const float other = __shfl_sync(lanes.mask, x[i], partner);
    // The hardware's sine is accurate only near zero, so whole turns go first, in two pieces.
    const float angle = __fmul_rn(positions[i], frequencies[i]), turns = rintf(angle * 0.15915494f);
    const float rest = fmaf(turns, 1.7484555e-7f, fmaf(turns, -6.2831855f, angle));
    return rotates ? x[i] * __cosf(rest) + (low ? -other : other) * __sinf(rest) : x[i];
  });
}

// Grid: rows, groups of heads.
__global__ void __launch_bounds__(kThreads) store_kernel(const __grid_constant__ Store op) {
  release_next_kernel();
  const HeadLanes lanes;
  const KvCache& cache = op.cache;
  const int head = blockIdx.y * blockDim.y + threadIdx.y, size = cache.head_dim;
  const bool is_query = head < op.query_heads, is_value = head >= op.query_heads + cache.heads;
  const int row = blockIdx.x;
  const Token token(op.batch, row);
  const Span& span = token.span;
  const int slot = span.start + token.column, position = span.start + token.depth();
  const bool active = head < op.query_heads + 2 * cache.heads && !token.is_padding();
  const int tile = slot / kTileTokens, page = active ? page_of(cache, span.seq_id, tile) : 0;
  const float* gain = is_query ? op.query_gain : op.key_gain;
  const Eight gains = gain ? Eight::load(gain + 8 * lanes.index) : Eight{};
  const int half_lanes = op.frequency_count / 8;
  const Eight frequencies = Eight::load(op.frequencies + 8 * (lanes.index % half_lanes));
  const int* offsets = active && op.offsets.data ? op.offsets[span.seq_id] + 3 * position : nullptr;
  const Eight positions = Eight::of([&](int i) {
    return position + (offsets ? offsets[(8 * (lanes.index % half_lanes) + i) % 3] : 0);
  });
  await_previous_kernel();
  if (!active) return;

  const int column = head * size + 8 * lanes.index;
  Eight x = with_factors(Eight::load(op.qkv[row] + column), op.factors, row, column);
  if (!is_value) {
    if (gain) x = x * rsqrtf(lanes.sum(x.dot(x), size) / size + op.eps) * gains;
    x = rope(lanes, x, frequencies, half_lanes, positions) *
        (lanes.index < 2 * half_lanes ? op.rope_scale : 1);
  }
  if (is_value ? cache.rotate_values : cache.packed()) x = lanes.hadamard(x);

  if (is_query) {
    const uint4 pairs = cache.packed() ? x.pack<__half>() : x.pack<bf16>();
    u32* out = query_pairs(op.queries + (size_t(row) * op.query_heads + head) * size, lanes);
    out[0] = pairs.x, out[4] = pairs.y, out[8] = pairs.z, out[12] = pairs.w;
    return;
  }
  u8* address = tile_address(cache, span.seq_id, page, (head - op.query_heads) % cache.heads, tile);
  encode_row({is_value ? cache.value : cache.key, size}, lanes, x,
             address + is_value * cache.key_bytes, slot % kTileTokens);
}

}  // namespace

int plane_bytes(Codec codec, int head_dim) {
  const Plane plane{codec, head_dim};
  return plane.code_bytes() + kTileTokens * head_dim / plane.group() * plane.scale_bytes();
}

void store_kv(Rows<const bf16> qkv, Factors factors, int query_heads, Ptr<const float> query_gain,
              Ptr<const float> key_gain, float eps, Ptr<const float> frequencies,
              int frequency_count, float rope_scale, Rows<const int> offsets, const Batch& batch,
              const KvCache& cache, Ptr<bf16> queries, Stream stream) {
  require(frequency_count > 0 && frequency_count % 8 == 0,
          "store_kv: frequencies must come in eights");
  const dim3 block(cache.head_dim / 8, kThreads * 8 / cache.head_dim);
  const dim3 grid(batch.rows(), ceil_div(query_heads + 2 * cache.heads, block.y));
  launch(store_kernel, grid, block, 0, stream,
         Store{qkv, factors, query_heads, query_gain, key_gain, eps, frequencies, frequency_count,
               rope_scale, offsets, batch, cache, queries});
}

}  // namespace capy
