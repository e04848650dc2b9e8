// Gated DeltaNet.
#pragma once

#include "binding/factors.h"
#include "binding/rounding.h"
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
        const i64 rows = matrix.size(0), heads = matrix.size(1);
        history.check(history.size(1) >= kTaps, "is too short");
        return DeltaState{matrix.rows<u8>({rows, heads, kDeltaDim, kDeltaDim * (is_half ? 2 : 4)}),
                          is_half,
                          history.rows<bf16>({rows, kAny, kAny}),
                          int(history.size(1)),
                          records.rows<float>({kAny, kAny, heads, kRecordFloats}),
                          int(records.size(1))};
      },
      "matrix", "is_half", "history", "records");

  bind(
      m, "delta_round",
      [](Tensor x, Tensor projected, const DeltaRule& rule, const DeltaState& state, Tensor spans,
         OptionalTensor skipped, int width, Tensor out, int sms, Stream stream) {
        const i64 sequences = spans.size(0), tokens = sequences * width,
                  values = rule.value_heads * kDeltaDim;
        delta_round(x.activations<const bf16>(tokens, rule.hidden),
                    projected.rows<const bf16>({tokens, rule.channels() + values}), rule, state,
                    spans_of(spans), skipped.rows<const u32>({sequences, width}), sequences, width,
                    out.activations<bf16>(tokens, values), sms, stream);
      },
      "x", "projected", "rule", "state", "spans", "skipped", "width", "out", "sms", "stream");

  bind(m, "delta_prefill_bytes", delta_prefill_bytes, "rule", "blocks");

  bind(
      m, "delta_prefill",
      [](Tensor x, Tensor projected, const Factors* factors, const DeltaRule& rule,
         const DeltaState& state, Tensor spans, Tensor blocks, bool is_short, Tensor scratch,
         Tensor out, const Rounded* rounded, Stream stream) {
        const i64 tokens = x.size(0), values = rule.value_heads * kDeltaDim, count = blocks.size(0);
        if (rounded) require_operand(*rounded, rounded->rounding, tokens, values);
        delta_prefill(x.ptr<const bf16>({tokens, rule.hidden}),
                      projected.rows<const bf16>({tokens, rule.channels() + values}),
                      factors_for(factors, tokens, rule.channels() + values), rule, state,
                      spans_of(spans), spans.size(0),
                      blocks.ptr<const DeltaBlock>({count, sizeof(DeltaBlock) / sizeof(int)}),
                      count, tokens, is_short, scratch.flat<u8>(delta_prefill_bytes(rule, count)),
                      out.ptr<bf16>({tokens, values}), rounded, stream);
      },
      "x", "projected", "factors", "rule", "state", "spans", "blocks", "is_short", "scratch", "out",
      "rounded", "stream");
}

}  // namespace capy::binding
