// Attention over the paged cache: a kernel for rounds or for prefill, then the merge of its splits.
#include "attention/attend.cuh"
#include "common/launch.cuh"
#include "rounding/factors.cuh"
#include "rounding/token.cuh"

namespace capy {
namespace {

constexpr int kMergeThreads = 256;
// A round's merge gives each pair several sets of a head's lanes, called ways.
constexpr int kSplitWays = 8, kTailWays = 4, kWays = kSplitWays + kTailWays;
constexpr int kManyPairs = 128;

// A lane's part of a weighted sum of vectors. The weights are relative to 2^peak.
struct WeightedSum {
  Eight sum;
  float peak, total;

  __device__ static WeightedSum empty() { return {{}, -INFINITY, 0}; }

  // Adds each `vector(i)` with the weight 2^logs[i]. One without weight may hold anything.
  template <int kCount, class Vector>
  __device__ __forceinline__ void add(const float (&logs)[kCount], Vector vector) {
    float top = peak;
#pragma unroll
    for (float log : logs) top = fmaxf(top, log);
    if (top == -INFINITY) return;
    const float fade = fast_exp2(peak - top);
    sum = sum * fade, total *= fade, peak = top;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (logs[i] == -INFINITY) continue;
      const float weight = fast_exp2(logs[i] - top);
      sum = sum + vector(i) * weight, total += weight;
    }
  }
};

// The merge of one (token, query head) pair, as one of the head's lanes sees it.
template <class Element>
struct Merge {
  const Attend& op;
  const int row, head;
  const HeadLanes lanes{};
  const Token token{op.batch, row};

  // Takes the splits `first`, `first + step` and so on. It awaits the kernel that writes them.
  __device__ __forceinline__ WeightedSum of_splits(int first, int step) const {
    constexpr int kAtOnce = 6;
    const int splits = op.splits_of(token.span);
    const int first_key = op.first_visible(token.span, token.depth()),
              last_key = op.last_in_splits(token.span, token.depth());
    const int earliest = op.tile_of(first_key), first_split = earliest % splits;
    const int tiles =
        token.is_padding() || last_key < first_key ? 0 : op.tile_of(last_key) + 1 - earliest;
    const i64 result =
        op.result_index(token.sequence, row - token.column, token.column, head, splits);
    const float* log_sums = op.splits.log_sums + result;
    const uint4* partials =
        reinterpret_cast<const uint4*>(op.splits.partials) + result * lanes.count + lanes.index;
    await_previous_kernel();

    WeightedSum merged = WeightedSum::empty();
    // A short sequence leaves most splits empty.
    for (; first < min(splits, first_split + tiles); first += kAtOnce * step) {
      uint4 means[kAtOnce];  // All are in flight before the first is used.
      float logs[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int s = first + i * step;
        const bool has_keys = s < splits && s - first_split + (s < first_split) * splits < tiles;
        logs[i] = has_keys ? log_sums[s] : -INFINITY;
        means[i] = has_keys ? partials[s * lanes.count] : uint4{};
      }
      merged.add(logs, [&](int i) { return unpack<Element>(means[i]); });
    }
    return merged;
  }

