// Brings a block's tiles to two stages of shared memory. The block's last warp does the work.
#pragma once

#include "attention/attend.cuh"
#include "common/copy.cuh"

namespace capy {

// The queue itself lies in shared memory, which spares every thread's registers.
class TileQueue {
 public:
  // Holds a block-wide barrier, and awaits the previous kernel.
  __device__ void start(const Attend& op, const Share& share, u8* stages) {
    if (threadIdx.x == 0) {
      seq_id_ = share.span.seq_id, head_ = share.kv_head;
      tiles_ = share.tiles;
      keys_ = {tiles_.tile(tiles_.first, 0) * kTileTokens, tiles_.splits * kTileTokens};
      for (CopyBarrier& barrier : barriers_) barrier.init();
    }
    __syncthreads();
    if (fetches()) look_up(op, 0);
    // Tiles before the span were written before the projection that precedes this kernel, unless
    // another span of the same prefill wrote them.
    const bool early = (share.tiles.second_tile() + 1) * kTileTokens <= share.span.start &&
                       !(op.batch.prefill && op.batch.sequences > 1);
    if (!early) await_previous_kernel();
    if (fetches()) {
      fence_global_for_copies();
      copy(op, stages, 0), copy(op, stages, 1);
    }
    await_previous_kernel();
    release_next_kernel();
  }

  __device__ __forceinline__ const u8* await(const Attend& op, const u8* stages, u32 turn) {
    barriers_[turn % 2].wait(turn / 2 % 2);
    return static_cast<const u8*>(
        __builtin_assume_aligned(stages + turn % 2 * op.cache.tile_bytes, 16));
  }

  // Follows a block-wide barrier that ended all reading of this turn's tile.
  __device__ __forceinline__ void recycle(const Attend& op, u8* stages, u32 turn) {
    if (!fetches()) return;
    if ((turn + 2) % 32 == 0) look_up(op, turn + 2);
    copy(op, stages, turn + 2);
  }

  __device__ const BlockTiles& tiles() const { return tiles_; }

  // The first key of a turn in the block's first split.
  __device__ int first_key(int turn) const { return keys_.x + turn * keys_.y; }

 private:
  __device__ static bool fetches() { return thread_index() >= blockDim.x - 32; }

  // Looks up 32 turns' pages at once, since one look-up would cost the block a third of a turn.
  __device__ void look_up(const Attend& op, int first_turn) {
    const int lane = thread_index() % 32, tile = tiles_.tile_at(first_turn + lane);
    addresses_[lane] = nullptr;
    if (tile >= 0)
      addresses_[lane] =
          tile_address(op.cache, seq_id_, page_of(op.cache, seq_id_, tile), head_, tile);
    __syncwarp();
  }

  __device__ void copy(const Attend& op, u8* stages, u32 turn) {
    const u8* tile = addresses_[turn % 32];
    if (!tile) return;
    const int bytes = op.cache.tile_bytes;
    barriers_[turn % 2].fill(thread_index() % 32, bytes,
                             [&](auto copy) { copy(stages + turn % 2 * bytes, tile, bytes); });
  }

  CopyBarrier barriers_[2];
  const u8* addresses_[32];
  int seq_id_, head_;
  int2 keys_;  // the first turn's first, and the step to the next turn's
  BlockTiles tiles_;
};

}  // namespace capy
