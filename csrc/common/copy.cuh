// Copies from global to shared memory that run while the block computes.
//
// From sm_90 on, one lane hands each piece to the copy engine. Before that, the lanes of a warp
// copy 16 bytes each in turn. Either way a whole warp calls `fill`, and `pieces(copy)` must call
// `copy(to, from, bytes)` for each piece, with addresses and sizes that are multiples of 16.
#pragma once

#include "common/numeric.cuh"
#include "common/ptx.cuh"

namespace capy {

template <class Pieces>
__device__ __forceinline__ void copy_by_lanes(int lane, Pieces pieces) {
  pieces([&](void* to, const void* from, u32 bytes) {
    u8* own_to = static_cast<u8*>(to) + 16 * lane;
    const u8* own_from = static_cast<const u8*>(from) + 16 * lane;
    for (u32 done = 0; done < bytes; done += 512) {
      if (done + 512 <= bytes || done + 16 * lane < bytes)
        start_chunk_copy(own_to + done, own_from + done);
    }
  });
}

template <Reuse kReuse, class Pieces>
__device__ __forceinline__ void copy_in_bulk(MemoryBarrier& barrier, u32 bytes, Pieces pieces) {
  // The buffer's last reads, and the barrier's `init`, come before the copy. A block-wide barrier
  // is not enough: without this, the copy does overtake other warps' reads.
  fence_shared_for_copies();
  barrier.arrive_expecting(bytes);
  pieces([&](void* to, const void* from, u32 size) {
    barrier.start_bulk_copy<kReuse>(to, from, size);
  });
}

// Loads return in order, so one that follows a copy by lanes waits as long as the copy does.
constexpr bool kCopiesHoldUpLoads = !kHasBulkCopies;

// Starts copies from DRAM and loads from L2 in the order that suits the card. A bulk copy's fence
// would wait for earlier loads.
template <class Copies, class Loads>
__device__ __forceinline__ void copy_and_load(Copies copies, Loads loads) {
  if constexpr (!kCopiesHoldUpLoads) copies();
  loads();
  if constexpr (kCopiesHoldUpLoads) copies();
}

// A `lane` for `fill` from which the compiler can tell that only one lane starts bulk copies.
// Without that it puts a loop over the lanes around each.
__device__ inline int elected_lane(int lane) {
  if constexpr (kHasBulkCopies) return !is_elected();
  return lane;
}

// One warp fills a buffer, and any thread of the block may wait for it. A phase is so many `fills`.
class CopyBarrier {
 public:
  // One thread calls it, and a barrier must follow.
  __device__ void init(int fills = 1) { barrier_.init(fills * (kHasBulkCopies ? 1 : 32)); }

  // `bytes` is the size of all pieces. A barrier must have ended all reading of the buffer.
  template <Reuse kReuse = Reuse::kOften, class Pieces>
  __device__ __forceinline__ void fill(int lane, u32 bytes, Pieces pieces) {
    if constexpr (!kHasBulkCopies) {
      copy_by_lanes(lane, pieces);
      barrier_.arrive_when_copied();
    } else if (lane == 0) {
      copy_in_bulk<kReuse>(barrier_, bytes, pieces);
    }
  }

  // Copies the box of kRows rows from `column` and `row` on, with its chunks `swizzled`. Columns
  // beyond the matrix get finite values, and rows beyond it anything.
  template <int kRows>
  __device__ __forceinline__ void fill_box(int lane, u8* to, const Boxes& boxes, int column,
                                           int row) {
    if constexpr (!kHasBulkCopies) {
      const bf16* from = boxes.values[row] + min(column + lane % 8 * 8, boxes.columns - 8);
#pragma unroll 2
      for (int own = lane / 8; own < min(kRows, boxes.rows - row); own += 4) {
        start_chunk_copy(to + swizzled(own, lane % 8, Boxes::kRowBytes),
                         from + own * boxes.values.stride);
      }
      barrier_.arrive_when_copied();
    } else if (lane == 0) {
      copy_in_bulk<Reuse::kOften>(barrier_, kRows * Boxes::kRowBytes,
                                  [&](auto) { barrier_.start_box_copy(to, boxes, column, row); });
    }
  }

