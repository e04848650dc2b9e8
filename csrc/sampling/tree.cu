// From a drafter's candidates to a tree of drafts; see `ops/draft_tree.py`.
#include "common/launch.cuh"
#include "sampling/draw.cuh"

namespace capy {
namespace {

constexpr int kLatticeWarps = 17, kStranger = kLatticeWidth;
constexpr float kSpread = 0.6f, kFilteredOut = 2, kCoverage = 0.97f, kDetour = 0.5f;
constexpr float kOfferBoost = 0.3f, kOfferFloor = 0.03f;

static_assert(kLatticeWidth == 32, "a lane holds each candidate");

// Each lane's chance of being the target's draw, from its score. Absent candidates have -inf.
__device__ float chance_of(float score, int id, const Draw& draw) {
  const Rule& rule = draw.rule;
  float value = score;
  if (rule.temperature) {
    const float weight = __expf((score - lane_max(score)) / rule.temperature);
    float mass_above = 0;
    int count_above = 0;
    for (int lane = 0; lane < 32; ++lane) {
      const float other = __shfl_sync(kAllLanes, weight, lane);
      if (other > weight) mass_above += other, ++count_above;
    }
    const float total = lane_sum(weight);
    const bool kept = count_above < rule.top_k && weight >= rule.min_p &&
                      (!count_above || rule.top_p >= 1 || mass_above < rule.top_p * total);
    value += rule.temperature * rule.noise(id, draw.position) - (kept ? 0 : kFilteredOut);
  }
  const float weight = __expf((value - lane_max(value)) / kSpread);
  return fmaxf(kCoverage * weight / lane_sum(weight), 0);  // and not NaN
}

// What following `previous` adds to the score of each lane's candidate.
__device__ float pair_score(const Selector& selector, int row, int previous, int id, int width) {
  const int lane = threadIdx.x % 32, size = selector.hidden.width;
  float own = 0;
  for (int first = 0; first < size; first += 8 * 32) {
    const int column = min(first + 8 * lane, size - 8);
    const Eight context = Eight::load(selector.predecessor + size_t(previous) * size + column) *
                          sum_eight(selector.hidden, row, column) * float(first + 8 * lane < size);
#pragma unroll 8
    for (int c = 0; c < width; ++c) {
      const size_t token = __shfl_sync(kAllLanes, id, c);
      const float sum =
          lane_sum(context.dot(Eight::load(selector.successor + token * size + column)));
      if (c == lane) own += sum;
    }
  }
  return own;
}

// A block to each depth of each sequence, a warp to each token that may come before.
__global__ void __launch_bounds__(32 * kLatticeWarps, 1)
    lattice_kernel(Candidates candidates, int width, Selector selector, int token_count,
                   const __grid_constant__ Draws draws, Lattice out) {
  __shared__ Candidate sorted[kAllCandidates], earlier[kAllCandidates];
  release_and_await();
  const int row = blockIdx.x, lane = threadIdx.x % 32;
  const Draw draw(draws, row);
  merge(candidates, row, sorted);
  merge(candidates, row - (draw.column > 0), earlier);
  const bool real = lane < width && id_of(sorted[lane]) < token_count;
  const int id = real ? id_of(sorted[lane]) : 0;
  if (threadIdx.x < 32) out.tokens[row * kLatticeWidth + lane] = real ? id : -1;

  // The token that the drafter was given at this depth, if any. At depth 0 it is the anchor.
  const int input = draws.tokens[draw.sequence][draw.column];
  for (int turn = threadIdx.x / 32; turn <= width; turn += kLatticeWarps) {
    const bool known = turn < width && draw.column;
    const int previous = known ? id_of(earlier[turn]) : draw.column ? -1 : input;
    const bool pairs = selector.successor && u32(previous) < token_count;
    const float pair = pairs ? pair_score(selector, row, previous, id, width) : 0;
    const bool expected =
        selector.successor ? pairs : previous >= 0 && (input < 0 || previous == input);
    const float chance = chance_of(real ? logit_of(sorted[lane]) + pair : -INFINITY, id, draw);
    const int before = turn < width ? turn : kStranger;
    out.chances[(row * (kLatticeWidth + 1) + before) * kLatticeWidth + lane] =
        chance * (expected ? 1 : kDetour);
  }
}

struct Node {
  int token, parent, depth, size, column;
  u32 ancestors;  // by column, with its own
};

// A warp to each sequence. A lane follows one candidate of each node's next depth, and one offer.
__global__ void __launch_bounds__(32)
    grow_kernel(Lattice lattice, const int* depths, Offers offers, bool branches, const Span* spans,
                Rows<int> tokens, Rows<u32> skipped) {
  __shared__ Node nodes[kMostTreeColumns];
  __shared__ float frontier[kMostTreeColumns][32];  // The chance of each path, or -1.
  release_and_await();
  const int sequence = blockIdx.x, lane = threadIdx.x;
  const int deepest = depths[sequence], count = spans[sequence].count;
  if (!deepest) return;
  const bool offers_one = branches && lane && lane < offers.count;
  const int offered = offers_one ? offers.tokens[sequence][lane] : -1;
  const int offer_parent = offered >= 0 ? offers.parents[sequence][lane] : -2;
  const float offer_chance = offered >= 0 ? offers.chances[sequence][lane] : 0;
  const float odds = offer_chance / (1 - offer_chance);
  const auto first_of = [&](int depth) { return sequence * lattice.depth + depth; };

  float chance = 1, offer_path = -1;
  int depth = 0, before = kStranger, offer = 0, offer_node = -1;
  if (lane == 0) nodes[0] = {tokens[sequence][0], -1, 0, 1, 0, 1};
  for (int node = 0; node + 1 < count; ++node) {
    const bool inside = depth < deepest;
    const int token = inside ? lattice.tokens[first_of(depth) * kLatticeWidth + lane] : -1;
    float weight =
        token < 0
            ? 0
            : lattice
                  .chances[(first_of(depth) * (kLatticeWidth + 1) + before) * kLatticeWidth + lane];
    // An offer lifts the candidate that it agrees with, or else stands alone.
    float lifted = 0, alone = -1;
    if (offer_parent == offer) offer_node = node;
    for (u32 rest = __ballot_sync(kAllLanes, offer_parent == offer); rest; rest &= rest - 1) {
      const int other = __ffs(rest) - 1;
      const bool agrees = __shfl_sync(kAllLanes, offered, other) == token;
      const float other_odds = __shfl_sync(kAllLanes, odds, other);
      if (agrees) lifted = (kOfferBoost * weight + kOfferFloor) * other_odds;
      if (!__any_sync(kAllLanes, agrees) && lane == other)
        alone = (inside ? kOfferFloor : 1) * odds;
    }
    const float scale = chance / (1 + lane_sum(lifted + fmaxf(alone, 0)));
    frontier[node][lane] = token < 0 ? -1 : scale * (weight + lifted);
    if (alone >= 0) offer_path = scale * alone;

    // Each choice is named by its parent and lane, with an offer's lanes after the candidates'.
    Candidate best = candidate(offer_path, 64 * max(offer_node, 0) + 32 + lane);
    for (int other = branches ? 0 : node; other <= node; ++other)
      best = max(best, candidate(frontier[other][lane], 64 * other + lane));
    best = warp_best(best);
    const int parent = id_of(best) / 64, chosen = id_of(best) % 32;
    const bool is_offer = id_of(best) & 32;
    __syncwarp();
    depth = nodes[parent].depth + 1, chance = fmaxf(logit_of(best), 0);
    before = is_offer ? kStranger : chosen;
    int next = __shfl_sync(kAllLanes, offered, chosen);
    if (logit_of(best) < 0) {
      next = -1, before = kStranger;  // Nothing is left to draft.
    } else if (!is_offer) {
      next = lattice.tokens[first_of(depth - 1) * kLatticeWidth + chosen];
    }
    if (lane == chosen) (is_offer ? offer_path : frontier[parent][lane]) = -1;
    offer = __ffs(__ballot_sync(kAllLanes, offer_node == parent && offered == next)) - 1;
    if (lane == 0) nodes[node + 1] = {next, parent, depth, 1};
  }

  // Depth first, with each node's likeliest child last. `size` shrinks as children take their room.
  if (lane) return;
  for (int node = count - 1; node; --node) nodes[nodes[node].parent].size += nodes[node].size;
  for (int index = 1; index < count; ++index) {
    Node &node = nodes[index], &parent = nodes[node.parent];
    parent.size -= node.size;
    node.column = parent.column + parent.size, node.ancestors = parent.ancestors | 1 << node.column;
    tokens[sequence][node.column] = node.token;
    skipped[sequence][node.column] = ~node.ancestors & (1 << node.column) - 1;
  }
}

}  // namespace

void score_lattice(const Candidates& candidates, int width, const Selector& selector,
                   int token_count, const Draws& draws, const Lattice& out, Stream stream) {
  require(width <= kLatticeWidth && selector.hidden.width % 8 == 0,
          "score_lattice: too many candidates, or a selector whose rank is no multiple of 8");
  launch(lattice_kernel, draws.rows(), 32 * kLatticeWarps, 0, stream, candidates, width, selector,
         token_count, draws, out);
}

void grow_tree(const Lattice& lattice, Ptr<const int> depths, const Offers& offers, bool branches,
               Ptr<const Span> spans, int sequences, Rows<int> tokens, Rows<u32> skipped,
               Stream stream) {
  launch(grow_kernel, sequences, 32, 0, stream, lattice, depths, offers, branches, spans, tokens,
         skipped);
}

}  // namespace capy
