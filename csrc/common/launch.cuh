// The one way that kernels are launched: as dependent launches, within sm_120's shared memory.
#pragma once

#include "common/device.h"

namespace capy {

// Throws if the kernel would take more than kSharedBytesLimit.
void prepare_launch(const void* kernel, size_t dynamic_shared_bytes);

template <class... Params, class... Args>
void launch(void (*kernel)(Params...), dim3 grid, dim3 block, size_t shared_bytes, Stream stream,
            Args... args) {
  prepare_launch(reinterpret_cast<const void*>(kernel), shared_bytes);
  cudaLaunchAttribute overlap{cudaLaunchAttributeProgrammaticStreamSerialization};
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{grid, block, shared_bytes, stream.handle, &overlap, 1};
  check(cudaLaunchKernelEx(&config, kernel, args...));
}

}  // namespace capy
