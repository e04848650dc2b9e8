// Each row's best tokens: first within slices of the vocabulary, then among the slices' winners.
#include "common/launch.cuh"
#include "sampling/draw.cuh"

namespace capy {
namespace {

constexpr int kThreads = 256, kPerThread = 16, kSliceLogits = kThreads * kPerThread;

// The place of `all[index]` if they were sorted, the largest first.
__device__ __forceinline__ int rank_of(const Candidate* all, int count, int index) {
  const Candidate own = all[index];
  int rank = 0;
#pragma unroll 8
  for (int i = 0; i < count; ++i) rank += all[i] > own - (i < index);
  return rank;
}

// Writes the block's `count` largest, in order. They are all with the `count` threads whose own
// best are largest, and none is below the last of those, which leaves few to be ranked.
__device__ __forceinline__ void write_best(Candidate (&own)[kPerThread], int count,
                                           Candidate* out) {
  __shared__ __align__(16) Candidate bests[kThreads], finalists[kCandidates * kPerThread];
  __shared__ Candidate least;
  __shared__ int finalist_count;
  Candidate best = kNoCandidate;
#pragma unroll
  for (const Candidate c : own) best = c > best ? c : best;
  bests[threadIdx.x] = best;
  if (threadIdx.x == 0) least = kNoCandidate + 1, finalist_count = 0;
  __syncthreads();
  const int rank = best == kNoCandidate ? kThreads : rank_of(bests, kThreads, threadIdx.x);
  if (rank == count - 1) least = best;
  __syncthreads();
  if (rank < count) {
#pragma unroll
    for (const Candidate c : own) {
      if (c >= least) finalists[atomicAdd(&finalist_count, 1)] = c;
    }
  }
  __syncthreads();
  for (int i = threadIdx.x; i < max(count, finalist_count); i += kThreads) {
    const bool real = i < finalist_count;
    const int place = real ? rank_of(finalists, finalist_count, i) : i;
    if (place < count) out[place] = real ? finalists[i] : kNoCandidate;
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
      counts[i] = draws.counts[draw.slot][min(id[i], token_count - 1)];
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
    // The threads of a slice take turns, so that each gets one of its best.
    constexpr int kSharers = kCandidates / kPerThread;
    const int slice = threadIdx.x / kSharers, place = i * kSharers + threadIdx.x % kSharers;
    own[i] = slice < slice_count && place < count
                 ? slices[(row * slice_count + slice) * kCandidates + place]
                 : kNoCandidate;
  }
  out += row * kCandidates;
  if (threadIdx.x >= count && threadIdx.x < kCandidates) out[threadIdx.x] = kNoCandidate;
  write_best(own, count, out);
}

__global__ void count_outputs_kernel(Rows<int> counts, const Span* spans, Rows<const int> tokens) {
  release_and_await();
  const int token = tokens[blockIdx.x][threadIdx.x];
  if (token >= 0) atomicAdd(&counts[spans[blockIdx.x].slot][token], 1);
}

}  // namespace

void count_outputs(Rows<int> counts, Ptr<const Span> spans, Rows<const int> tokens, int sequences,
                   int width, Stream stream) {
  launch(count_outputs_kernel, sequences, width, 0, stream, counts, spans, tokens);
}

void top_candidates(Rows<const float> logits, Ptr<const int> ids, int width, int token_count,
                    const Draws& draws, int raw_top_k, Ptr<i64> slices, Ptr<i64> out,
                    Stream stream) {
  const int rows = draws.sequences * draws.columns, slice_count = ceil_div(width, kSliceLogits);
  require(slice_count * kCandidates <= kSliceLogits,
          "top_candidates: a rank holds at most 262144 tokens");
  launch(slice_kernel, dim3(slice_count, rows), kThreads, 0, stream, logits, ids, width,
         token_count, draws, raw_top_k, slices);
  launch(winners_kernel, rows, kThreads, 0, stream, slices, slice_count, draws, raw_top_k, out);
}

}  // namespace capy
