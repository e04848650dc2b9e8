// Flash attention over the paged cache, for rounds and for prefill.
//
// The MMA rows are (token, query head) pairs of one KV head, so each tile is read once for all of
// them. Split s of S takes the tiles s mod S: which keys meet in a sum, and in what order, then
// depends on their positions alone, and a tile that is wholly masked changes no bit. A second
// kernel merges the splits.
//
// Prefill has rows enough for a warp to own 16. In a round four warps share them, each taking a
// quarter of the keys for the scores and a quarter of the columns for the output.
#include <algorithm>

#include "attention/tile_stream.cuh"
#include "common/launch.cuh"

namespace capy {
namespace {

constexpr int kRoundSharers = 4, kRoundRowTiles = 3, kPrefillRowTiles = 8;
constexpr int kMergeThreads = 256;

struct Attend {
  const bf16* queries;
  int heads;
  const Span* spans;
  int width;
  KvCache cache;
  int window;
  bool causal;
  int splits;
  float *partials, *log_sums;

  __device__ int first_visible(const Span& span, int token) const {
    return window ? max(0, span.start + token - window + 1) : 0;
  }
  __device__ int last_visible(const Span& span, int token) const {
    return span.start + (causal ? token : span.count - 1);
  }
};

// A (token, query head) pair. These stay in shared memory, as registers are scarce.
struct Row {
  int first_key, last_key;  // empty for padding
  int index;                // among all pairs; negative past the round's width
};

// The running softmax of a lane's two rows, in base 2.
struct Softmax {
  float peak[2] = {-INFINITY, -INFINITY}, sum[2] = {};

  // Turns scores into weights, in place; `fade` is what earlier output must be multiplied by.
  __device__ __forceinline__ void advance(float (&scores)[4][4], float scale, float (&fade)[2]) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float top = -INFINITY;
#pragma unroll
      for (int i = 0; i < 8; ++i) top = fmaxf(top, scores[i / 2][2 * r + i % 2]);
      top = fmaxf(peak[r], lane_max(top, 4) * scale);
      const float base = top == -INFINITY ? 0 : top;
      fade[r] = top == peak[r] ? 1 : fast_exp2(peak[r] - base);
      peak[r] = top;
      sum[r] *= fade[r];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        float& score = scores[i / 2][2 * r + i % 2];
        sum[r] += score = fast_exp2(fmaf(score, scale, -base));
      }
    }
  }
};

