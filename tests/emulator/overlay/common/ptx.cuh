// The instructions of `csrc/common/ptx.cuh`, as the PTX manual defines them.
#pragma once

#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <chrono>

#include "common/intrinsics.h"
#include "common/views.h"

namespace capy {

#define CAPY_BY_TARGET(sm_8x, sm_90, sm_120) (kTarget < 90 ? (sm_8x) : (sm_90))

constexpr int kTarget = emulator::kTarget;
constexpr bool kHasBulkCopies = kTarget >= 90;

constexpr u32 kAllLanes = 0xffffffff;

inline void release_next_kernel() {}
inline void await_previous_kernel() {}
inline void release_and_await() {}
inline void fence_global_for_copies() {}
inline void fence_shared_for_copies() {}
inline void meet_block() { __syncthreads(); }
inline void meet_warps(int id, int threads) {
  emulator::named_barrier(id, threads);
}
inline bool is_elected() { return threadIdx.x % 32 == 0; }
inline void settle(float &) {}
inline int thread_index() { return threadIdx.x; }

inline void require_sixteens(uintptr_t addresses_and_sizes) {
  if (addresses_and_sizes % 16)
    emulator::fault("an address or size is not a multiple of 16");
}

enum class Reuse { kOnce, kOften };

class MemoryBarrier {
public:
  void init(u32 arrivals) {
    arrivals_ = missing_ = arrivals, bytes_ = phase_ = 0;
  }
  void arrive_expecting(u32 bytes) { advance(1, bytes); }
  void arrive_when_copied() { advance(1, 0); }

  template <Reuse> void start_bulk_copy(void *to, const void *from, u32 bytes) {
    require_sixteens(uintptr_t(to) | uintptr_t(from) | bytes);
    memcpy(to, from, bytes);
    advance(0, -bytes);
  }

  // The emulator's tensor map holds just the box's rows.
  void start_box_copy(void *to, const Boxes &boxes, int column, int row) {
    if (uintptr_t(to) % 1024)
      emulator::fault("a swizzled box does not start at a multiple of 1,024");
    const int rows = boxes.tensor_map[0];
    for (int i = 0; i < rows * Boxes::kColumns; ++i) {
      const int r = row + i / Boxes::kColumns, c = column + i % Boxes::kColumns;
      static_cast<bf16 *>(to)[i ^ (i >> 3 & 0x38)] =
          r < boxes.rows && c < boxes.columns ? boxes.values[r][c] : bf16(0.f);
    }
    advance(0, -rows * Boxes::kRowBytes);
  }

  void wait(u32 parity) {
    while (phase_ == parity)
      emulator::yield();
  }

private:
  void advance(int arrivals, u32 bytes) {
    missing_ -= arrivals, bytes_ += bytes;
    if (!missing_ && !bytes_)
      missing_ = arrivals_, phase_ ^= 1;
    emulator::progressed = true;
  }

