// Every PTX instruction that the kernels use, named once.
//
// Cards before sm_90 (RTX 30 and 40) lack dependent launch and bulk copies. Only this folder
// knows of that, so the kernels are the same on every card.
#pragma once

#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <type_traits>

#include "common/views.h"

namespace capy {

#ifdef __CUDA_ARCH__
constexpr int kTarget = __CUDA_ARCH__ / 10;
#else
constexpr int kTarget = 0;  // The host's pass compiles no device code.
#endif
constexpr bool kHasBulkCopies = kTarget >= kFirstTargetWithBulkCopies;
constexpr bool kHasDependentLaunch = kTarget >= kFirstTargetWithDependentLaunch;

// For tuning that changes no result, mostly because some cards need a few more registers.
#if __CUDA_ARCH__ < 900
#define CAPY_BY_TARGET(sm_8x, sm_90, sm_120) sm_8x
#elif __CUDA_ARCH__ == 900
#define CAPY_BY_TARGET(sm_8x, sm_90, sm_120) sm_90
#else
#define CAPY_BY_TARGET(sm_8x, sm_90, sm_120) sm_120
#endif

constexpr u32 kAllLanes = 0xffffffff;

// Dependent launch lets a kernel start while the one before it still runs. Every kernel must await
// before it writes anything that is not its own, or reads what the kernel before it wrote. A GEMM
// releases only after awaiting, so the kernels behind it may read, early, anything that was written
// before the GEMM. A kernel that precedes a GEMM does best to release after awaiting too: the
// GEMM's blocks then spread evenly over an empty GPU. Without the feature, kernels simply run in
// turn.
__device__ inline void release_next_kernel() {
  if constexpr (kHasDependentLaunch) asm volatile("griddepcontrol.launch_dependents;");
}

__device__ inline void await_previous_kernel() {
  if constexpr (kHasDependentLaunch) asm volatile("griddepcontrol.wait;" ::: "memory");
}

__device__ inline void release_and_await() {
  release_next_kernel();
  await_previous_kernel();
}

// threadIdx.x, read afresh. What a loop derives from it is then recomputed on each turn, where the
// compiler would otherwise hold it all in registers that the loop needs.
__device__ inline int thread_index() {
  u32 index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index % 1024;
}

// True in one lane of the warp, from sm_90 on.
__device__ inline bool is_elected() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected;
}

// A block-wide barrier that warps may reach at different places in the code.
__device__ inline void meet_block() { asm volatile("barrier.sync 0;" ::: "memory"); }

// A barrier of `threads` threads, in whole warps, that all name the same `id`, from 1 to 15.
__device__ inline void meet_warps(int id, int threads) {
  asm volatile("barrier.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// Has a value computed by here, where the compiler would keep its operands alive to do it later.
__device__ inline void settle(float& value) { asm volatile("" : "+f"(value)); }

__device__ inline u32 shared_address(const void* p) { return __cvta_generic_to_shared(p); }

// Bulk copies are made by a copy engine, which sees earlier reads and writes only past a fence.
__device__ inline void fence_global_for_copies() {
  if constexpr (kHasBulkCopies) asm volatile("fence.proxy.async;" ::: "memory");
}

__device__ inline void fence_shared_for_copies() {
  if constexpr (kHasBulkCopies) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Bytes that are read only once should leave L2 first, so that activations stay there.
enum class Reuse { kOnce, kOften };

// An mbarrier. A phase ends when `arrivals` threads have arrived and all expected bytes are copied.
class MemoryBarrier {
 public:
  __device__ void init(u32 arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)),
                 "r"(arrivals)
                 : "memory");
  }

  __device__ void arrive_expecting(u32 bytes) {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
        "r"(bytes)
        : "memory");
  }

  // Arrives once all of this thread's `start_chunk_copy` calls have completed.
  __device__ void arrive_when_copied() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(this))
                 : "memory");
  }

  // `shared::cta` matters: `shared::cluster` becomes a slow subroutine on sm_120.
  template <Reuse kReuse>
  __device__ void start_bulk_copy(void* to, const void* from, u32 bytes) {
    if constexpr (kReuse == Reuse::kOnce) {
      u64 policy;
      asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
      asm volatile(
          "cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes.L2::cache_hint"
          " [%0], [%1], %2, [%3], %4;" ::"r"(shared_address(to)),
          "l"(from), "r"(bytes), "r"(shared_address(this)), "l"(policy)
          : "memory");
    } else {
      asm volatile(
          "cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes"
          " [%0], [%1], %2, [%3];" ::"r"(shared_address(to)),
          "l"(from), "r"(bytes), "r"(shared_address(this))
          : "memory");
    }
  }

  // The box from `column` and `row` on, with zeros where it leaves the matrix. `boxes` must be a
  // __grid_constant__ parameter, and `to` a multiple of 1,024.
  __device__ void start_box_copy(void* to, const Boxes& boxes, int column, int row) {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cta.global.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%2, %3}], [%4];" ::"r"(shared_address(to)),
        "l"(boxes.tensor_map), "r"(column), "r"(row), "r"(shared_address(this))
        : "memory");
  }

  __device__ void wait(u32 parity) {
#define CAPY_WAIT(how)                                   \
  asm volatile(                                          \
      "{ .reg .pred done;\n"                             \
      "again: mbarrier." how                             \
      ".parity.shared::cta.b64 done, [%0], %1;\n"        \
      "@!done bra again; }" ::"r"(shared_address(this)), \
      "r"(parity)                                        \
      : "memory")
    if constexpr (kHasBulkCopies) {
      CAPY_WAIT("try_wait");
    } else {
      CAPY_WAIT("test_wait");
    }
#undef CAPY_WAIT
  }

 private:
  u64 state_;
};

