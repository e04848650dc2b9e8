// What attention's kernels share.
//
// A block takes (token, query head) pairs of one KV head, so each tile is read once for all of
// them. Split s of S takes the tiles s mod S: which keys meet in a sum, and in what order, then
// depends on their positions alone, and a tile that is wholly masked changes no bit. A second
// kernel merges the splits.
//
// In a round, the keys on a token's path through a tree are not yet in their places. So the splits
// leave out every token's last `kTailKeys` keys, tree or not, and the merge fetches those one by
// one.
#pragma once

#include <algorithm>

#include "attention/batch.cuh"
#include "attention/codecs.cuh"

namespace capy {

constexpr int kTailKeys = kMostTreeColumns;
constexpr int kPrefillRows = 128;

struct Attend {
  const bf16* queries;
  int heads, group;  // query heads in all, and for each KV head
  Batch batch;
  KvCache cache;
  int window;
  bool causal;
  Splits splits;
  int first_span, spans;  // those that this launch takes
  bool in_bytes;

  // In bytes, a whole page counts as one tile.
  __device__ int tile_of(u32 key) const { return key / kTileTokens >> in_bytes; }

  __host__ __device__ int blocks_per_split(int tokens, int block_rows) const {
    return cache.heads * ceil_div(tokens * group, block_rows);
  }

  // KV heads; blocks for one of them; spans.
  dim3 grid(int block_rows) const {
    const int blocks = blocks_per_split(batch.width, block_rows);
    const int in_two_waves = std::min(2 * splits.blocks, splits.row_results / heads * blocks);
    const int most =
        splits.count ? splits.blocks * blocks : std::max({splits.blocks, in_two_waves, blocks});
    return dim3(cache.heads, most / cache.heads, spans);
  }

  // A span that chooses fills the GPU once, as long as each split gets two tiles. If its splits
  // are few and long, it takes two waves where they fit one more.
  __device__ int splits_of(const Span& span) const {
    if (splits.count) return splits.count;
    const int tiles = ceil_div(span.start + span.count - first_visible(span, 0), kTileTokens);
    const int in_two = 2 * splits.blocks / blocks_per_split(max(span.count, 1), kPrefillRows);
    if (in_two % 2 && in_two * heads <= splits.row_results && tiles >= 32 * in_two) return in_two;
    return max(1, min(in_two / 2, ceil_div(tiles, 2)));
  }

  // The index of the result of a pair's first split.
  __device__ int result_index(int sequence, int span_row, int column, int head, int count) const {
    return (sequence - first_span) * splits.span_results + span_row * splits.row_results +
           (column * heads + head) * count;
  }

  __device__ int first_visible(const Span& span, int depth) const {
    return window ? max(0, span.start + depth - window + 1) : 0;
  }
  __device__ int last_visible(const Span& span, int depth) const {
    return span.start + (causal ? depth : span.count - 1);
  }
  __device__ int last_in_splits(const Span& span, int depth) const {
    return last_visible(span, depth) - (batch.prefill ? 0 : kTailKeys);
  }
};

void attend_round(const Attend& op, Stream stream);
void attend_prefill(const Attend& op, Stream stream);
void attend_prefill_bytes(const Attend& op, const BytePages& pages, Stream stream);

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

// The type of queries, of decoded keys and values, and of the splits' results.
template <bool kPacked>
using ElementOf = std::conditional_t<kPacked, __half, bf16>;

template <class Element>
__device__ __forceinline__ Eight unpack(uint4 pairs) {
  if constexpr (std::is_same_v<Element, bf16>) return Eight::unpack(pairs);
  const u32 words[4] = {pairs.x, pairs.y, pairs.z, pairs.w};
  return Eight::of([&](int i) {
    const __half2 pair = bits_as<__half2>(words[i / 2]);
    return i % 2 ? __high2float(pair) : __low2float(pair);
  });
}

// A (token, query head) pair. These stay in shared memory, as registers are scarce.
struct Row {
  int first_key, last_key;  // empty for padding
  int result;               // that of the block's first split; negative for padding
};

// The tiles that a block reads, one a turn. Its rows see `count` tiles from `earliest` on, and it
// takes the splits of the tiles `earliest + first`, `earliest + first + step` and so on.
struct BlockTiles {
  int earliest, count, splits, first, step;

