// The one way that kernels are launched: within a GeForce card's shared memory, and as dependent
// launches if their code was compiled for that.
#pragma once

#include "common/device.h"

namespace capy {

// Returns the target that the loaded code was compiled for, which may be older than the card.
// Throws if the kernel would take more than kSharedBytesLimit.
int prepare_launch(const void* kernel, size_t dynamic_shared_bytes);

// Blocks that start early crowd onto the first SMs with room, and then hold each other up. With
// this much dynamic shared memory, an SM takes at most its share. Only Hopper has any to spare.
size_t spreading_bytes(int blocks, size_t static_bytes, size_t dynamic_bytes);

// Each source file's kernels are loaded together. This empty one lets `load_kernels` find them.
bool register_source_file(const void* kernel);
static __global__ void source_file_kernel() {}
static const bool kRegistered =
    register_source_file(reinterpret_cast<const void*>(source_file_kernel));

template <class... Params, class... Args>
void launch(void (*kernel)(Params...), dim3 grid, dim3 block, size_t shared_bytes, Stream stream,
            Args... args) {
  const int target = prepare_launch(reinterpret_cast<const void*>(kernel), shared_bytes);
  cudaLaunchAttribute overlap{cudaLaunchAttributeProgrammaticStreamSerialization};
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const unsigned attributes = target >= kFirstTargetWithDependentLaunch;
  const cudaLaunchConfig_t config{grid, block, shared_bytes, stream.handle, &overlap, attributes};
  check(cudaLaunchKernelEx(&config, kernel, args...));
}

}  // namespace capy
