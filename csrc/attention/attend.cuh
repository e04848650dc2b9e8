// What attention's kernels share.
//
// A block takes (token, query head) pairs of one KV head, so each tile is read once for all of
// them. Split s of S takes the tiles s mod S: which keys meet in a sum, and in what order, then
// depends on their positions alone, and a tile that is wholly masked changes no bit. A second
// kernel merges the splits.
#pragma once

#include "attention/codecs.cuh"

namespace capy {

struct Attend {
  const bf16* queries;
  int heads;
  const Span* spans;
  int sequences, width;
  KvCache cache;
  int window;
  bool causal;
  int splits;
  float *partials, *log_sums;

  int rows() const { return width * heads / cache.heads; }
  // (split, KV head), blocks of rows from the last to the first, sequences.
  dim3 grid(int block_rows) const {
    return dim3(splits * cache.heads, ceil_div(rows(), block_rows), sequences);
  }

  __device__ int first_visible(const Span& span, int token) const {
    return window ? max(0, span.start + token - window + 1) : 0;
  }
  __device__ int last_visible(const Span& span, int token) const {
    return span.start + (causal ? token : span.count - 1);
  }
};

void attend_round(const Attend& op, Stream stream);
void attend_prefill(const Attend& op, Stream stream);

// Calls `body` with the head's size, and whether the cache is packed, as compile-time constants.
template <class Body>
void with_cache_shape(const KvCache& cache, Body body) {
  const auto of_size = [&]<int kHeadDim>() {
    if (cache.packed()) return body.template operator()<kHeadDim, true>();
    body.template operator()<kHeadDim, false>();
  };
  if (cache.head_dim == 64) return of_size.template operator()<64>();
  if (cache.head_dim == 128) return of_size.template operator()<128>();
  require(cache.head_dim == 256, "attend: head_dim must be 64, 128 or 256");
  of_size.template operator()<256>();
}

// A (token, query head) pair. These stay in shared memory, as registers are scarce.
struct Row {
  int first_key, last_key;  // empty for padding
  int index;                // among all pairs; negative past the round's width
};

// This block's rows and tiles. It takes one tile a turn.
struct Share {
  Span span;
  int split, kv_head, first_row, first_tile, turns;

  __device__ Share(const Attend& op, int block_rows)
      : span(op.spans[blockIdx.z]),
        split(blockIdx.x / op.cache.heads),
        kv_head(blockIdx.x % op.cache.heads),
        first_row((gridDim.y - 1 - blockIdx.y) * block_rows) {
    const int group = op.heads / op.cache.heads, first_token = first_row / group;
    const int last_token = min((first_row + block_rows - 1) / group, span.count - 1);
    const int earliest = op.first_visible(span, first_token) / kTileTokens;
    first_tile = earliest + (split + op.splits - earliest % op.splits) % op.splits;
    const int later = op.last_visible(span, last_token) / kTileTokens - first_tile;
    turns = first_token > last_token || later < 0 ? 0 : later / op.splits + 1;
  }

  // The merge knows which splits are empty. One block must still await, to keep the chain whole.
  __device__ bool idle() const { return !turns && split; }

  __device__ void describe(const Attend& op, Row* rows, int count) const {
    const int group = op.heads / op.cache.heads;
    for (int i = threadIdx.x; i < count; i += blockDim.x) {
      const int row = first_row + i, token = row / group;
      const int index = (blockIdx.z * op.width + token) * op.heads + kv_head * group + row % group;
      const bool real = token < span.count && turns;
      rows[i] = {op.first_visible(span, token), real ? op.last_visible(span, token) : -1,
                 token < op.width ? index : -1};
    }
  }
};

// The running softmax of one row, in base 2. Each of the lanes that hold it sums its own keys.
struct Softmax {
  float peak = -INFINITY, sum = 0;

  // Turns `score(0)`.. into weights, in place; returns what earlier output must be multiplied by.
  template <int kHeadDim, int kLanes, class Score>
  __device__ __forceinline__ float advance(Score score) {
    const float scale = 1.4426950f * rsqrtf(kHeadDim);
    float top = -INFINITY;
#pragma unroll
    for (int i = 0; i < kTileTokens / kLanes; ++i) top = fmaxf(top, score(i));
    top = fmaxf(peak, __fmul_rn(lane_max(top, kLanes), scale));
    const float base = top == -INFINITY ? 0 : top;
    const float fade = top == peak ? 1 : fast_exp2(peak - base);
    // Spelled out, so that kernels for any number of rows round alike.
    peak = top, sum = __fmul_rn(sum, fade);
#pragma unroll
    for (int i = 0; i < kTileTokens / kLanes; ++i)
      sum += score(i) = fast_exp2(fmaf(score(i), scale, -base));
    return fade;
  }

  __device__ float log_of(float total) const { return total ? peak + __log2f(total) : -INFINITY; }
};

}  // namespace capy
