// Each row's best tokens: first within slices of the vocabulary, then among the slices' winners.
#include "common/launch.cuh"
#include "sampling/draw.cuh"

namespace capy {
namespace {

constexpr int kThreads = 256, kPerThread = kSliceLogits / kThreads;

// Writes the block's `count` largest, one after another. `count` is small: 1 if greedy, often 20.
__device__ __forceinline__ void write_best(Candidate (&own)[kPerThread], int count,
                                           Candidate* out) {
  constexpr int kWarps = kThreads / 32;
  __shared__ Candidate bests[2][kWarps];
  Candidate best = kNoCandidate, taken = INT64_MAX;
  for (int n = 0; n < count; ++n) {
    if (n == 0 || best == taken) {
      best = kNoCandidate;
#pragma unroll
      for (const Candidate c : own) best = c < taken && c > best ? c : best;
    }
    const Candidate of_warp = warp_best(best);
    if (threadIdx.x % 32 == 0) bests[n % 2][threadIdx.x / 32] = of_warp;
    __syncthreads();
    taken = warp_best(bests[n % 2][threadIdx.x % kWarps]);
    if (threadIdx.x == 0) out[n] = taken;
  }
}

__global__ void __launch_bounds__(kThreads)
    slice_kernel(Rows<const float> logits, const int* ids, int width, int token_count, Draws draws,
                 int raw_top_k, Candidate* slices) {
  release_next_kernel();
  const int row = blockIdx.y, first = blockIdx.x * kSliceLogits + threadIdx.x;
  const Draw draw(draws, row);
  const Rule& rule = draw.rule;
  int id[kPerThread], counts[kPerThread] = {};
#pragma unroll
  for (int i = 0; i < kPerThread; ++i)
    id[i] = first + i * kThreads < width ? ids[first + i * kThreads] : token_count;
  await_previous_kernel();

  float values[kPerThread];
#pragma unroll
  for (int i = 0; i < kPerThread; ++i)
    values[i] = logits[row][min(first + i * kThreads, width - 1)];
  if (!raw_top_k && (rule.presence_penalty || rule.frequency_penalty)) {
#pragma unroll
    for (int i = 0; i < kPerThread; ++i)
      counts[i] = draws.counts[draw.seq_id][min(id[i], token_count - 1)];
    for (int column = 1; column <= draw.column; ++column) {
      const int draft = draws.tokens[draw.sequence][column];
#pragma unroll
      for (int i = 0; i < kPerThread; ++i) counts[i] += id[i] == draft;
    }
  }
  Candidate own[kPerThread];
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) {
    const float penalty =
        counts[i] ? rule.presence_penalty + __fmul_rn(rule.frequency_penalty, counts[i]) : 0;
    own[i] = id[i] < token_count ? candidate(values[i] - penalty, id[i]) : kNoCandidate;
  }
  write_best(own, raw_top_k ? raw_top_k : int(rule.top_k),
             slices + (row * gridDim.x + blockIdx.x) * kCandidates);
}

__global__ void __launch_bounds__(kThreads)
    winners_kernel(const Candidate* slices, int slice_count, Draws draws, int raw_top_k,
                   Candidate* out) {
  release_next_kernel();
  const int row = blockIdx.x, count = raw_top_k ? raw_top_k : int(Draw(draws, row).rule.top_k);
  await_previous_kernel();
  Candidate own[kPerThread];
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) {
    const int entry = i * kThreads + threadIdx.x, slice = entry / kCandidates;
    own[i] = slice < slice_count && entry % kCandidates < count
                 ? slices[row * slice_count * kCandidates + entry]
                 : kNoCandidate;
  }
  out += row * kCandidates;
  if (threadIdx.x >= count && threadIdx.x < kCandidates) out[threadIdx.x] = kNoCandidate;
  write_best(own, count, out);
}

__global__ void count_outputs_kernel(Rows<int> counts, const Span* spans, Rows<const int> tokens) {
  release_and_await();
  const int token = tokens[blockIdx.x][threadIdx.x];
  if (token >= 0) atomicAdd(&counts[spans[blockIdx.x].seq_id][token], 1);
}

}  // namespace

void count_outputs(Rows<int> counts, Ptr<const Span> spans, Rows<const int> tokens, int sequences,
                   int width, Stream stream) {
  launch(count_outputs_kernel, sequences, width, 0, stream, counts, spans, tokens);
}

void top_candidates(Rows<const float> logits, Ptr<const int> ids, int width, int token_count,
                    const Draws& draws, int raw_top_k, Ptr<i64> slices, Ptr<i64> out,
                    Stream stream) {
  const int rows = draws.rows(), slice_count = ceil_div(width, kSliceLogits);
  require(slice_count * kCandidates <= kSliceLogits,
          "top_candidates: a rank holds at most 262144 tokens");
  launch(slice_kernel, dim3(slice_count, rows), kThreads, 0, stream, logits, ids, width,
         token_count, draws, raw_top_k, slices);
  launch(winners_kernel, rows, kThreads, 0, stream, slices, slice_count, draws, raw_top_k, out);
}

}  // namespace capy
