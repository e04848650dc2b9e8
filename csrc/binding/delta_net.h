// Gated DeltaNet.
#pragma once

#include "binding/tensor.h"
#include "delta_net/delta_net.h"

namespace capy::binding {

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
