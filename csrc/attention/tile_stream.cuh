// Brings one head's tiles to a block, two ahead, as swizzled 16-bit keys and then values.
#pragma once

#include "attention/codecs.cuh"

namespace capy {

// What thread 0 needs to fetch the next tile; in shared memory, to spare everyone's registers.
struct TileCursor {
  CopyBarrier barriers[2];
  int slot, head, next, stop;
};

template <int kHeadDim, bool kPacked>
class TileStream {
 public:
  static constexpr int kPlaneBytes = kTileTokens * kHeadDim * 2;

  static size_t shared_bytes(const KvCache& cache) {
    return 2 * cache.tile_bytes + kPacked * 2 * kPlaneBytes;
  }

  __device__ TileStream(const KvCache& cache, int step, u8* shared, TileCursor& cursor)
      : cache_(cache), step_(step), shared_(shared), cursor_(cursor) {}

  // Tiles first, first + step, ... below stop. A block-wide barrier must precede `acquire`.
  __device__ void aim(int slot, int head, int first, int stop) {
    if (threadIdx.x) return;
    cursor_.slot = slot, cursor_.head = head, cursor_.next = first, cursor_.stop = stop;
    for (CopyBarrier& barrier : cursor_.barriers) barrier.init();
    CopyBarrier::publish_inits();
    look_up_page();
  }

  __device__ void start() {
    if (threadIdx.x) return;
    fence_copy_engine();
    fetch(0), fetch(1);
  }

  __device__ __forceinline__ const u8* acquire(int turn) {
    cursor_.barriers[turn % 2].wait(turn / 2 % 2);
    if constexpr (!kPacked) return stage(turn % 2);
    const u8* packed = stage(turn % 2);
    decode_plane<kHeadDim>(cache_.key, packed, shared_);
    decode_plane<kHeadDim>(cache_.value, packed + cache_.key_bytes, shared_ + kPlaneBytes);
    __syncthreads();
    if (threadIdx.x == 0) fetch(turn % 2);
    return shared_;
  }

  __device__ __forceinline__ void release(int turn) {
    __syncthreads();
    if (!kPacked && threadIdx.x == 0) fetch(turn % 2);
  }

 private:
  __device__ u8* stage(int index) const {
    return shared_ + kPacked * 2 * kPlaneBytes + index * cache_.tile_bytes;
  }

  // One fetch ahead, so that nobody waits for the page table.
  __device__ void look_up_page() {
    page_ = cursor_.next < cursor_.stop ? page_of(cache_, cursor_.slot, cursor_.next) : 0;
  }

  __device__ void fetch(int index) {
    if (cursor_.next >= cursor_.stop) return;
    const u8* tile = tile_address(cache_, cursor_.slot, page_, cursor_.head, cursor_.next);
    cursor_.barriers[index].expect(cache_.tile_bytes);
    cursor_.barriers[index].copy(stage(index), tile, cache_.tile_bytes);
    cursor_.next += step_;
    look_up_page();
  }

  const KvCache& cache_;
  const int step_;
  u8* const shared_;
  TileCursor& cursor_;
  int page_ = 0;
};

}  // namespace capy
