// The draw among the ranks' candidates, and what log-probabilities need beside them.
#include "common/launch.cuh"
#include "sampling/draw.cuh"

namespace capy {
namespace {

constexpr int kScoreThreads = 1024;

__global__ void __launch_bounds__(kAllCandidates)
    pick_kernel(Candidates candidates, const __grid_constant__ Draws draws, Rows<int> out) {
  __shared__ Candidate sorted[kAllCandidates], winners[kAllCandidates / 32];
  __shared__ float weights[kAllCandidates];
  release_and_await();
  const Draw draw(draws, blockIdx.x);
  const Rule& rule = draw.rule;
  int& token = out[draw.sequence][draw.column - draws.first_column];
  const bool unfilled = token < 0;
  merge(candidates, blockIdx.x, sorted);

  const int i = threadIdx.x, top_k = min(rule.top_k, kCandidates);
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

// A block to each row. `tokens` is [2][rows].
__global__ void __launch_bounds__(kScoreThreads)
    scores_kernel(Logits logits, int first_id, const int* tokens, Candidate* candidates) {
  __shared__ float warp_sums[kScoreThreads / 32];
  release_and_await();
  Candidate* list = candidates + blockIdx.x * kCandidates;
  const float* row = logits.values[blockIdx.x];
  const float peak = logit_of(list[0]);
  const int width = min(logits.width, logits.token_count - first_id);
  float sum = 0;
#pragma unroll 16
  for (int i = threadIdx.x; i < width; i += kScoreThreads) sum += __expf(row[i] - peak);
  sum = lane_sum(sum);
  if (threadIdx.x % 32 == 0) warp_sums[threadIdx.x / 32] = sum;
  __syncthreads();
  sum = lane_sum(warp_sums[threadIdx.x % 32]);
  if (threadIdx.x == 0) list[kCandidates - 3] = candidate(sum ? peak + logf(sum) : -INFINITY, 0);
  if (threadIdx.x < 2) {
    const int column = tokens[threadIdx.x * gridDim.x + blockIdx.x] - first_id;
    list[kCandidates - 2 + threadIdx.x] =
        candidate(column >= 0 && column < width ? row[column] : -INFINITY, 0);
  }
}

}  // namespace

void pick(const Candidates& candidates, const Draws& draws, Rows<int> out, Stream stream) {
  launch(pick_kernel, draws.rows(), kAllCandidates, 0, stream, candidates, draws, out);
}

void add_scores(const Logits& logits, int first_id, Ptr<const int> tokens, int rows,
                Ptr<i64> candidates, Stream stream) {
  launch(scores_kernel, rows, kScoreThreads, 0, stream, logits, first_id, tokens, candidates);
}

}  // namespace capy
