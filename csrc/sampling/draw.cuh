// Candidates, sampling rules and noise, bit for bit as in `ops/sampling.py`.
#pragma once

#include "common/numeric.cuh"
#include "common/tree.cuh"
#include "sampling/sampling.h"

namespace capy {

// A logit and its token in one integer that sorts as the logit does, ties to the lower id.
using Candidate = i64;
constexpr Candidate kNoCandidate = INT64_MIN;

__device__ inline int order_bits(int bits) { return bits ^ (bits >> 31 & INT32_MAX); }
__device__ inline Candidate candidate(float logit, int id) {
  return u64(u32(order_bits(__float_as_int(logit)))) << 32 | (INT32_MAX - id);
}
__device__ inline float logit_of(Candidate c) { return __int_as_float(order_bits(c >> 32)); }
__device__ inline int id_of(Candidate c) { return INT32_MAX - int(c & INT32_MAX); }

struct Rule {
  float temperature, top_p, min_p, presence_penalty, frequency_penalty, repetition_penalty;
  int top_k, window, prompt_length, has_bias;
  u64 seed;

  __device__ static Rule of(const SamplerState& state, int seq_id) {
    return *reinterpret_cast<const Rule*>(state.rules[seq_id]);
  }

  __device__ bool is_wide() const { return top_k > kCandidates; }
  __device__ bool has_penalties() const {
    return presence_penalty || frequency_penalty || repetition_penalty != 1;
  }

  __device__ static u64 mix(u64 x) {
    x += 0x9e3779b97f4a7c15;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return x ^ x >> 31;
  }

  __device__ float noise(int id, int position) const {
    const u32 bits = mix(mix(mix(seed) + position) + id) >> 41;
    return -logf(-logf((bits + 0.5f) * 0x1p-23f));
  }
};

static_assert(sizeof(Rule) == kRuleWords * sizeof(int));

// What one row of logits is for. `position` is that of the token to be drawn.
struct Draw {
  int sequence, column, seq_id, start, position;
  u32 skipped;
  Rule rule;

  __device__ Draw(const Draws& draws, int row)
      : sequence(row / draws.columns), column(draws.first_column + row % draws.columns) {
    const Span span = draws.spans[sequence];
    skipped = draws.skipped.data ? draws.skipped[sequence][column] : 0;
    seq_id = span.seq_id, start = span.start, position = start + depth_of(column, skipped) + 1;
    rule = Rule::of(draws.state, seq_id);
  }
};

// The largest of a warp's candidates.
__device__ inline Candidate warp_best(Candidate c) {
  const int high = __reduce_max_sync(kAllLanes, int(c >> 32));
  const u32 low = __reduce_max_sync(kAllLanes, int(c >> 32) == high ? u32(c) : 0);
  return u64(u32(high)) << 32 | low;
}

constexpr int kAllCandidates = 2 * kCandidates;

// Sorts a row's candidates of every rank into `sorted`, best first; ends with a barrier.
__device__ inline void merge(const Candidates& candidates, int row,
                             Candidate (&sorted)[kAllCandidates]) {
  __shared__ Candidate lists[kAllCandidates];
  const int i = threadIdx.x, rank = i / kCandidates;
  const Candidate own =
      rank < candidates.ranks
          ? candidates.lists[(rank * candidates.rows + row) * kCandidates + i % kCandidates]
          : kNoCandidate;
  if (i < kAllCandidates) lists[i] = own;
  __syncthreads();
  if (i < kAllCandidates) {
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

}  // namespace capy
