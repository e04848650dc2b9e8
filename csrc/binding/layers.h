// The ops between a layer's projections: norms, attention and Gated DeltaNet.
#pragma once

#include "attention/attention.h"
#include "binding/tensor.h"
#include "delta_net/delta_net.h"
#include "norm/norm.h"

namespace capy::binding {

inline Ptr<const Span> spans_of(const Tensor& spans, i64 sequences = kAny) {
  return spans.ptr<const Span>({sequences, sizeof(Span) / sizeof(int)});
}

inline void bind_norms(py::module_& m) {
  bind(
      m, "add_norm",
      [](Tensor parts, OptionalTensor peer, OptionalTensor residual, Tensor gain, float eps,
         Tensor total, Tensor normed, Stream stream) {
        const Parts terms = parts.parts();
        const Shape shape = {terms.tokens, terms.width};
        add_norm(terms, peer.flat<const bf16>(i64(terms.tokens) * terms.width),
                 residual.ptr<const float>(shape), gain.ptr<const float>({terms.width}), eps,
                 total.ptr<float>(shape), normed.ptr<bf16>(shape), stream);
      },
      "parts", "peer", "residual", "gain", "eps", "total", "normed", "stream");

  bind(
      m, "sum_parts",
      [](Tensor parts, Tensor out, Stream stream) {
        const Parts terms = parts.parts();
        sum_parts(terms, out.ptr<bf16>({1, terms.tokens, terms.width}), stream);
      },
      "parts", "out", "stream");

  bind(
      m, "block_convolution",
      [](Tensor z, Tensor offsets, Tensor base, int side, int width, Tensor out, Stream stream) {
        const Parts in = z.parts();
        block_convolution(in, offsets.parts(in.tokens), base.ptr<const float>({2, kAny, in.width}),
                          base.size(1), side, width, out.ptr<bf16>({1, in.tokens, in.width}),
                          stream);
      },
      "z", "offsets", "base", "side", "width", "out", "stream");

  bind(
      m, "join_normed",
      [](Tensor left, Tensor hidden, OptionalTensor spans, Tensor gain, float eps, Tensor scratch,
         Tensor out, Stream stream) {
        const i64 tokens = left.size(0), size = left.size(1), sequences = spans ? spans.size(0) : 1;
        hidden.check(hidden.size(1) >= tokens / sequences, "has too few tokens");
        join_normed(left.ptr<const bf16>({tokens, size}),
                    hidden.rows<const bf16>({kAny, kAny, size}), spans_of(spans), sequences,
                    tokens / sequences, size, gain.ptr<const float>({size}), eps,
                    scratch.ptr<float>({tokens, size}), out.ptr<bf16>({tokens, 2 * size}), stream);
      },
      "left", "hidden", "spans", "gain", "eps", "scratch", "out", "stream");

  bind(
      m, "last_rows",
      [](Tensor x, Tensor spans, int width, Tensor out, Stream stream) {
        const i64 sequences = spans.size(0), size = x.size(1);
        last_rows(x.ptr<const bf16>({sequences * width, size}), spans_of(spans), sequences, width,
                  size, out.ptr<bf16>({sequences, size}), stream);
      },
      "x", "spans", "width", "out", "stream");

  bind(
      m, "save_rows",
      [](Tensor x, Tensor spans, int width, Tensor states, Stream stream) {
        const i64 sequences = spans.size(0), size = x.size(1);
        states.check(states.size(1) >= width, "has too few tokens");
        save_rows(x.ptr<const bf16>({sequences * width, size}), spans_of(spans), sequences, width,
                  size, states.rows<bf16>({kAny, kAny, size}), stream);
      },
      "x", "spans", "width", "states", "stream");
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
      [](Tensor qkv, OptionalTensor query_gain, OptionalTensor key_gain, float eps,
         Tensor frequencies, float rope_scale, OptionalTensor offsets, Tensor spans, int width,
         const KvCache& cache, Tensor queries, Stream stream) {
        const i64 sequences = spans.size(0), heads = queries.size(1), size = cache.head_dim;
        qkv.check(qkv.size(1) >= (heads + 2 * cache.heads) * size, "has too few columns");
        frequencies.check(2 * frequencies.size(0) <= size, "has more pairs than a head");
        store_kv(qkv.rows<const bf16>({sequences * width, kAny}), heads,
                 query_gain.ptr<const float>({size}), key_gain.ptr<const float>({size}), eps,
                 frequencies.ptr<const float>({kAny}), frequencies.size(0), rope_scale,
                 offsets.rows<const int>({kAny, kAny, 3}), spans_of(spans), sequences, width, cache,
                 queries.ptr<bf16>({sequences * width, heads, size}), stream);
      },
      "qkv", "query_gain", "key_gain", "eps", "frequencies", "rope_scale", "offsets", "spans",
      "width", "cache", "queries", "stream");

