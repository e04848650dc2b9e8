// Contracts are in `ops/sampling.py`, `ops/wide_sampling.py` and `ops/draft_tree.py`.
#pragma once

#include "common/views.h"

namespace capy {

constexpr int kCandidates = 64;
constexpr int kSliceLogits = 4096;
constexpr int kRuleWords = 12;
constexpr int kBins = 256;
constexpr int kLatticeWidth = 32;

struct SamplerState {
  Rows<const int> rules;
  Rows<const float> bias;
  Rows<int> last_seen, counts, outputs;
};

struct Draws {
  SamplerState state;
  Ptr<const Span> spans;
  int sequences;
  Rows<int> tokens;
  Rows<const u32> skipped;
  int first_column, columns;
  Ptr<const int> mask_numbers;
  Rows<const u32> masks;

  int rows() const { return sequences * columns; }
};

// One rank's logits, a row for each draw, and the token of each column.
struct Logits {
  Rows<const float> values;
  Ptr<const int> ids;
  int width, token_count;
};

// Every rank's candidates: [ranks][rows][kCandidates].
struct Candidates {
  Ptr<const i64> lists;
  int ranks, rows;
};

void count_outputs(const SamplerState& state, Ptr<const Span> spans, Rows<const int> tokens,
                   int sequences, int width, Stream stream);
void top_candidates(const Logits& logits, const Draws& draws, int least, bool raw,
                    Rows<float> adjusted, Ptr<i64> slices, Ptr<i64> out, Stream stream);
void pick(const Candidates& candidates, const Draws& draws, Rows<int> out, Stream stream);
void add_scores(const Logits& logits, int first_id, Ptr<const int> tokens, int rows,
                Ptr<i64> candidates, Stream stream);

// Where a row's search for the lowest logit that its filters keep has got to.
struct Search {
  i64 floor, prefix, missing;
};

void weigh_digits(const Logits& logits, const Draws& draws, const Candidates& best,
                  Ptr<const Search> searches, bool by_mass, int digit, Ptr<i64> bins,
                  Stream stream);
void choose_digit(Ptr<const i64> bins, int ranks, const Draws& draws, bool by_mass, int digit,
                  Ptr<Search> searches, Stream stream);
void best_with_noise(const Logits& logits, const Draws& draws, const Candidates& best,
                     Ptr<const Search> searches, Ptr<i64> out, Stream stream);
void pick_wide(const Candidates& winners, const Draws& draws, Rows<int> out, Stream stream);

struct Selector {
  Parts hidden;
  Ptr<const bf16> predecessor, successor;
};

struct Lattice {
  Ptr<int> tokens;     // [sequences][depth][kLatticeWidth]
  Ptr<float> chances;  // [sequences][depth][kLatticeWidth + 1][kLatticeWidth]
  int depth;
};

struct Offers {
  Rows<const int> tokens, parents;
  Rows<const float> chances;
  int count;
};

void score_lattice(const Candidates& candidates, int width, const Selector& selector,
                   int token_count, const Draws& draws, const Lattice& out, Stream stream);
void grow_tree(const Lattice& lattice, Ptr<const int> depths, const Offers& offers, bool branches,
               Ptr<const Span> spans, int sequences, Rows<int> tokens, Rows<u32> skipped,
               Stream stream);

}  // namespace capy