  __device__ void wait(u32 parity) { barrier_.wait(parity); }

 private:
  MemoryBarrier barrier_;
};

// The same, for a buffer that all threads of a block fill. With bulk copies the warps take turns,
// because the fence would stall each of them.
template <int kThreads>
class BlockCopyBarrier {
 public:
  __device__ void init() { barrier_.init(kHasBulkCopies ? 1 : kThreads); }

  template <class Pieces>
  __device__ __forceinline__ void fill(int warp, u32 turn, u32 bytes, Pieces pieces) {
    if constexpr (!kHasBulkCopies) {
      pieces([&](u8* to, const u8* from, u32 size) {
#pragma unroll 2
        for (u32 at = 16 * threadIdx.x; at < size; at += 16 * kThreads)
          start_chunk_copy(to + at, from + at);
      });
      barrier_.arrive_when_copied();
    } else if (warp == turn % (kThreads / 32)) {
      if (threadIdx.x % 32 == 0) copy_in_bulk<Reuse::kOften>(barrier_, bytes, pieces);
    }
  }

  __device__ void wait(u32 parity) { barrier_.wait(parity); }

 private:
  MemoryBarrier barrier_;
};

// A warp's private ring of buffers, for bytes that are read once. Buffers are awaited in the order
// in which they were filled or skipped, and each is filled or skipped again before the next wait.
template <int kDepth>
class CopyRing {
 public:
  __device__ void init(int lane) {
    if (kHasBulkCopies && lane == 0) {
      for (CopyBarrier& barrier : barriers_) barrier.init();
    }
  }

  template <class Pieces>
  __device__ __forceinline__ void fill(int buffer, int lane, u32 bytes, Pieces pieces) {
    if constexpr (kHasBulkCopies) {
      barriers_[buffer].template fill<Reuse::kOnce>(lane, bytes, pieces);
    } else {
      copy_by_lanes(lane, pieces);
      close_copy_group();
    }
  }

  __device__ void skip() {
    if constexpr (!kHasBulkCopies) close_copy_group();
  }

  // Before sm_90 a wait on a barrier spins, which takes turns from working warps. Groups do not.
  __device__ __forceinline__ void wait(int buffer, u32 parity) {
    if constexpr (kHasBulkCopies) {
      barriers_[buffer].wait(parity);
    } else {
      await_copy_groups<kDepth - 1>();
      __syncwarp();
    }
  }

 private:
  CopyBarrier barriers_[kDepth];
};

// A ring of buffers that all `kWarps` warps of a block read. The warp that leaves a buffer last
// fills it again, so none ever waits for another.
template <int kDepth, int kWarps>
class SharedRing {
 public:
  // One thread calls it, and a barrier must follow.
  __device__ void init() {
    for (int i = 0; i < kDepth; ++i) barriers_[i].init(), leavers_[i] = 0;
  }

  template <class Pieces>
  __device__ __forceinline__ void fill(int buffer, int lane, u32 bytes, Pieces pieces) {
    barriers_[buffer].fill(lane, bytes, pieces);
  }

  __device__ void wait(int buffer, u32 parity) { barriers_[buffer].wait(parity); }

  // Ends this warp's reading. Shared memory serves a warp in order, so the count follows its reads.
  __device__ __forceinline__ bool leaves_last(int buffer, int lane) {
    __syncwarp();
    const u32 earlier = lane == 0 ? atomicInc(&leavers_[buffer], kWarps - 1) : 0;
    return __any_sync(kAllLanes, earlier == kWarps - 1);
  }

 private:
  CopyBarrier barriers_[kDepth];
  u32 leavers_[kDepth];
};

}  // namespace capy