  bind(
      m, "attend",
      [](Tensor queries, OptionalTensor gate, Tensor spans, int width, const KvCache& cache,
         int window, bool causal, bool prefill, Tensor partials, Tensor log_sums, Tensor out,
         Stream stream) {
        const i64 sequences = spans.size(0), tokens = sequences * width, heads = queries.size(1);
        const i64 size = cache.head_dim, splits = partials.size(2);
        queries.check(heads % cache.heads == 0, "must have whole groups of heads");
        attend(queries.ptr<const bf16>({tokens, heads, size}), heads,
               gate.rows<const bf16>({tokens, heads * size}), spans_of(spans), sequences, width,
               cache, window, causal, prefill, splits,
               partials.ptr<float>({tokens, heads, splits, size}),
               log_sums.ptr<float>({tokens, heads, splits}), out.ptr<bf16>({tokens, heads * size}),
               stream);
      },
      "queries", "gate", "spans", "width", "cache", "window", "causal", "prefill", "partials",
      "log_sums", "out", "stream");
}

inline void bind_delta_net(py::module_& m) {
  bind_class(
      m, "DeltaRule",
      [](int key_heads, int value_heads, Tensor gates, Tensor convolution, Tensor decay_rate,
         Tensor dt_bias, Tensor gain, float eps) {
        const int channels = (2 * key_heads + value_heads) * kDeltaDim;
        return DeltaRule{key_heads,
                         value_heads,
                         int(gates.size(1)),
                         gates.ptr<const bf16>({2 * value_heads, kAny}),
                         convolution.ptr<const float>({kTaps, channels}),
                         decay_rate.ptr<const float>({value_heads}),
                         dt_bias.ptr<const float>({value_heads}),
                         gain.ptr<const float>({kDeltaDim}),
                         eps};
      },
      "key_heads", "value_heads", "gates", "convolution", "decay_rate", "dt_bias", "gain", "eps");

  bind_class(
      m, "DeltaState",
      [](Tensor matrix, bool is_half, Tensor history, Tensor records) {
        const i64 sequences = matrix.size(0), heads = matrix.size(1), width = records.size(1);
        return DeltaState{
            matrix.rows<u8>({sequences, heads, kDeltaDim, kDeltaDim * (is_half ? 2 : 4)}), is_half,
            history.rows<bf16>({sequences, width + kTaps - 1, kAny}), int(history.size(1)),
            records.rows<float>({sequences, width, heads, kRecordFloats})};
      },
      "matrix", "is_half", "history", "records");

  bind(
      m, "delta_round",
      [](Tensor x, Tensor projected, const DeltaRule& rule, const DeltaState& state, Tensor spans,
         int width, Tensor out, Stream stream) {
        const i64 sequences = spans.size(0), tokens = sequences * width,
                  values = rule.value_heads * kDeltaDim;
        delta_round(x.ptr<const bf16>({tokens, rule.hidden}),
                    projected.rows<const bf16>({tokens, rule.channels() + values}), rule, state,
                    spans_of(spans), sequences, width, out.ptr<bf16>({tokens, values}), stream);
      },
      "x", "projected", "rule", "state", "spans", "width", "out", "stream");

  bind(m, "delta_prefill_bytes", delta_prefill_bytes, "rule", "tokens");

  bind(
      m, "delta_prefill",
      [](Tensor gates, Tensor projected, const DeltaRule& rule, const DeltaState& state,
         Tensor spans, Tensor scratch, Tensor out, Stream stream) {
        const i64 tokens = gates.size(0), values = rule.value_heads * kDeltaDim;
        delta_prefill(gates.ptr<const float>({tokens, 2 * rule.value_heads}),
                      projected.rows<const bf16>({tokens, rule.channels() + values}), rule, state,
                      spans_of(spans, 1), tokens,
                      scratch.flat<u8>(delta_prefill_bytes(rule, tokens)),
                      out.ptr<bf16>({tokens, values}), stream);
      },
      "gates", "projected", "rule", "state", "spans", "scratch", "out", "stream");
}

}  // namespace capy::binding