  // A split is named here by its first tile's distance from the earliest.
  __device__ bool has_split(int offset) const { return offset < min(count, splits); }
  __device__ int turns(int offset) const { return ceil_div(count - offset, splits); }
  __device__ int tile(int offset, int turn) const { return earliest + offset + turn * splits; }
  __device__ int split(int offset) const {
    return earliest ? (earliest + offset) % splits : offset;
  }

  // Counts turns through all of the block's splits; gives -1 after the last.
  __device__ int tile_at(int turn) const {
    int offset = first;
    for (; has_split(offset + step) && offset + turn * splits >= count; offset += step)
      turn -= turns(offset);
    return has_split(offset) && offset + turn * splits < count ? tile(offset, turn) : -1;
  }

  // The later of the block's first two tiles.
  __device__ int second_tile() const {
    return earliest + first + (first + splits < count ? splits : has_split(first + step) * step);
  }
};

// This block's rows and tiles. Along the grid's y axis the split changes fastest, and then the
// rows, whose last and longest go first.
struct Share {
  int sequence;
  Span span;
  int span_row;  // the span's first among the batch's
  int kv_head, first_row;
  BlockTiles tiles;

  __device__ Share(const Attend& op, int block_rows)
      : sequence(op.first_span + blockIdx.z),
        span(op.batch.spans[sequence]),
        span_row(first_row_of(op.batch, sequence)),
        kv_head(blockIdx.x) {
    const int splits = op.splits_of(span),
              side_by_side = op.splits.count ? op.splits.blocks : splits;
    const int group = op.group, row_blocks = ceil_div(span.count * group, block_rows);
    const u32 index = blockIdx.y;
    first_row = (row_blocks - 1 - int(index / side_by_side)) * block_rows;
    // A column's depth lies between 0 and its index.
    const int least_depth = op.batch.skipped.data ? 0 : first_row / group;
    const int most_depth = min((first_row + block_rows - 1) / group, span.count - 1);
    const int earliest = op.tile_of(op.first_visible(span, least_depth));
    const int last_key = op.last_in_splits(span, most_depth);
    const int count = first_row < 0 || last_key < 0 ? 0 : op.tile_of(last_key) + 1 - earliest;
    tiles = {earliest, count, splits, int(index % side_by_side), side_by_side};
  }

  __device__ bool has_tiles() const { return tiles.has_split(tiles.first); }

  // For kernels whose blocks take one split.
  __device__ int turns() const { return has_tiles() ? tiles.turns(tiles.first) : 0; }

  // The merge knows which splits are empty. One block must still await, to keep the chain whole.
  __device__ bool idle() const { return !has_tiles() && (blockIdx.x || blockIdx.y || blockIdx.z); }

  __device__ void describe(const Attend& op, Row* rows, int count) const {
    const int group = op.group;
    for (int i = threadIdx.x; i < count; i += blockDim.x) {
      const int column = (first_row + i) / group, head = kv_head * group + (first_row + i) % group;
      rows[i] = {0, -1, -1};
      if (!has_tiles() || column >= span.count) continue;
      const int depth = depth_of(column, skipped_at(op.batch, sequence, column));
      rows[i] = {op.first_visible(span, depth), op.last_in_splits(span, depth),
                 op.result_index(sequence, span_row, column, head, tiles.splits) +
                     tiles.split(tiles.first)};
    }
  }

  // The query of the block's row `i`.
  __device__ const bf16* query(const Attend& op, int i) const {
    const int group = op.group, row = first_row + i;
    const int token = span_row + row / group;
    return op.queries + i64(token * op.heads + kv_head * group + row % group) * op.cache.head_dim;
  }
};

// What turns the product of a query and a key into the base-2 logarithm of the key's weight.
template <int kHeadDim>
__device__ inline float score_scale() {
  return 1.4426950f * rsqrtf(kHeadDim);
}

// The running softmax of one row, in base 2. Each of the lanes that hold it sums its own keys.
struct Softmax {
  float peak = -INFINITY, sum = 0;

  // Turns `score(0)`.. into weights, in place; returns what earlier output must be multiplied by.
  template <int kLanes, class Score>
  __device__ __forceinline__ float advance(float scale, Score score) {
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
