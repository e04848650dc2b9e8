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

// Writes the block's `count` largest, best first. `count` is small: 1 if greedy, often 20.
//
// Each warp vouches for its share of that many, which gives a floor that few others pass. Those
// are then ranked by counting. Logits that are nearly sorted let many pass, and only take longer.
__device__ __forceinline__ void write_best(const Candidate (&own)[kPerThread], int count,
                                           Candidate* out) {
  constexpr int kWarps = kThreads / 32;
  constexpr int kAtOnce = 8;
  static_assert(kSliceLogits % kAtOnce == 0, "the last reads must stay inside `passed`");
  __shared__ Candidate floors[kWarps], passed[kSliceLogits];
  __shared__ int passed_count;
  Candidate best = kNoCandidate, floor;
#pragma unroll
  for (const Candidate c : own) best = max(best, c);
  for (int n = 0; n < count; n += kWarps) {
    floor = warp_best(best);
    if (best == floor) best = kNoCandidate;
  }
  if (threadIdx.x % 32 == 0) floors[threadIdx.x / 32] = floor;
  if (threadIdx.x == 0) passed_count = 0;
  __syncthreads();
#pragma unroll
  for (const Candidate other : floors) floor = min(floor, other);
#pragma unroll
  for (const Candidate c : own) {
    if (c >= floor && c != kNoCandidate) passed[atomicAdd(&passed_count, 1)] = c;
  }
  __syncthreads();
  if (threadIdx.x >= passed_count && threadIdx.x < count) out[threadIdx.x] = kNoCandidate;
  for (int i = threadIdx.x; i < passed_count; i += kThreads) {
    const Candidate c = passed[i];
    int rank = 0;
    for (int j = 0; j < passed_count && rank < count; j += kAtOnce) {
#pragma unroll
      for (int k = j; k < j + kAtOnce; ++k) rank += (passed[k] > c) & (k < passed_count);
    }
    if (rank < count) out[rank] = c;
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
      value =
          value > 0 ? value / rule.repetition_penalty : __fmul_rn(value, rule.repetition_penalty);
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
    // The slices' best entries go to different threads, or few threads would hold all the winners.
    const int entry = i * kThreads + threadIdx.x % 32 * (kThreads / 32) + threadIdx.x / 32;
    const int slice = entry % slice_count, place = entry / slice_count;
    own[i] =
        place < count ? op.slices[(row * slice_count + slice) * kCandidates + place] : kNoCandidate;
  }
  out += row * kCandidates;
  if (threadIdx.x >= count && threadIdx.x < kCandidates) out[threadIdx.x] = kNoCandidate;
  write_best(own, count, out);
}

// A block to each sequence, a thread to each new token. The last of them is the anchor.
__global__ void count_outputs_kernel(SamplerState state, const Span* spans,
                                     Rows<const int> tokens) {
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