  u32 bytes_;
  u8 arrivals_, missing_, phase_;
};

inline void start_chunk_copy(void *to, const void *from) {
  require_sixteens(uintptr_t(to) | uintptr_t(from));
  memcpy(to, from, 16);
}

inline void close_copy_group() {}
template <int> void await_copy_groups() {}
inline __half2 e4m3_pair(u32 bytes) {
  return __nv_cvt_fp8x2_to_halfraw2(bytes, __NV_E4M3);
}
inline void start_word_copy(void *to, const void *from) { memcpy(to, from, 4); }
inline void await_all_copies() {}
inline void prefetch_tensor_map(const Boxes &) {}
inline void prefetch_to_l2(const void *p, u32 bytes) {
  require_sixteens(uintptr_t(p) | bytes);
}
inline uint4 load_streaming(const uint4 *p) { return *p; }

template <class Element> float half_of(u32 pair, int which) {
  const uint16_t bits = pair >> 16 * which;
  if constexpr (std::is_same_v<Element, bf16>)
    return __uint_as_float(u32(bits) << 16);
  return __half(__half_raw{bits});
}

template <class Element = bf16>
__attribute__((noinline)) void mma(float (&c)[4], const u32 (&a)[4], u32 b0,
                                   u32 b1) {
  struct {
    float *c;
    const u32 *a;
    u32 b[2];
  } slot{c, a, {b0, b1}};
  emulator::meet(kAllLanes, slot, [](auto slots, u32 lanes) {
    if (lanes != kAllLanes)
      emulator::fault("an MMA lacks lanes");
    float left[16][16], right[16][8], sums[16][8] = {};
    for (int lane = 0; lane < 32; ++lane) {
#pragma GCC unroll 8
      for (int i = 0; i < 8; ++i) {
        const int g = lane / 4, k = lane % 4 * 2 + i % 2 + i / 4 * 8;
        left[g + i / 2 % 2 * 8][k] =
            half_of<Element>(slots[lane]->a[i / 2], i % 2);
        right[k][g] = half_of<Element>(slots[lane]->b[i / 4], i % 2);
      }
    }
    for (int k = 0; k < 16; ++k) {
      for (int row = 0; row < 16; ++row) {
        for (int n = 0; n < 8; ++n)
          sums[row][n] += left[row][k] * right[k][n];
      }
    }
    for (int lane = 0; lane < 32; ++lane) {
      for (int i = 0; i < 4; ++i) {
        slots[lane]->c[i] += sums[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
      }
    }
  });
}

template <class Byte = int8_t>
__attribute__((noinline)) void mma_bytes(int (&c)[4], const u32 (&a)[4], u32 b0,
                                         u32 b1) {
  struct {
    int *c;
    const u32 *a;
    u32 b[2];
  } slot{c, a, {b0, b1}};
  emulator::meet(kAllLanes, slot, [](auto slots, u32 lanes) {
    if (lanes != kAllLanes)
      emulator::fault("an MMA lacks lanes");
    Byte left[16][32];
    int8_t right[8][32];
    for (int lane = 0; lane < 32; ++lane) {
      for (int i = 0; i < 4; ++i) {
        const int g = lane / 4, k = lane % 4 * 4 + i / 2 * 16;
        memcpy(&left[g + i % 2 * 8][k], &slots[lane]->a[i], 4);
        memcpy(&right[g][k], &slots[lane]->b[i / 2], 4);
      }
    }
    for (int lane = 0; lane < 32; ++lane) {
      for (int i = 0; i < 4; ++i) {
        const int row = lane / 4 + i / 2 * 8, n = lane % 4 * 2 + i % 2;
        int sum = 0;
        for (int k = 0; k < 32; ++k)
          sum += left[row][k] * right[n][k];
        slots[lane]->c[i] += sum;
      }
    }
  });
}

inline u32 transpose_matrix(u32 m) {
  emulator::meet(kAllLanes, m, [](u32 **slots, u32) {
    uint16_t values[8][8];
    for (int lane = 0; lane < 32; ++lane)
      memcpy(&values[lane / 4][lane % 4 * 2], slots[lane], 4);
    for (int lane = 0; lane < 32; ++lane) {
      *slots[lane] = values[lane % 4 * 2][lane / 4] |
                     values[lane % 4 * 2 + 1][lane / 4] << 16;
    }
  });
  return m;
}

inline uint4 load_matrices(const void *row) {
  require_sixteens(uintptr_t(row));
  struct {
    const u32 *row;
    u32 m[4];
  } slot{static_cast<const u32 *>(row)};
  emulator::meet(kAllLanes, slot, [](auto slots, u32) {
    for (int lane = 0; lane < 32; ++lane) {
      for (int i = 0; i < 4; ++i)
        slots[lane]->m[i] = slots[8 * i + lane / 4]->row[lane % 4];
    }
  });
  return {slot.m[0], slot.m[1], slot.m[2], slot.m[3]};
}

inline uint4 load_matrices_transposed(const void *row) {
  const uint4 m = load_matrices(row);
  return {transpose_matrix(m.x), transpose_matrix(m.y), transpose_matrix(m.z),
          transpose_matrix(m.w)};
}

inline u32 mask_or(u32 a, u32 mask, u32 b) { return (a & mask) | b; }
inline u32 select_bytes(u32 low, u32 high, u32 selectors) {
  return __byte_perm(low, high, selectors);
}
inline u32 multiply_add_byte(u32 bytes, int index, u32 factor, u32 base) {
  return (bytes >> 8 * index & 255) * factor + base;
}
inline float fast_exp2(float x) { return x < -126 ? 0 : exp2f(x); }

// Whoever polls lets the other threads of its warp run.
inline ulonglong2 load_system(const ulonglong2 *p) {
  emulator::progressed = true;
  emulator::yield();
  emulator::progressed = true;
  return *p;
}

inline void store_system(ulonglong2 *p, ulonglong2 v) { *p = v; }
// Slow, as the emulator is: a rank on a busy host must not seem to have gone.
inline u64 wall_nanoseconds() {
  return std::chrono::steady_clock::now().time_since_epoch().count() / 16;
}

} // namespace capy
