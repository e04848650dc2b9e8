// Candidates, sampling rules and noise, bit for bit as in `ops/sampling.py`.
#pragma once

#include "common/numeric.cuh"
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
  float temperature, top_p, min_p, presence_penalty, frequency_penalty, top_k;
  u64 seed;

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

static_assert(sizeof(Rule) == kRuleFloats * sizeof(float));

// What one row of logits is for.
struct Draw {
  int sequence, column, seq_id, position;
  Rule rule;

  __device__ Draw(const Draws& draws, int row)
      : sequence(row / draws.columns), column(draws.first_column + row % draws.columns) {
    const Span span = draws.spans[sequence];
    seq_id = span.seq_id, position = span.start + column + 1;
    rule = *reinterpret_cast<const Rule*>(draws.rules[seq_id]);
  }
};

// The largest of a warp's candidates.
__device__ inline Candidate warp_best(Candidate c) {
  const int high = __reduce_max_sync(kAllLanes, int(c >> 32));
  const u32 low = __reduce_max_sync(kAllLanes, int(c >> 32) == high ? u32(c) : 0);
  return u64(u32(high)) << 32 | low;
}

}  // namespace capy
