// Contracts are in `ops/sampling.py` and `ops/block_draft.py`.
#pragma once

#include "common/views.h"

namespace capy {

constexpr int kCandidates = 64;
constexpr int kSliceLogits = 4096;
constexpr int kRuleFloats = 8;

struct Draws {
  Rows<const float> rules;
  Rows<const int> counts;
  Ptr<const Span> spans;
  int sequences;
  Rows<int> tokens;
  int first_column, columns;

  int rows() const { return sequences * columns; }
};

void count_outputs(Rows<int> counts, Ptr<const Span> spans, Rows<const int> tokens, int sequences,
                   int width, Stream stream);
void top_candidates(Rows<const float> logits, Ptr<const int> ids, int width, int token_count,
                    const Draws& draws, int raw_top_k, Ptr<i64> slices, Ptr<i64> out,
                    Stream stream);
void pick(Ptr<const i64> candidates, int ranks, const Draws& draws, Rows<int> out, Stream stream);
void select_drafts(Ptr<const i64> candidates, int ranks, Parts hidden, Ptr<const bf16> predecessor,
                   Ptr<const bf16> successor, int top_k, const Draws& draws, Stream stream);

}  // namespace capy
