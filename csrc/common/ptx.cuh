// Every PTX instruction that the kernels use, named once. All exist on both sm_90 and sm_120.
#pragma once

#include <cuda_fp16.h>

#include <type_traits>

#include "common/views.h"

namespace capy {

// For register limits only: sm_120's code needs a few more registers than sm_90's.
#if __CUDA_ARCH__ >= 1200
#define CAPY_BY_TARGET(sm_90, sm_120) sm_120
#else
#define CAPY_BY_TARGET(sm_90, sm_120) sm_90
#endif

constexpr u32 kAllLanes = 0xffffffff;

// Dependent launch. Every kernel awaits before it writes anything that is not its own, or reads
// what the kernel before it wrote. A GEMM releases only after awaiting, so the kernels behind it
// may read, early, anything that was written before the GEMM. A kernel that precedes a GEMM does
// best to release after awaiting too: the GEMM's blocks then spread evenly over an empty GPU.
__device__ inline void release_next_kernel() { asm volatile("griddepcontrol.launch_dependents;"); }
__device__ inline void await_previous_kernel() {
  asm volatile("griddepcontrol.wait;" ::: "memory");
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

// A block-wide barrier that warps may reach at different places in the code.
__device__ inline void meet_block() { asm volatile("barrier.sync 0;" ::: "memory"); }

// Has a value computed by here, where the compiler would keep its operands alive to do it later.
__device__ inline void settle(float& value) { asm volatile("" : "+f"(value)); }

__device__ inline u32 shared_address(const void* p) { return __cvta_generic_to_shared(p); }

// Orders ordinary accesses before those of the copy engine.
__device__ inline void fence_copy_engine() { asm volatile("fence.proxy.async;" ::: "memory"); }

// Completes a phase each time that the bytes announced by `expect` have been copied.
class CopyBarrier {
 public:
  __device__ void init() {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(shared_address(this)) : "memory");
  }

  __device__ static void publish_inits() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  }

  __device__ void expect(u32 bytes) {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
        "r"(bytes)
        : "memory");
  }

  // `shared::cta` matters: `shared::cluster` becomes a slow subroutine on sm_120.
  __device__ void copy(void* to, const void* from, u32 bytes) {
    asm volatile(
        "cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
            shared_address(to)),
        "l"(from), "r"(bytes), "r"(shared_address(this))
        : "memory");
  }

  // For bytes that are read once: they leave L2 first, so activations stay there.
  __device__ void copy_once(void* to, const void* from, u32 bytes) {
    u64 policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    asm volatile(
        "cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [%0], [%1], %2, [%3], %4;" ::"r"(shared_address(to)),
        "l"(from), "r"(bytes), "r"(shared_address(this)), "l"(policy)
        : "memory");
  }

  __device__ void wait(u32 parity) {
    asm volatile(
        "{ .reg .pred done;\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra again; }" ::"r"(shared_address(this)),
        "r"(parity)
        : "memory");
  }

 private:
  u64 state_;
};

// Four bytes from global to shared memory, without a register or a wait.
__device__ inline void start_word_copy(void* to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(to)), "l"(from)
               : "memory");
}

__device__ inline void await_word_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

__device__ inline void prefetch_to_l2(const void* p, u32 bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(p), "r"(bytes));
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
