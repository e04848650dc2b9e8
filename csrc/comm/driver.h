// What the link needs of the driver beyond the CUDA runtime: waits that take no SM, and device
// memory that two processes share.
#pragma once

#include "common/views.h"

namespace capy {

// Writes `value` once the stream's earlier work is visible everywhere.
void write_in_stream(uintptr_t address, u32 value, Stream stream);
// Holds the stream up until the 64-bit word has any bit of `mask` set. It has no timeout.
void wait_in_stream(uintptr_t address, u64 mask, Stream stream);

// Allocates device memory, and returns a file descriptor that stands for it. The memory lives until
// every process has closed its descriptor and unmapped it, so no exit can take it from the others.
int create_shareable(size_t bytes);
// Maps it for the bound device, which fails if it is on a card to which that has no peer access.
uintptr_t map_shareable(int descriptor, size_t bytes);
void unmap_shareable(uintptr_t address, size_t bytes);

}  // namespace capy
