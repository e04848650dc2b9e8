// The ops that turn logits into tokens.
#pragma once

#include "binding/tensor.h"
#include "sampling/sampling.h"

namespace capy::binding {

inline void bind_sampling(py::module_& m) {
  bind_class(
      m, "Draws",
      [](Tensor rules, Tensor counts, Tensor spans, Tensor tokens, int first_column, int columns) {
        const int sequences = spans.size(0);
        tokens.check(first_column + columns <= tokens.size(1), "has too few columns");
        return Draws{rules.rows<const float>({kAny, kRuleFloats}),
                     counts.rows<const int>({rules.size(0), kAny}),
                     spans_of(spans),
                     sequences,
                     tokens.rows<int>({sequences, kAny}),
                     first_column,
                     columns};
      },
      "rules", "counts", "spans", "tokens", "first_column", "columns");

  bind(
      m, "count_outputs",
      [](Tensor counts, Tensor spans, Tensor tokens, Stream stream) {
        count_outputs(counts.rows<int>({kAny, kAny}), spans_of(spans),
                      tokens.rows<const int>({spans.size(0), kAny}), spans.size(0), tokens.size(1),
                      stream);
      },
      "counts", "spans", "tokens", "stream");

  bind(
      m, "top_candidates",
      [](Tensor logits, Tensor ids, int token_count, const Draws& draws, int raw_top_k,
         Tensor slices, Tensor out, Stream stream) {
        const int rows = draws.rows(), width = logits.size(1);
        top_candidates(logits.rows<const float>({rows, width}), ids.ptr<const int>({width}), width,
                       token_count, draws, raw_top_k,
                       slices.ptr<i64>({rows, ceil_div(width, kSliceLogits), kCandidates}),
                       out.ptr<i64>({rows, kCandidates}), stream);
      },
      "logits", "ids", "token_count", "draws", "raw_top_k", "slices", "out", "stream");

  bind(
      m, "pick",
      [](Tensor candidates, const Draws& draws, Tensor out, Stream stream) {
        pick(candidates.ptr<const i64>({kAny, draws.rows(), kCandidates}), candidates.size(0),
             draws, out.rows<int>({draws.sequences, draws.columns}), stream);
      },
      "candidates", "draws", "out", "stream");

  bind(
      m, "select_drafts",
      [](Tensor candidates, Tensor hidden, Tensor predecessor, Tensor successor, int top_k,
         const Draws& draws, Stream stream) {
        const Shape book = {predecessor.size(0), hidden.size(2)};
        select_drafts(candidates.ptr<const i64>({kAny, draws.rows(), kCandidates}),
                      candidates.size(0), hidden.parts(draws.rows()),
                      predecessor.ptr<const bf16>(book), successor.ptr<const bf16>(book), top_k,
                      draws, stream);
      },
      "candidates", "hidden", "predecessor", "successor", "top_k", "draws", "stream");
}

}  // namespace capy::binding
