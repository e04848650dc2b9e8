// The ops that turn logits into tokens and drafts.
#pragma once

#include "binding/tensor.h"
#include "sampling/sampling.h"

namespace capy::binding {

inline Logits logits_of(const Tensor& values, const Tensor& ids, int token_count, int rows) {
  const int width = values.size(1);
  return {values.rows<const float>({rows, width}), ids.ptr<const int>({width}), width, token_count};
}

inline Candidates candidates_of(const Tensor& lists, int rows) {
  lists.check(lists.size(0) <= 2, "must come from at most two ranks");
  return {lists.ptr<const i64>({kAny, rows, kCandidates}), int(lists.size(0)), rows};
}

template <class T>
Ptr<T> searches_of(const Tensor& searches, int rows) {
  return {reinterpret_cast<T*>(searches.ptr<i64>({rows, sizeof(Search) / sizeof(i64)}).data)};
}

inline void bind_draws(py::module_& m) {
  bind_class(
      m, "SamplerState",
      [](Tensor rules, Tensor bias, Tensor last_seen, Tensor counts, Tensor outputs) {
        const Shape table = {rules.size(0), bias.size(1)};
        return SamplerState{rules.rows<const int>({kAny, kRuleWords}),
                            bias.rows<const float>(table), last_seen.rows<int>(table),
                            counts.rows<int>(table), outputs.rows<int>({rules.size(0), kAny})};
      },
      "rules", "bias", "last_seen", "counts", "outputs");

  bind_class(
      m, "Draws",
      [](const SamplerState& state, Tensor spans, Tensor tokens, OptionalTensor skipped,
         int first_column, int columns, OptionalTensor mask_numbers, OptionalTensor masks) {
        const int sequences = spans.size(0);
        tokens.check(first_column + columns <= tokens.size(1), "has too few columns");
        return Draws{state,
                     spans_of(spans),
                     sequences,
                     tokens.rows<int>({sequences, kAny}),
                     skipped.rows<const u32>({sequences, kAny}),
                     first_column,
                     columns,
                     mask_numbers.ptr<const int>({sequences * columns}),
                     masks.rows<const u32>({kAny, kAny})};
      },
      "state", "spans", "tokens", "skipped", "first_column", "columns", "mask_numbers", "masks");

  bind(
      m, "count_outputs",
      [](const SamplerState& state, Tensor spans, Tensor tokens, Stream stream) {
        count_outputs(state, spans_of(spans), tokens.rows<const int>({spans.size(0), kAny}),
                      spans.size(0), tokens.size(1), stream);
      },
      "state", "spans", "tokens", "stream");

  bind(
      m, "top_candidates",
      [](Tensor logits, Tensor ids, int token_count, const Draws& draws, int least, bool raw,
         OptionalTensor adjusted, Tensor slices, Tensor out, Stream stream) {
        const int rows = draws.rows(), width = logits.size(1);
        top_candidates(logits_of(logits, ids, token_count, rows), draws, least, raw,
                       adjusted.rows<float>({rows, width}),
                       slices.ptr<i64>({rows, ceil_div(width, kSliceLogits), kCandidates}),
                       out.ptr<i64>({rows, kCandidates}), stream);
      },
      "logits", "ids", "token_count", "draws", "least", "raw", "adjusted", "slices", "out",
      "stream");

  bind(
      m, "pick",
      [](Tensor candidates, const Draws& draws, Tensor out, Stream stream) {
        pick(candidates_of(candidates, draws.rows()), draws,
             out.rows<int>({draws.sequences, draws.columns}), stream);
      },
      "candidates", "draws", "out", "stream");

  bind(
      m, "add_scores",
      [](Tensor logits, Tensor ids, int token_count, int first_id, Tensor tokens, Tensor candidates,
         Stream stream) {
        const int rows = logits.size(0);
        add_scores(logits_of(logits, ids, token_count, rows), first_id,
                   tokens.ptr<const int>({2, rows}), rows, candidates.ptr<i64>({rows, kCandidates}),
                   stream);
      },
      "logits", "ids", "token_count", "first_id", "tokens", "candidates", "stream");
}

inline void bind_wide_draws(py::module_& m) {
  bind(
      m, "weigh_digits",
      [](Tensor logits, Tensor ids, const Draws& draws, Tensor best, Tensor searches, bool by_mass,
         int digit, Tensor bins, Stream stream) {
        const int rows = draws.rows();
        weigh_digits(logits_of(logits, ids, 0, rows), draws, candidates_of(best, rows),
                     searches_of<const Search>(searches, rows), by_mass, digit,
                     bins.ptr<i64>({rows, kBins}), stream);
      },
      "logits", "ids", "draws", "best", "searches", "by_mass", "digit", "bins", "stream");

  bind(
      m, "choose_digit",
      [](Tensor bins, const Draws& draws, bool by_mass, int digit, Tensor searches, Stream stream) {
        choose_digit(bins.ptr<const i64>({kAny, draws.rows(), kBins}), bins.size(0), draws, by_mass,
                     digit, searches_of<Search>(searches, draws.rows()), stream);
      },
      "bins", "draws", "by_mass", "digit", "searches", "stream");

  bind(
      m, "best_with_noise",
      [](Tensor logits, Tensor ids, const Draws& draws, Tensor best, Tensor searches, Tensor out,
         Stream stream) {
        const int rows = draws.rows();
        best_with_noise(logits_of(logits, ids, 0, rows), draws, candidates_of(best, rows),
                        searches_of<const Search>(searches, rows),
                        out.ptr<i64>({rows, kCandidates}), stream);
      },
      "logits", "ids", "draws", "best", "searches", "out", "stream");

  bind(
      m, "pick_wide",
      [](Tensor winners, const Draws& draws, Tensor out, Stream stream) {
        pick_wide(candidates_of(winners, draws.rows()), draws,
                  out.rows<int>({draws.sequences, draws.columns}), stream);
      },
      "winners", "draws", "out", "stream");
}

inline void bind_draft_trees(py::module_& m) {
  bind_class(
      m, "Lattice",
      [](Tensor tokens, Tensor chances) {
        const i64 sequences = tokens.size(0), depth = tokens.size(1);
        return Lattice{tokens.ptr<int>({sequences, depth, kLatticeWidth}),
                       chances.ptr<float>({sequences, depth, kLatticeWidth + 1, kLatticeWidth}),
                       int(depth)};
      },
      "tokens", "chances");

  bind(
      m, "score_lattice",
      [](Tensor candidates, int width, OptionalTensor hidden, OptionalTensor predecessor,
         OptionalTensor successor, int token_count, const Draws& draws, const Lattice& out,
         Stream stream) {
        const Parts context = hidden ? hidden.parts(draws.rows()) : Parts{};
        const Selector selector{context, predecessor.ptr<const bf16>({kAny, context.width}),
                                successor.ptr<const bf16>({kAny, context.width})};
        score_lattice(candidates_of(candidates, draws.rows()), width, selector, token_count, draws,
                      out, stream);
      },
      "candidates", "width", "hidden", "predecessor", "successor", "token_count", "draws", "out",
      "stream");

  bind(
      m, "grow_tree",
      [](const Lattice& lattice, Tensor depths, Tensor offered_tokens, Tensor offered_parents,
         Tensor offered_chances, bool branches, Tensor spans, Tensor tokens, Tensor skipped,
         Stream stream) {
        const int sequences = spans.size(0), count = offered_tokens.size(1);
        const Shape shape = {sequences, count};
        const Offers offers{offered_tokens.rows<const int>(shape),
                            offered_parents.rows<const int>(shape),
                            offered_chances.rows<const float>(shape), count};
        grow_tree(lattice, depths.ptr<const int>({sequences}), offers, branches, spans_of(spans),
                  sequences, tokens.rows<int>({sequences, kAny}),
                  skipped.rows<u32>({sequences, kAny}), stream);
      },
      "lattice", "depths", "offered_tokens", "offered_parents", "offered_chances", "branches",
      "spans", "tokens", "skipped", "stream");
}

inline void bind_sampling(py::module_& m) {
  bind_draws(m);
  bind_wide_draws(m);
  bind_draft_trees(m);
}

}  // namespace capy::binding