// Grid: (split, KV head), blocks of rows from the last to the first, sequences.
template <int kHeadDim, bool kPacked, int kSharers>
__global__ void __launch_bounds__(32 * (kSharers == 1 ? kPrefillRowTiles
                                                      : kSharers * kRoundRowTiles),
                                  1) attend_kernel(const __grid_constant__ Attend op) {
  using Element = std::conditional_t<kPacked, __half, bf16>;
  using Tiles = TileStream<kHeadDim, kPacked>;
  constexpr int kRowBytes = 2 * kHeadDim, kOutChunks = kHeadDim / 8 / kSharers;
  extern __shared__ __align__(128) u8 shared[];
  __shared__ TileCursor cursor;
  __shared__ Row rows[16 * kPrefillRowTiles];
  __shared__ float4 shared_scores[kSharers > 1 ? kRoundRowTiles : 1][4][kSharers > 1 ? 32 : 1];

  const int lane = threadIdx.x % 32, row_tile = threadIdx.x / 32 / kSharers,
            sharer = threadIdx.x / 32 % kSharers;
  const int split = blockIdx.x / op.cache.heads, kv_head = blockIdx.x % op.cache.heads,
            group = op.heads / op.cache.heads;
  const int block_rows = blockDim.x / 32 / kSharers * 16,
            first_row = (gridDim.y - 1 - blockIdx.y) * block_rows;
  const Span span = op.spans[blockIdx.z];
  const int first_token = first_row / group,
            last_token = min((first_row + block_rows - 1) / group, span.count - 1);
  const int earliest = op.first_visible(span, first_token) / kTileTokens;
  const int first_tile = earliest + (split + op.splits - earliest % op.splits) % op.splits;
  const int stop_tile =
      first_token > last_token ? 0 : op.last_visible(span, last_token) / kTileTokens + 1;
  // The merge knows which splits are empty. One block must still await, to keep the chain whole.
  if (first_tile >= stop_tile && split) return;

  if (threadIdx.x < block_rows) {
    const int row = first_row + threadIdx.x, token = row / group;
    const int index = (blockIdx.z * op.width + token) * op.heads + kv_head * group + row % group;
    const bool real = token < span.count && first_tile < stop_tile;
    rows[threadIdx.x] = {op.first_visible(span, token), real ? op.last_visible(span, token) : -1,
                         token < op.width ? index : -1};
  }
  Tiles tiles(op.cache, op.splits, shared, cursor);
  tiles.aim(span.slot, kv_head, first_tile, stop_tile);
  __syncthreads();
  // Tiles before the span were written before the projection that precedes us.
  const int second_tile = first_tile + op.splits < stop_tile ? first_tile + op.splits : first_tile;
  const bool early = (second_tile + 1) * kTileTokens <= span.start;
  if (early) tiles.start();
  await_previous_kernel();
  release_next_kernel();
  if (!early) tiles.start();

  const auto row_of = [&](int r) {
    return rows[thread_index() / 32 / kSharers * 16 + 8 * r + thread_index() % 32 / 4];
  };
  u32 q[kHeadDim / 16][4];
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const bool real = row_of(r).last_key >= 0;
    const uint4* source =
        reinterpret_cast<const uint4*>(op.queries + i64(row_of(r).index) * kHeadDim) + lane % 4;
#pragma unroll
    for (int i = 0; i < kHeadDim / 32; ++i) {
      const uint4 pairs = real ? source[4 * i] : uint4{};
      q[2 * i][r] = pairs.x, q[2 * i][2 + r] = pairs.y, q[2 * i + 1][r] = pairs.z,
            q[2 * i + 1][2 + r] = pairs.w;
    }
  }

  Softmax softmax;
  float out[kOutChunks][4] = {};
  for (int tile = first_tile, turn = 0; tile < stop_tile; tile += op.splits, ++turn) {
    const u8* planes = tiles.acquire(turn);
    const int own = thread_index() % 32;
    const SwizzledRows keys(planes, kRowBytes, 8 * sharer + own % 8, own / 8);
    const SwizzledRows values(planes + Tiles::kPlaneBytes, kRowBytes, own, sharer * kOutChunks);

    float scores[4][4] = {};
#pragma unroll
    for (int i = 0; i < kHeadDim / 32; ++i) {
#pragma unroll
      for (int j = 0; j < 4 / kSharers; ++j) {
        const uint4 k = load_matrices(keys.at(8 * j, 4 * i));
        // A sharer has one run of keys, so it keeps four chains going along the head instead.
        mma<Element>(scores[kSharers == 1 ? j : i % 2 * 2], q[2 * i], k.x, k.y);
        mma<Element>(scores[kSharers == 1 ? j : i % 2 * 2 + 1], q[2 * i + 1], k.z, k.w);
      }
    }
    if constexpr (kSharers > 1) {
      const auto total = [&](int i) {
        return scores[0][i] + scores[1][i] + (scores[2][i] + scores[3][i]);
      };
      shared_scores[row_tile][sharer][lane] = {total(0), total(1), total(2), total(3)};
      __syncthreads();
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const float4 s = shared_scores[row_tile][j][lane];
        scores[j][0] = s.x, scores[j][1] = s.y, scores[j][2] = s.z, scores[j][3] = s.w;
      }
    }

    const int start = tile * kTileTokens;
    const Row both[2] = {row_of(0), row_of(1)};
    if (start < both[1].first_key ||
        start + kTileTokens - 1 > min(both[0].last_key, both[1].last_key)) {
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const int key = start + i / 4 * 8 + own % 4 * 2 + i % 2, r = i % 4 / 2;
        if (key < both[r].first_key || key > both[r].last_key) scores[i / 4][i % 4] = -INFINITY;
      }
    }
    float fade[2];
    softmax.advance(scores, 1.4426950f * rsqrtf(kHeadDim), fade);
    if (__any_sync(kAllLanes, fade[0] != 1 || fade[1] != 1)) {
#pragma unroll
      for (int i = 0; i < 4 * kOutChunks; ++i) out[i / 4][i % 4] *= fade[i % 4 / 2];
    }

    u32 weights[2][4];
#pragma unroll
    for (int i = 0; i < 8; ++i)
      weights[i / 4][i % 4] =
          pack_pair<Element>(scores[i / 2][i % 2 * 2], scores[i / 2][i % 2 * 2 + 1]);
#pragma unroll
    for (int c = 0; c < kOutChunks; ++c) {
      const uint4 v = load_matrices_transposed(values.at(0, c));
      mma<Element>(out[c], weights[0], v.x, v.y);
      mma<Element>(out[c], weights[1], v.z, v.w);
    }
    tiles.release(turn);
  }

#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const float sum = lane_sum(softmax.sum[r], 4);
    if (row_of(r).index < 0) continue;
    const size_t index = size_t(row_of(r).index) * op.splits + split;
    if (sharer == 0 && lane % 4 == 0)
      op.log_sums[index] = sum ? softmax.peak[r] + __log2f(sum) : -INFINITY;
    if (!sum) continue;
    float2* partial =
        reinterpret_cast<float2*>(op.partials + index * kHeadDim + 8 * sharer * kOutChunks) +
        lane % 4;
    const float inverse = __fdividef(1, sum);
#pragma unroll
    for (int c = 0; c < kOutChunks; ++c)
      partial[4 * c] = {out[c][2 * r] * inverse, out[c][2 * r + 1] * inverse};
  }
}

