// The draw among the ranks' candidates, and DFlash2's walk over them.
#include "common/launch.cuh"
#include "sampling/draw.cuh"

namespace capy {
namespace {

constexpr int kAll = 2 * kCandidates;
constexpr int kSelectThreads = 512, kMostSelectorRank = 1024;

// Sorts a row's candidates of every rank into `sorted`, best first; ends with a barrier.
__device__ void merge(const Candidate* candidates, int ranks, int rows, int row,
                      Candidate (&sorted)[kAll]) {
  __shared__ Candidate lists[kAll];
  const int i = threadIdx.x, rank = i / kCandidates;
  const Candidate own =
      rank < ranks ? candidates[(rank * rows + row) * kCandidates + i % kCandidates] : kNoCandidate;
  if (i < kAll) lists[i] = own;
  __syncthreads();
  if (i < kAll) {
    // Each list is sorted already, so a place is one's own plus a search of the other list.
    const Candidate* other = lists + (1 - rank) * kCandidates;
    int low = 0, high = kCandidates;
    while (low < high) {
      const int middle = (low + high) / 2;
      const bool ahead = other[middle] > own || (rank && other[middle] == own);
      ahead ? low = middle + 1 : high = middle;
    }
    sorted[i % kCandidates + low] = own;
  }
  __syncthreads();
}

__global__ void __launch_bounds__(kAll)
    pick_kernel(const Candidate* candidates, int ranks, Draws draws, Rows<int> out) {
  __shared__ Candidate sorted[kAll], winners[kAll / 32];
  __shared__ float weights[kAll];
  release_next_kernel();
  const Draw draw(draws, blockIdx.x);
  const Rule& rule = draw.rule;
  await_previous_kernel();
  int& token = out[draw.sequence][draw.column - draws.first_column];
  const bool unfilled = token < 0;
  merge(candidates, ranks, gridDim.x, blockIdx.x, sorted);

  const int i = threadIdx.x, top_k = rule.top_k;
  int chosen = 0;
  if (rule.temperature) {
    const float scaled = (logit_of(sorted[i]) - logit_of(sorted[0])) / rule.temperature;
    const float weight = i < top_k && sorted[i] != kNoCandidate ? expf(scaled) : 0;
    weights[i] = weight >= rule.min_p ? weight : 0;
    __syncthreads();
    float before = 0, total = 0;
    for (int j = 0; j < top_k; ++j) {
      if (j == i) before = total;
      total += weights[j];
    }
    const bool kept =
        i == 0 || (weights[i] > 0 && (rule.top_p >= 1 || before < rule.top_p * total));
    const Candidate best = warp_best(
        kept ? candidate(scaled + rule.noise(id_of(sorted[i]), draw.position), i) : kNoCandidate);
    if (i % 32 == 0) winners[i / 32] = best;
    __syncthreads();
    chosen = id_of(max(winners[0], winners[1]));
  }
  if (i == 0 && unfilled) token = id_of(sorted[chosen]);
}

// A block to each sequence, a warp to each candidate.
__global__ void __launch_bounds__(kSelectThreads)
    select_kernel(const Candidate* candidates, int ranks, Parts hidden, const bf16* predecessor,
                  const bf16* successor, int top_k, Draws draws) {
  __shared__ Candidate sorted[kAll], scores[32];
  __shared__ float context[kMostSelectorRank];
  release_and_await();
  const int lane = threadIdx.x % 32, size = hidden.width;
  int* tokens = draws.tokens[blockIdx.x];
  int previous = tokens[draws.first_column];
  for (int row = blockIdx.x * draws.columns; row < (blockIdx.x + 1) * draws.columns; ++row) {
    const Draw draw(draws, row);
    const int host_draft = tokens[draw.column + 1];
    for (int r = threadIdx.x; r < size; r += kSelectThreads) {
      context[r] = float(predecessor[size_t(previous) * size + r]) * sum_one(hidden, row, r);
    }
    merge(candidates, ranks, hidden.tokens, row, sorted);
    for (int c = threadIdx.x / 32; c < top_k; c += kSelectThreads / 32) {
      const bool real = sorted[c] != kNoCandidate;
      const int id = real ? id_of(sorted[c]) : 0;
      float score = 0;
#pragma unroll 8
      for (int r = lane; r < size; r += 32)
        score += context[r] * float(successor[size_t(id) * size + r]);
      score = lane_sum(score) + logit_of(sorted[c]);
      if (draw.rule.temperature)
        score = score / draw.rule.temperature + draw.rule.noise(id, draw.position);
      if (lane == 0) scores[c] = real ? candidate(score, id) : kNoCandidate;
    }
    __syncthreads();
    const int best = id_of(warp_best(scores[lane % top_k]));
    previous = host_draft < 0 ? best : host_draft;
    if (threadIdx.x == 0) tokens[draw.column + 1] = previous;
  }
}

}  // namespace

void pick(Ptr<const i64> candidates, int ranks, const Draws& draws, Rows<int> out, Stream stream) {
  require(ranks <= 2, "pick: at most two ranks");
  launch(pick_kernel, draws.rows(), kAll, 0, stream, candidates, ranks, draws, out);
}

void select_drafts(Ptr<const i64> candidates, int ranks, Parts hidden, Ptr<const bf16> predecessor,
                   Ptr<const bf16> successor, int top_k, const Draws& draws, Stream stream) {
  require(ranks <= 2 && top_k <= 32 && hidden.few() && hidden.width <= kMostSelectorRank,
          "select_drafts: the selector is too large");
  launch(select_kernel, draws.sequences, kSelectThreads, 0, stream, candidates, ranks, hidden,
         predecessor, successor, top_k, draws);
}

}  // namespace capy
