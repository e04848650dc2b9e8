// What the two prefill kernels share. A prefill has rows enough for each warp to own 16.
#pragma once

#include "attention/attend.cuh"

namespace capy {

constexpr int kPrefillWarps = kPrefillRows / 16, kPrefillThreads = 32 * kPrefillWarps;

// A lane holds two of the block's rows, as `mma` lays them out. This is the index of row `r`.
__device__ inline int own_row(int r) {
  return thread_index() / 32 * 16 + 8 * r + thread_index() % 32 / 4;
}

// Hides the keys that a row may not see. The lane's score [j][i] is of row i / 2 and of the key
// `key_of(j, i % 2)`, counted from the tile's first.
template <int kOctets, class KeyOf>
__device__ __forceinline__ void mask_scores(float (&scores)[kOctets][4], const Row* rows,
                                            int first_key, KeyOf key_of) {
  const Row both[2] = {rows[own_row(0)], rows[own_row(1)]};
  if (first_key >= both[1].first_key &&
      first_key + 8 * kOctets - 1 <= min(both[0].last_key, both[1].last_key))
    return;
#pragma unroll
  for (int i = 0; i < 4 * kOctets; ++i) {
    const int key = first_key + key_of(i / 4, i % 2), r = i % 4 / 2;
    if (key < both[r].first_key || key > both[r].last_key) scores[i / 4][i % 4] = -INFINITY;
  }
}

// Writes a row's result for this split, or `merges` it with the one that is there. `sum(c, i)` is
// the lane's value i of the head's chunk c.
template <class Element, int kHeadDim, class Sum>
__device__ __forceinline__ void store_result(const Attend& op, const Row& row, Softmax softmax,
                                             bool merges, Sum sum) {
  const i64 result = row.result;
  const float earlier_log = merges && result >= 0 ? op.splits.log_sums[result] : -INFINITY;
  if (merges) __syncwarp();
  float total = lane_sum(softmax.sum, 4), own_weight = 1, earlier_weight = 0;
  if (result < 0) return;
  if (earlier_log > -INFINITY) {
    const float peak = fmaxf(softmax.peak, earlier_log);
    own_weight = fast_exp2(softmax.peak - peak), earlier_weight = fast_exp2(earlier_log - peak);
    total = total * own_weight + earlier_weight, softmax.peak = peak;
  }
  if (threadIdx.x % 4 == 0) op.splits.log_sums[result] = softmax.log_of(total);
  if (!total) return;
  u32* partial = reinterpret_cast<u32*>(op.splits.partials + result * kHeadDim) + threadIdx.x % 4;
  const float inverse = __fdividef(1, total);
  own_weight *= inverse, earlier_weight *= inverse;
  u32 earlier[kHeadDim / 8] = {};  // All are in flight before the first is used.
#pragma unroll
  for (int c = 0; c < kHeadDim / 8; ++c) {
    if (earlier_log > -INFINITY) earlier[c] = partial[4 * c];
  }
#pragma unroll
  for (int c = 0; c < kHeadDim / 8; ++c) {
    const Eight kept = unpack<Element>({earlier[c]}) * earlier_weight;
    const auto mean = [&](int i) {
      return merges ? fmaf(sum(c, i), own_weight, kept[i]) : sum(c, i) * inverse;
    };
    partial[4 * c] = pack_pair<Element>(mean(0), mean(1));
  }
}

}  // namespace capy