  // Takes this way's share of the token's last keys. The kernel before this one released it only
  // after the queries and the cache were written, so there is nothing to await.
  template <int kHeadDim>
  __device__ __forceinline__ WeightedSum of_tail(int way) const {
    constexpr bool kPacked = std::is_same_v<Element, __half>;
    constexpr int kEach = kTailKeys / kTailWays;
    WeightedSum merged = WeightedSum::empty();
    if (token.is_padding()) return merged;
    const int first_key = op.first_visible(token.span, token.depth()),
              own_last = op.last_visible(token.span, token.depth()) - way * kEach;
    const u8* tiles[kEach];
    int rows[kEach];
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const int slot = token.slot_of(max(first_key, own_last - i));
      tiles[i] = tile_holding(op.cache, token.span.seq_id, head / op.group, slot);
      rows[i] = slot % kTileTokens;
    }
    const u32* pairs = query_pairs(op.queries + i64(row * op.heads + head) * kHeadDim, lanes);
    const uint4 query = {pairs[0], pairs[4], pairs[8], pairs[12]};
    const auto decode = [&](Codec codec, int offset, uint4(&chunks)[kEach]) {
      with_codec<kPacked>(codec, [&]<Codec kCodec>() {
#pragma unroll
        for (int i = 0; i < kEach; ++i)
          chunks[i] = decode_chunk<kCodec, kHeadDim>(tiles[i] + offset, rows[i], lanes.index);
      });
    };
    uint4 keys[kEach], values[kEach];
    decode(op.cache.key, 0, keys), decode(op.cache.value, op.cache.key_bytes, values);
    float logs[kEach];
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const float score = lanes.sum(unpack<Element>(query).dot(unpack<Element>(keys[i])), kHeadDim);
      logs[i] = own_last - i < first_key ? -INFINITY : score * score_scale<kHeadDim>();
    }
    merged.add(logs, [&](int i) { return unpack<Element>(values[i]); });
    return merged;
  }

  __device__ __forceinline__ uint4 load_gate(Rows<const bf16> gate) const {
    if (!gate.data) return {};
    return reinterpret_cast<const uint4*>(gate[row])[head * lanes.count + lanes.index];
  }

  __device__ __forceinline__ Eight result(Eight sum, float total, bool gated, uint4 gate) const {
    sum = sum * (total ? __fdividef(1, total) : 0);
    if (op.cache.rotate_values) sum = lanes.hadamard(sum);
    if (!gated || !total) return sum;
    const Eight gates = Eight::unpack(gate);
    return Eight::of([&](int i) { return sum[i] * sigmoid(gates[i]); });
  }

  __device__ __forceinline__ Eight of_prefill(Rows<const bf16> gate, Factors factors) const {
    uint4 gates = load_gate(gate);
    const WeightedSum merged = of_splits(0, 1);
    if (factors.of_tokens) {
      const int column = factors.columns - (op.heads - head) * op.cache.head_dim;
      gates = with_factors(Eight::unpack(gates), factors, row, column + 8 * lanes.index).pack();
    }
    return result(merged.sum, merged.total, gate.data, gates);
  }

  __device__ bf16* place_in(bf16* out) const {
    return out + 8 * (i64(row * op.heads + head) * lanes.count + lanes.index);
  }
};

// Grid: query heads, rows. Block: a head's lanes, ways. A block with fewer ways takes them in
// turns. Unless it is told that one block is enough, ptxas spills on sm_120 with the smallest
// heads.
template <int kHeadDim, bool kPacked>
__global__ void __launch_bounds__(kHeadDim / 8 * kWays, CAPY_BY_TARGET(0, 0, kHeadDim == 64))
    merge_round_kernel(const __grid_constant__ Attend op, Rows<const bf16> gate, bf16* out) {
  __shared__ WeightedSum ways[kWays][kHeadDim / 8];
  release_next_kernel();
  const Merge<ElementOf<kPacked>> merge{op, int(blockIdx.y), int(blockIdx.x)};
  const int lane = threadIdx.x;
  const bool finishes = threadIdx.y == blockDim.y - 1;
  const uint4 gates = finishes ? merge.load_gate(gate) : uint4{};
  int way = kWays - 1 - threadIdx.y;
  if (way >= kSplitWays) {
    ways[way][lane] = merge.template of_tail<kHeadDim>(way - kSplitWays);
    way -= blockDim.y;
  }
#pragma unroll 1
  for (; way >= 0; way -= blockDim.y) ways[way][lane] = merge.of_splits(way, kSplitWays);
  __syncthreads();
  if (!finishes) return;
  float peak = -INFINITY, total = 0;
  Eight sum = {};
#pragma unroll
  for (const auto& other : ways) peak = fmaxf(peak, other[lane].peak);
#pragma unroll
  for (const auto& other : ways) {
    const float fade = other[lane].total ? fast_exp2(other[lane].peak - peak) : 0;
    sum = sum + other[lane].sum * fade, total += other[lane].total * fade;
  }
  merge.result(sum, total, gate.data, gates).store(merge.place_in(out));
}

// Block: a head's lanes, pairs.
template <bool kPacked>
__global__ void __launch_bounds__(kMergeThreads)
    merge_prefill_kernel(const __grid_constant__ Attend op, Rows<const bf16> gate, Factors factors,
                         bf16* out) {
  release_next_kernel();
  const int pair = blockIdx.x * blockDim.y + threadIdx.y;
  if (pair >= op.batch.width * op.heads) return;
  const Merge<ElementOf<kPacked>> merge{op, pair / op.heads, pair % op.heads};
  const int own_span = merge.token.sequence - op.first_span;
  if (own_span < 0 || own_span >= op.spans) return await_previous_kernel();
  merge.of_prefill(gate, factors).store(merge.place_in(out));
}

