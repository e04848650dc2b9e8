// Contracts are in `ops/attention.py`.
#pragma once

#include "common/views.h"

namespace capy {

enum class Codec { kBf16, kInt8, kFp8, kInt4, kFp4, kLloyd4 };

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

// Queries leave in the attention kernel's own order and type: FP16 if the cache is packed.
void store_kv(Rows<const bf16> qkv, int query_heads, Ptr<const float> query_gain,
              Ptr<const float> key_gain, float eps, Ptr<const float> frequencies,
              int frequency_count, float rope_scale, Rows<const int> offsets, Ptr<const Span> spans,
              int sequences, int width, const KvCache& cache, Ptr<bf16> queries, Stream stream);

void attend(Ptr<const bf16> queries, int heads, Rows<const bf16> gate, Ptr<const Span> spans,
            int sequences, int width, const KvCache& cache, int window, bool causal, bool prefill,
            int splits, Ptr<float> partials, Ptr<float> log_sums, Ptr<bf16> out, Stream stream);

}  // namespace capy
