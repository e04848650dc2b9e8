#pragma once

#include "common/device.h"
#include "common/threads.h"

namespace capy {

inline int prepare_launch(const void*, size_t) { return emulator::kTarget; }
inline size_t spreading_bytes(int, size_t, size_t dynamic_bytes) { return dynamic_bytes; }

template <class... Params, class... Args>
void launch(void (*kernel)(Params...), dim3 grid, dim3 block, size_t shared_bytes, Stream,
            Args... args) {
  emulator::run_grid(grid, block, shared_bytes, [&] { kernel(args...); });
}

}  // namespace capy
