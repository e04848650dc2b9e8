// What the two prefill kernels share. A prefill has rows enough for each warp to own 16.
#pragma once

#include "attention/tile_queue.cuh"

namespace capy {

constexpr int kPrefillWarps = kPrefillRows / 16, kPrefillThreads = 32 * kPrefillWarps;

// Decodes each turn's packed tile into one of two buffers, which the queue's stages follow.
//
// All warps decode a tile together. The earlier half of them do their share a turn ahead, so that
// one half multiplies while the other decodes.
template <class Decoder>
struct DecodedTiles {
  static constexpr int kBufferBytes = 2 * Decoder::kBytes;

  const Attend& op;
  TileQueue& queue;
  u8* const shared;
  const int turns;

  __device__ __forceinline__ void prime() {
    if (!leads() || !turns) return;
    decode(0);
    meet_block();
  }

  __device__ __forceinline__ void acquire(int turn) {
    if (turn + leads() < turns) decode(turn + leads());
    if (!leads()) meet_block();
    queue.recycle(op, shared + kBufferBytes, turn);
  }

  __device__ __forceinline__ void release(int turn) {
    if (leads() && turn + 1 < turns) meet_block();
  }

 private:
  __device__ static bool leads() { return thread_index() < kPrefillThreads / 2; }

  __device__ __forceinline__ void decode(u32 turn) {
    const u8* packed = queue.await(op, shared + kBufferBytes, turn);
    Decoder::decode(op.cache, packed, shared + turn % 2 * Decoder::kBytes);
  }
};

// A lane holds two of the block's rows, as `mma` lays them out. This is the index of row `r`.
__device__ inline int own_row(int r) {
  return thread_index() / 32 * 16 + 8 * r + thread_index() % 32 / 4;
}

// Hides the keys that a row may not see. The lane's score [j][i] is of row i / 2 and of the key
// `key_of(j, i % 2)`, counted from the tile's first.
template <class KeyOf>
__device__ __forceinline__ void mask_scores(float (&scores)[4][4], const Row* rows, int first_key,
                                            KeyOf key_of) {
  const Row both[2] = {rows[own_row(0)], rows[own_row(1)]};
  if (first_key >= both[1].first_key &&
      first_key + kTileTokens - 1 <= min(both[0].last_key, both[1].last_key))
    return;
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const int key = first_key + key_of(i / 4, i % 2), r = i % 4 / 2;
    if (key < both[r].first_key || key > both[r].last_key) scores[i / 4][i % 4] = -INFINITY;
  }
}

// Writes a row's result for this split. `sum(c, i)` is the lane's value i of the head's chunk c.
template <class Element, int kHeadDim, class Sum>
__device__ __forceinline__ void store_result(const Attend& op, const Row& row,
                                             const Softmax& softmax, Sum sum) {
  const float total = lane_sum(softmax.sum, 4);
  const i64 result = row.result;
  if (result < 0) return;
  if (threadIdx.x % 4 == 0) op.splits.log_sums[result] = softmax.log_of(total);
  if (!total) return;
  u32* partial = reinterpret_cast<u32*>(op.splits.partials + result * kHeadDim) + threadIdx.x % 4;
  const float inverse = __fdividef(1, total);
#pragma unroll
  for (int c = 0; c < kHeadDim / 8; ++c)
    partial[4 * c] = pack_pair<Element>(sum(c, 0) * inverse, sum(c, 1) * inverse);
}

}  // namespace capy
