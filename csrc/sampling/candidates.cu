// Each row's best tokens: first within slices of the vocabulary, then among the slices' winners.
#include "common/launch.cuh"
#include "sampling/draw.cuh"

namespace capy {
namespace {

constexpr int kThreads = 256, kPerThread = kSliceLogits / kThreads;

struct Ranking {
  Logits logits;
  Draws draws;
  int least;
  bool raw;
  Rows<float> adjusted;
  Candidate* slices;

  // Where the adjusted logits are kept, a wide rule draws from those, and needs only their peak.
  __device__ int count(const Rule& rule) const {
    if (raw) return least;
    return max(least, adjusted.data && rule.is_wide() ? 1 : min(rule.top_k, kCandidates));
  }
};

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

// The tables hold all tokens up to the anchor. The drafts before this column join them here, and
// push as many tokens out of the window.
__device__ __forceinline__ void penalise(const Draws& draws, const Draw& draw,
                                         const int (&id)[kPerThread], float (&values)[kPerThread]) {
  const Rule& rule = draw.rule;
  const int first_seen = max(0, draw.position - rule.window);
  int counts[kPerThread];
  u32 seen = 0;
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) {
    counts[i] = draws.state.counts[draw.seq_id][id[i]];
    if (rule.repetition_penalty != 1)
      seen |= (draws.state.last_seen[draw.seq_id][id[i]] > first_seen) << i;
  }
  for (int at = max(first_seen, draw.start + 1); at < draw.position; ++at) {
    const int draft = draws.tokens[draw.sequence][column_at(at - draw.start, draw.skipped)];
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) counts[i] += id[i] == draft, seen |= (id[i] == draft) << i;
  }
  const int first_counted = max(rule.prompt_length, draw.start + 1 - rule.window);
  for (int at = first_counted; at < min(first_seen, draw.start + 1); ++at) {
    const int expired = draws.state.outputs[draw.seq_id][at];
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) counts[i] -= id[i] == expired;
  }
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) {
    float& value = values[i];
    if (seen >> i & 1)
      value = value > 0 ? value / rule.repetition_penalty : __fmul_rn(value, rule.repetition_penalty);
    if (counts[i]) value -= rule.presence_penalty + __fmul_rn(rule.frequency_penalty, counts[i]);
  }
}

__global__ void __launch_bounds__(kThreads) slice_kernel(const __grid_constant__ Ranking op) {
  release_next_kernel();
  const Logits& logits = op.logits;
  const Draws& draws = op.draws;
  const int row = blockIdx.y, first = blockIdx.x * kSliceLogits + threadIdx.x;
  const int mask_number = draws.mask_numbers && !op.raw ? draws.mask_numbers[row] : -1;
  int id[kPerThread];
  u32 allowed = 0;
  // A drafter's shortlist may have changed just before its product, which is early enough.
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) {
    const int column = first + i * kThreads;
    id[i] = column < logits.width ? logits.ids[column] : logits.token_count;
    allowed |= (id[i] < logits.token_count) << i;
    id[i] = min(id[i], logits.token_count - 1);
  }
  if (mask_number >= 0) {
#pragma unroll
    for (int i = 0; i < kPerThread; ++i)
      allowed &= ~((~draws.masks[mask_number][id[i] / 32] >> id[i] % 32 & 1) << i);
  }
  await_previous_kernel();

  const Draw draw(draws, row);
  float values[kPerThread];
#pragma unroll
  for (int i = 0; i < kPerThread; ++i)
    values[i] = logits.values[row][min(first + i * kThreads, logits.width - 1)];
  if (!op.raw && draw.rule.has_bias) {
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) values[i] += draws.state.bias[draw.seq_id][id[i]];
  }
  if (!op.raw && draw.rule.has_penalties()) penalise(draws, draw, id, values);
  Candidate own[kPerThread];
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) {
    const float value = allowed >> i & 1 ? values[i] : -INFINITY;
    own[i] = value == -INFINITY ? kNoCandidate : candidate(value, id[i]);
    if (op.adjusted.data && first + i * kThreads < logits.width)
      op.adjusted[row][first + i * kThreads] = value;
  }
  write_best(own, op.count(draw.rule), op.slices + (row * gridDim.x + blockIdx.x) * kCandidates);
}

__global__ void __launch_bounds__(kThreads)
    winners_kernel(const __grid_constant__ Ranking op, int slice_count, Candidate* out) {
  release_and_await();
  const int row = blockIdx.x, count = op.count(Draw(op.draws, row).rule);
  Candidate own[kPerThread];
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) {
    const int entry = i * kThreads + threadIdx.x, slice = entry / kCandidates;
    own[i] = slice < slice_count && entry % kCandidates < count
                 ? op.slices[row * slice_count * kCandidates + entry]
                 : kNoCandidate;
  }
  out += row * kCandidates;
  if (threadIdx.x >= count && threadIdx.x < kCandidates) out[threadIdx.x] = kNoCandidate;
  write_best(own, count, out);
}

// A block to each sequence, a thread to each new token. The last of them is the anchor.
__global__ void count_outputs_kernel(SamplerState state, const Span* spans, Rows<const int> tokens) {
  release_and_await();
  const Span span = spans[blockIdx.x];
  const int* row = tokens[blockIdx.x];
  const int token = row[threadIdx.x];
  int position = span.start;
  for (int later = threadIdx.x + 1; later < blockDim.x; ++later) position -= row[later] >= 0;
  if (token >= 0) {
    state.outputs[span.seq_id][position] = token;
    atomicMax(&state.last_seen[span.seq_id][token], position + 1);
    atomicAdd(&state.counts[span.seq_id][token], 1);
  }
  __syncthreads();
  const Rule rule = Rule::of(state, span.seq_id);
  if (token >= 0 && position - rule.window >= rule.prompt_length)
    atomicAdd(&state.counts[span.seq_id][state.outputs[span.seq_id][position - rule.window]], -1);
}

}  // namespace

void count_outputs(const SamplerState& state, Ptr<const Span> spans, Rows<const int> tokens,
                   int sequences, int width, Stream stream) {
  launch(count_outputs_kernel, sequences, width, 0, stream, state, spans, tokens);
}

void top_candidates(const Logits& logits, const Draws& draws, int least, bool raw,
                    Rows<float> adjusted, Ptr<i64> slices, Ptr<i64> out, Stream stream) {
  const int rows = draws.rows(), slice_count = ceil_div(logits.width, kSliceLogits);
  require(slice_count * kCandidates <= kSliceLogits,
          "top_candidates: a rank holds at most 262144 tokens");
  const Ranking op{logits, draws, least, raw, adjusted, slices};
  launch(slice_kernel, dim3(slice_count, rows), kThreads, 0, stream, op);
  launch(winners_kernel, rows, kThreads, 0, stream, op, slice_count, out);
}

}  // namespace capy