// Sixteen bytes, or four, from global to shared memory, without a register or a wait. They take no
// cache hint, because CUDA 13.0 compiles one into an illegal instruction for later cards.
__device__ inline void start_chunk_copy(void* to, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to)), "l"(from)
               : "memory");
}

__device__ inline void start_word_copy(void* to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(to)), "l"(from)
               : "memory");
}

// Such copies can be awaited in groups: all but the thread's `kPending` latest groups, or all.
__device__ inline void close_copy_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kPending>
__device__ inline void await_copy_groups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

__device__ inline void await_all_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Only a hint. It pays where a kernel can start early, which cards without bulk copies cannot.
__device__ inline void prefetch_to_l2(const void* p, u32 bytes) {
  if constexpr (kHasBulkCopies) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(p), "r"(bytes));
  }
}

__device__ inline void prefetch_tensor_map(const Boxes& boxes) {
  if constexpr (kHasBulkCopies) asm volatile("prefetch.tensormap [%0];" ::"l"(boxes.tensor_map));
}

// The two E4M3 values in the low half of `bytes`, neither of which may be NaN.
__device__ inline __half2 e4m3_pair(u32 bytes) {
  if constexpr (kTarget >= 89) return __nv_cvt_fp8x2_to_halfraw2(bytes, __NV_E4M3);
  // E4M3's bits, moved to the low end of FP16's exponent, are worth value * 2^-8.
  const u32 high = __byte_perm(bytes, 0, 0x1404);
  const u32 tiny = (high & 0x80008000) | (high >> 1 & 0x3f803f80);
  return __hmul2(__half2_raw{uint16_t(tiny), uint16_t(tiny >> 16)}, __half2_raw{0x5c00, 0x5c00});
}

__device__ inline uint4 load_streaming(const uint4* p) {
  uint4 v;
  asm volatile("ld.global.nc.L1::no_allocate.L2::256B.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(p));
  return v;
}

// c[16 x 8] += a[16 x 16] b[16 x 8]. With g = lane / 4 and t = lane % 4, a lane holds
//   a: columns 2t, 2t+1 of rows g and g+8, then the same 8 columns on
//   b: rows 2t, 2t+1 of column g, then the same 8 rows on
//   c: columns 2t, 2t+1 of row g, then of row g+8
template <class Element = bf16>
__device__ inline void mma(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
#define CAPY_MMA(type)                                        \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type  \
      ".f32 "                                                 \
      "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])        \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<Element, bf16>) {
    CAPY_MMA("bf16");
  } else {
    CAPY_MMA("f16");
  }
#undef CAPY_MMA
}

// The same for bytes, with 32 columns of a: each register holds four values where `mma`'s holds
// two. b is signed, and a is of type `Byte`.
template <class Byte = int8_t>
__device__ inline void mma_bytes(int (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
#define CAPY_MMA(type)                                        \
  asm("mma.sync.aligned.m16n8k32.row.col.s32." type           \
      ".s8.s32 "                                              \
      "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])        \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_signed_v<Byte>) {
    CAPY_MMA("s8");
  } else {
    CAPY_MMA("u8");
  }
#undef CAPY_MMA
}

// Four 8 x 8 matrices of 16-bit values; lane 8i + r names row r of matrix i.
__device__ inline uint4 load_matrices(const void* row) {
  uint4 m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
               : "r"(shared_address(row))
               : "memory");
  return m;
}

__device__ inline uint4 load_matrices_transposed(const void* row) {
  uint4 m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
               : "r"(shared_address(row))
               : "memory");
  return m;
}

__device__ inline u32 transpose_matrix(u32 m) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(m));
  return m;
}

// (a & mask) | b in one instruction, which the compiler will not form from two constants.
__device__ inline u32 mask_or(u32 a, u32 mask, u32 b) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(a) : "r"(mask), "r"(b));
  return a;
}

// `__byte_perm` for selectors whose nibbles are all below 8, which the intrinsic would mask first.
__device__ inline u32 select_bytes(u32 low, u32 high, u32 selectors) {
  asm("prmt.b32 %0, %1, %2, %0;" : "+r"(selectors) : "r"(low), "r"(high));
  return selectors;
}

// Byte `index` of `bytes` times `factor`, which is below 256, plus `base`, in one instruction.
__device__ inline u32 multiply_add_byte(u32 bytes, int index, u32 factor, u32 base) {
  return __dp4a(bytes, factor << 8 * index, base);
}

__device__ inline float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Host memory that another GPU reads and writes. Each u64 arrives whole; a pair may not.
__device__ inline ulonglong2 load_system(const ulonglong2* p) {
  ulonglong2 v;
  asm volatile("ld.relaxed.sys.global.v2.u64 {%0,%1}, [%2];"
               : "=l"(v.x), "=l"(v.y)
               : "l"(p)
               : "memory");
  return v;
}

__device__ inline void store_system(ulonglong2* p, ulonglong2 v) {
  asm volatile("st.relaxed.sys.global.v2.u64 [%0], {%1,%2};" ::"l"(p), "l"(v.x), "l"(v.y)
               : "memory");
}

__device__ inline u64 wall_nanoseconds() {
  u64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

}  // namespace capy
