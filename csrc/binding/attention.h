// Attention and its cache.
#pragma once

#include "attention/attention.h"
#include "binding/factors.h"
#include "binding/rounding.h"
#include "binding/tensor.h"

namespace capy::binding {

inline Batch batch_of(const Tensor& spans, int width, bool prefill, const OptionalTensor& skipped) {
  const i64 sequences = spans.size(0);
  skipped.check(!skipped || !prefill, "is for rounds only");
  return {spans_of(spans), int(sequences), width, prefill,
          skipped.rows<const int>({sequences, width})};
}

inline void bind_attention(py::module_& m) {
  py::enum_<Codec>(m, "Codec", py::module_local())
      .value("BF16", Codec::kBf16)
      .value("INT8", Codec::kInt8)
      .value("FP8", Codec::kFp8)
      .value("INT4", Codec::kInt4)
      .value("FP4", Codec::kFp4)
      .value("LLOYD4", Codec::kLloyd4);

  bind_class(
      m, "KvCache",
      [](Tensor memory, OptionalTensor table, int heads, int head_dim, Codec key, Codec value,
         bool rotate_values) {
        const int key_bytes = plane_bytes(key, head_dim),
                  tile_bytes = key_bytes + plane_bytes(value, head_dim);
        const int page_bytes = 2 * heads * tile_bytes;
        const auto pages = memory.rows<u8>({kAny, table ? page_bytes : kAny});
        memory.check(memory.size(1) % page_bytes == 0, "must have rows of whole pages");
        return KvCache{pages,
                       table.rows<const int>({kAny, kAny}),
                       int(memory.size(1) / page_bytes),
                       heads,
                       head_dim,
                       key,
                       value,
                       rotate_values,
                       key_bytes,
                       tile_bytes};
      },
      "memory", "table", "heads", "head_dim", "key", "value", "rotate_values");

  bind(
      m, "store_kv",
      [](Tensor qkv, const Factors* factors, OptionalTensor query_gain, OptionalTensor key_gain,
         float eps, Tensor frequencies, float rope_scale, OptionalTensor offsets, Tensor spans,
         int width, bool prefill, OptionalTensor skipped, const KvCache& cache, Tensor queries,
         Stream stream) {
        const Batch batch = batch_of(spans, width, prefill, skipped);
        const i64 heads = queries.size(1), size = cache.head_dim;
        qkv.check(qkv.size(1) >= (heads + 2 * cache.heads) * size, "has too few columns");
        frequencies.check(2 * frequencies.size(0) <= size, "has more pairs than a head");
        store_kv(qkv.rows<const bf16>({batch.rows(), kAny}),
                 factors_for(factors, batch.rows(), qkv.size(1)), heads,
                 query_gain.ptr<const float>({size}), key_gain.ptr<const float>({size}), eps,
                 frequencies.ptr<const float>({kAny}), frequencies.size(0), rope_scale,
                 offsets.rows<const int>({kAny, kAny, 3}), batch, cache,
                 queries.ptr<bf16>({batch.rows(), heads, size}), stream);
      },
      "qkv", "factors", "query_gain", "key_gain", "eps", "frequencies", "rope_scale", "offsets",
      "spans", "width", "prefill", "skipped", "cache", "queries", "stream");

  bind(
      m, "keep_paths",
      [](Tensor spans, py::list caches, Stream stream) {
        std::vector<KvCache> all;
        for (const py::handle cache : caches) all.push_back(cache.cast<KvCache>());
        keep_paths(spans_of(spans), spans.size(0), all, stream);
      },
      "spans", "caches", "stream");

  bind(
      m, "attend",
      [](Tensor queries, OptionalTensor gate, const Factors* factors, Tensor spans, int width,
         bool prefill, OptionalTensor skipped, const KvCache& cache, int window, bool causal,
         OptionalTensor byte_pages, int first_page, int stop_page, int splits, int blocks,
         int spans_at_once, int span_results, int row_results, Tensor partials, Tensor log_sums,
         OptionalTensor out, const Rounded* rounded, Stream stream) {
        const Batch batch = batch_of(spans, width, prefill, skipped);
        const i64 tokens = batch.rows(), heads = queries.size(1), size = cache.head_dim;
        const i64 results = i64(spans_at_once) * span_results + tokens * row_results;
        queries.check(heads % cache.heads == 0, "must have whole groups of heads");
        require(!out != !rounded, "attend: needs one of out and rounded");
        if (rounded) require_operand(*rounded, rounded->rounding, tokens, heads * size);
        const Splits divided{splits,
                             blocks,
                             spans_at_once,
                             span_results,
                             row_results,
                             partials.ptr<bf16>({results, size}),
                             log_sums.ptr<float>({results})};
        const BytePages pages{byte_pages.ptr<u8>({kAny, cache.heads, byte_page_bytes(size)}),
                              byte_pages ? int(byte_pages.size(0)) : 0, first_page, stop_page};
        byte_pages.check(!byte_pages || pages.at_once > 0, "must hold a page");
        attend(queries.ptr<const bf16>({tokens, heads, size}), heads,
               gate.rows<const bf16>({tokens, heads * size}),
               factors_for(factors, tokens, gate ? gate.rows<void>({kAny, kAny}).stride : 0), batch,
               cache, window, causal, pages, divided, out.ptr<bf16>({tokens, heads * size}),
               rounded, stream);
      },
      "queries", "gate", "factors", "spans", "width", "prefill", "skipped", "cache", "window",
      "causal", "byte_pages", "first_page", "stop_page", "splits", "blocks", "spans_at_once",
      "span_results", "row_results", "partials", "log_sums", "out", "rounded", "stream");
}

}  // namespace capy::binding