// Block: a head's lanes, ways that divide its splits among them, (token, head) pairs.
__global__ void __launch_bounds__(kMergeThreads)
    merge_kernel(const __grid_constant__ Attend op, int count, Rows<const bf16> gate, bf16* out) {
  __shared__ Eight sums[kMergeThreads];
  __shared__ float totals[kMergeThreads];
  release_next_kernel();
  const HeadLanes lanes;
  const int size = op.cache.head_dim, wanted = blockIdx.x * blockDim.z + threadIdx.z;
  const int pair = min(wanted, count - 1), row = pair / op.heads, token = row % op.width;
  const size_t index = pair;
  const Span span = op.spans[row / op.width];
  const int earliest = op.first_visible(span, token) / kTileTokens,
            first_split = earliest % op.splits;
  const int tiles =
      token < span.count ? op.last_visible(span, token) / kTileTokens + 1 - earliest : 0;
  const auto has_keys = [&](int s) {
    return s < op.splits && s - first_split + (s < first_split) * op.splits < tiles;
  };
  await_previous_kernel();

  const float* log_sums = op.log_sums + index * op.splits;
  const Eight gates =
      gate.data ? Eight::load(gate[row] + pair % op.heads * size + 8 * lanes.index) : Eight{};
  float peak = -INFINITY;
  for (int s = lanes.index; s < op.splits; s += lanes.count)
    peak = fmaxf(peak, has_keys(s) ? log_sums[s] : -INFINITY);
  Eight sum = {};
  float total = 0;
  for (int first = threadIdx.y; first < op.splits; first += 8 * blockDim.y) {
    Eight partials[8] = {};  // all in flight before the first is used
    float logs[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int s = first + i * blockDim.y;
      logs[i] = has_keys(s) ? log_sums[s] : -INFINITY;
      if (has_keys(s))
        partials[i] = Eight::load(op.partials + (index * op.splits + s) * size + 8 * lanes.index);
    }
    peak = lanes.max(peak, size);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (logs[i] == -INFINITY) continue;
      const float weight = fast_exp2(logs[i] - peak);
      sum = sum + partials[i] * weight, total += weight;
    }
  }
  if (blockDim.y > 1) {
    const int own = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
    sums[own] = sum, totals[own] = total;
    __syncthreads();
    if (threadIdx.y) return;
    for (int way = 1; way < blockDim.y; ++way)
      sum = sum + sums[own + way * blockDim.x], total += totals[own + way * blockDim.x];
  }
  sum = sum * (total ? __fdividef(1, total) : 0);
  if (op.cache.rotate_values) sum = lanes.hadamard(sum);
  if (gate.data) sum = Eight::of([&](int i) { return sum[i] * sigmoid(gates[i]); });
  if (wanted < count) sum.store(out + index * size + 8 * lanes.index);
}

template <int kHeadDim, bool kPacked>
void launch_attend(const Attend& op, int sequences, bool prefill, Stream stream) {
  const int row_tiles = ceil_div(op.width * op.heads / op.cache.heads, 16);
  const int blocks = ceil_div(row_tiles, prefill ? kPrefillRowTiles : kRoundRowTiles);
  const int warps = prefill ? kPrefillRowTiles : kRoundSharers * ceil_div(row_tiles, blocks);
  const auto kernel = prefill ? attend_kernel<kHeadDim, kPacked, 1>
                              : attend_kernel<kHeadDim, kPacked, kRoundSharers>;
  const dim3 grid(op.splits * op.cache.heads, blocks, sequences);
  launch(kernel, grid, 32 * warps, TileStream<kHeadDim, kPacked>::shared_bytes(op.cache), stream,
         op);
}

template <int kHeadDim>
void launch_attend(const Attend& op, int sequences, bool prefill, Stream stream) {
  (op.cache.packed() ? launch_attend<kHeadDim, true>
                     : launch_attend<kHeadDim, false>)(op, sequences, prefill, stream);
}

}  // namespace

void attend(Ptr<const bf16> queries, int heads, Rows<const bf16> gate, Ptr<const Span> spans,
            int sequences, int width, const KvCache& cache, int window, bool causal, bool prefill,
            int splits, Ptr<float> partials, Ptr<float> log_sums, Ptr<bf16> out, Stream stream) {
  const Attend op{queries, heads, spans, width, cache, window, causal, splits, partials, log_sums};
  switch (cache.head_dim) {
    case 64:
      launch_attend<64>(op, sequences, prefill, stream);
      break;
    case 128:
      launch_attend<128>(op, sequences, prefill, stream);
      break;
    case 256:
      launch_attend<256>(op, sequences, prefill, stream);
      break;
    default:
      require(false, "attend: head_dim must be 64, 128 or 256");
  }
  const int lanes = cache.head_dim / 8, ways = prefill ? 1 : 8, count = sequences * width * heads;
  const dim3 block(lanes, ways, kMergeThreads / lanes / ways);
  launch(merge_kernel, ceil_div(count, block.z), block, 0, stream, op, count, gate, out);
}

}  // namespace capy
