// What nvcc gives device code without being asked.
#pragma once

#include <cuda_bf16.h>
#include <math.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <type_traits>

#include "common/threads.h"

#undef __shared__
#define __shared__ static
#define __launch_bounds__(...)
#define __maxnreg__(...)
#undef __grid_constant__
#define __grid_constant__
#undef __forceinline__
#define __forceinline__ inline
#define __cosf cosf
#define __sinf sinf
#define __expf expf
#define __logf logf
#define __log2f log2f
#define __popc __builtin_popcount
#define __ffs __builtin_ffs
#define __float_as_int std::bit_cast<int, float>
#define __float_as_uint std::bit_cast<unsigned, float>
#define __int_as_float std::bit_cast<float, int>
#define __uint_as_float std::bit_cast<float, unsigned>

template <class A, class B>
constexpr auto min(A a, B b) {
  return std::min<std::common_type_t<A, B>>(a, b);
}

template <class A, class B>
constexpr auto max(A a, B b) {
  return std::max<std::common_type_t<A, B>>(a, b);
}

inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float __frcp_rn(float x) { return 1 / x; }
inline float __fdividef(float a, float b) { return a / b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline int __float2int_rn(float x) { return isnan(x) ? 0 : lrint(std::clamp(x, -2e9f, 2e9f)); }

inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
  return (uint64_t(high) << 32 | low) >> shift % 32;
}

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selectors) {
  unsigned out = 0;
  for (int i = 0; i < 4; ++i) {
    out |= ((uint64_t(high) << 32 | low) >> 8 * (selectors >> 4 * i & 7) & 255) << 8 * i;
  }
  return out;
}

template <class T, class U>
T atomicAdd(T* total, U value) {
  const T before = *total;
  *total += value;
  return before;
}

template <class T, class U>
T atomicMax(T* most, U value) {
  const T before = *most;
  *most = std::max<T>(before, value);
  return before;
}

inline unsigned atomicInc(unsigned* count, unsigned last) {
  const unsigned before = *count;
  *count = before < last ? before + 1 : 0;
  return before;
}

inline int __clz(unsigned x) { return std::countl_zero(x); }
inline float __fadd_rn(float a, float b) { return a + b; }
inline void __threadfence() {}
inline void __threadfence_system() { __sync_synchronize(); }
inline __nv_bfloat162 __hfma2(__nv_bfloat162 a, __nv_bfloat162 b, __nv_bfloat162 c) {
  return {fma(double(float(a.x)), double(float(b.x)), double(float(c.x))),
          fma(double(float(a.y)), double(float(b.y)), double(float(c.y)))};
}

inline __half2 __hfma2(__half2 a, __half2 b, __half2 c) {
  return {__double2half(fma(double(float(a.x)), double(float(b.x)), double(float(c.x)))),
          __double2half(fma(double(float(a.y)), double(float(b.y)), double(float(c.y))))};
}

inline void __syncthreads() { emulator::block_barrier(); }

inline bool __syncthreads_or(bool vote) {
  static thread_local bool any;  // Blocks run one at a time.
  __syncthreads(), any = false;
  __syncthreads(), any |= vote;
  __syncthreads();
  return any;
}

inline void __syncwarp(unsigned mask = ~0u) {
  emulator::meet(mask, mask, [](auto, unsigned) {});
}

template <class T>
T __shfl_sync(unsigned mask, T value, int source, int width = 32) {
  struct {
    T given, got;
    int source;
  } slot{value, value, emulator::lane / width * width + (source & (width - 1))};
  emulator::meet(mask, slot, [](auto slots, unsigned lanes) {
    for (int i = 0; i < 32; ++i) {
      if (!(lanes >> i & 1)) continue;
      if (!(lanes >> slots[i]->source & 1)) emulator::fault("a shuffle reads an absent lane");
      slots[i]->got = slots[slots[i]->source]->given;
    }
  });
  return slot.got;
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int step) {
  return __shfl_sync(mask, value, emulator::lane ^ step);
}

template <class T>
T __shfl_down_sync(unsigned mask, T value, int step) {
  return __shfl_sync(mask, value, emulator::lane + (emulator::lane + step < 32) * step);
}

template <class T>
T __shfl_up_sync(unsigned mask, T value, int step) {
  return __shfl_sync(mask, value, emulator::lane - (emulator::lane >= step) * step);
}

template <class T, class Operation>
T reduce_lanes(unsigned mask, T value, Operation operation) {
  emulator::meet(mask, value, [&](T** slots, unsigned lanes) {
    T all = *slots[std::countr_zero(lanes)];
    for (unsigned rest = lanes & (lanes - 1); rest; rest &= rest - 1) {
      all = operation(all, *slots[std::countr_zero(rest)]);
    }
    for (; lanes; lanes &= lanes - 1) *slots[std::countr_zero(lanes)] = all;
  });
  return value;
}

template <class T>
T __reduce_max_sync(unsigned mask, T value) {
  return reduce_lanes(mask, value, max<T, T>);
}

template <class T>
T __reduce_min_sync(unsigned mask, T value) {
  return reduce_lanes(mask, value, min<T, T>);
}

inline unsigned __reduce_or_sync(unsigned mask, unsigned value) {
  return reduce_lanes(mask, value, [](unsigned a, unsigned b) { return a | b; });
}

template <class T>
T __reduce_add_sync(unsigned mask, T value) {
  return reduce_lanes(mask, value, std::plus());
}

inline unsigned __ballot_sync(unsigned mask, bool vote) {
  return reduce_lanes(mask, unsigned(vote) << emulator::lane, std::bit_or());
}

inline bool __any_sync(unsigned mask, bool vote) { return __ballot_sync(mask, vote); }
