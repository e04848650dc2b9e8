// A block's threads as coroutines. Each warp runs as far ahead as it can, so
// that a missing barrier shows.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <functional>

inline uint3 threadIdx, blockIdx;
inline dim3 blockDim, gridDim;

#ifndef EMULATED_TARGET
#define EMULATED_TARGET 90
#endif

namespace emulator {

constexpr int kTarget = EMULATED_TARGET;

struct Warp {
  uint32_t alive, arrived, masks[32];
  void *slots[32];
};

inline Warp *warp;
inline int lane;
inline bool progressed;

void run_grid(dim3 grid, dim3 block, size_t shared_bytes,
              const std::function<void()> &thread);
void yield();
void block_barrier();
void named_barrier(int id, int threads);
uint8_t *dynamic_shared();
[[noreturn]] void fault(const char *what);

// Waits for the lanes of `mask`. The last to come calls `combine` with all
// their slots.
template <class Slot, class Combine>
void meet(uint32_t mask, Slot &slot, Combine combine) {
  Warp &w = *warp;
  const uint32_t own = 1u << lane;
  if (!(mask & own))
    fault("a lane is missing from its own mask");
  w.arrived |= own, w.masks[lane] = mask, w.slots[lane] = &slot,
                    progressed = true;
  while (w.arrived & own) {
    const uint32_t lanes = mask & w.alive;
    bool all = (w.arrived & lanes) == lanes;
    for (int i = 0; all && i < 32; ++i)
      all = !(lanes >> i & 1) || w.masks[i] == mask;
    if (all) {
      combine(reinterpret_cast<Slot **>(w.slots), lanes);
      w.arrived &= ~lanes, progressed = true;
    } else {
      yield();
    }
  }
}

} // namespace emulator
