// Contracts are in `ops/attention.py`.
#pragma once

#include <vector>

#include "common/views.h"
#include "rounding/rounding.h"

namespace capy {

enum class Codec { kBf16, kInt8, kFp8, kInt4, kFp4, kLloyd4 };

constexpr int kPageTokens = 64;

// The size of one tile's keys, or of its values.
int plane_bytes(Codec codec, int head_dim);

// A page is [heads][2 tiles][keys, values] and a tile holds 32 tokens, so one copy fetches it.
struct KvCache {
  Rows<u8> memory;
  Rows<const int> table;
  int ring_pages, heads, head_dim;
  Codec key, value;
  bool rotate_values;
  int key_bytes, tile_bytes;  // a tile's keys, and all of it

  __host__ __device__ bool packed() const { return key != Codec::kBf16; }
};

// The `Batch` of `ops/batch.py`.
struct Batch {
  const Span* spans;
  int sequences, width;
  bool prefill;
  Rows<const int> skipped;  // null if every span is a chain

  int rows() const { return prefill ? width : sequences * width; }
};

// Queries leave in the attention kernel's own order and type: FP16 if the cache is packed.
void store_kv(Rows<const bf16> qkv, Factors factors, int query_heads, Ptr<const float> query_gain,
              Ptr<const float> key_gain, float eps, Ptr<const float> frequencies,
              int frequency_count, float rope_scale, Rows<const int> offsets, const Batch& batch,
              const KvCache& cache, Ptr<bf16> queries, Stream stream);

void keep_paths(Ptr<const Span> spans, int sequences, const std::vector<KvCache>& caches,
                Stream stream);

// How a span's keys are divided among blocks, and where each split leaves its result.
struct Splits {
  // The splits of each query are dealt to `blocks` blocks, which is fewer only in a round. If
  // `count` is 0, each span chooses its own, so as to take at most `blocks` blocks in all.
  int count, blocks;
  // The buffers serve `spans_at_once` spans at a time. A span has `span_results` in them, and
  // `row_results` more for each of its rows.
  int spans_at_once, span_results, row_results;
  bf16* partials;  // of the queries' type
  float* log_sums;
};

// The pages `first` to `stop` that a prefill in 8 bits sees, and room for `at_once` of them as the
// tensor cores take them. `memory` is null for 16-bit products.
struct BytePages {
  u8* memory;
  int at_once, first, stop;
};

// For one KV head: the codes of keys and values, and three floats a token.
constexpr int byte_page_bytes(int head_dim) { return kPageTokens * (2 * head_dim + 12); }

// The gate is the last columns of the product to which `factors` belong. The result goes to
// `rounded` if there is one, and else to `out`.
void attend(Ptr<const bf16> queries, int heads, Rows<const bf16> gate, Factors factors,
            const Batch& batch, const KvCache& cache, int window, bool causal,
            const BytePages& pages, const Splits& splits, Ptr<bf16> out, const Rounded* rounded,
            Stream stream);

}  // namespace capy