// The same for one span, with a block to each token, which it rounds.
template <bool kPacked, Rounding kRounding>
__global__ void __launch_bounds__(1024)
    merge_to_codes_kernel(const __grid_constant__ Attend op, Rows<const bf16> gate, Factors factors,
                          Rounded out) {
  const int token = blockIdx.x, count = op.cache.head_dim / 8;
  const int head = threadIdx.x / count, index = threadIdx.x % count;
  Eight pieces[1] = {};
  if (token < out.rows && head < op.heads) {
    const HeadLanes lanes{count, index, int(threadIdx.x % 32) - index};
    const Merge<ElementOf<kPacked>> merge{op, token, head, lanes};
    pieces[0] = as_stored(merge.of_prefill(gate, factors));
  }
  await_previous_kernel();
  release_next_kernel();
  if (!clears_padding(out, token)) round_token<kRounding>(pieces, token, out);
}

void merge(const Attend& op, Rows<const bf16> gate, Factors factors, bf16* out,
           const Rounded* rounded, Stream stream) {
  with_cache_shape(op.cache, [&]<int kHeadDim, bool kPacked>() {
    constexpr int kLanes = kHeadDim / 8, kPairs = kMergeThreads / kLanes;
    if (rounded) {
      with_rounding(rounded->rounding, [&]<Rounding kRounding>() {
        launch(merge_to_codes_kernel<kPacked, kRounding>, rounded->padded_rows(),
               rounded->block_threads(1), 0, stream, op, gate, factors, *rounded);
      });
    } else if (op.batch.prefill) {
      launch(merge_prefill_kernel<kPacked>, ceil_div(op.batch.width * op.heads, kPairs),
             dim3(kLanes, kPairs), 0, stream, op, gate, factors, out);
    } else {
      // Blocks mostly wait for memory, so with more pairs they shrink, to fit in fewer waves. The
      // least height still gives each of the tail's ways its own threads.
      const int rows = op.batch.rows();
      const int ways = op.heads * rows < kManyPairs ? kWays
                       : rows <= kMostTreeColumns   ? kSplitWays
                                                    : kTailWays;
      launch(merge_round_kernel<kHeadDim, kPacked>, dim3(op.heads, rows), dim3(kLanes, ways), 0,
             stream, op, gate, out);
    }
  });
}

}  // namespace

void attend(Ptr<const bf16> queries, int heads, Rows<const bf16> gate, Factors factors,
            const Batch& batch, const KvCache& cache, int window, bool causal,
            const BytePages& pages, const Splits& splits, Ptr<bf16> out, const Rounded* rounded,
            Stream stream) {
  require(!rounded || (batch.prefill && batch.sequences == 1),
          "attend: only a prefill of one span rounds its result");
  require(batch.prefill || !factors.of_tokens, "attend: only a prefill takes factors");
  require(causal || !batch.skipped.data, "attend: a tree must be causal");
  require(batch.prefill ? splits.spans_at_once > 0
                        : splits.count && splits.spans_at_once == batch.sequences,
          "attend: the partial results hold too few spans");
  require(splits.blocks > 0 && (!batch.prefill || !splits.count || splits.blocks == splits.count),
          "attend: the splits have the wrong number of blocks");
  require(splits.row_results >= heads * std::max(splits.count, 1) &&
              (splits.count || splits.span_results >= splits.blocks * kPrefillRows),
          "attend: the partial results hold too few splits");
  for (int first = 0; first < batch.sequences; first += splits.spans_at_once) {
    const int spans = std::min(splits.spans_at_once, batch.sequences - first);
    const Attend op{queries, heads, heads / cache.heads,    batch, cache, window, causal, splits,
                    first,   spans, pages.memory != nullptr};
    if (op.in_bytes) {
      attend_prefill_bytes(op, pages, stream);
    } else {
      (batch.prefill ? attend_prefill : attend_round)(op, stream);
    }
    merge(op, gate, factors, out, rounded, stream);
  }
}

}  // namespace capy
