// Calls into the CUDA driver, for what the runtime lacks.
#pragma once

#include <cuda.h>

#include <string>

#include "common/device.h"

namespace capy {

// The extension must load where there is no driver, so it looks these functions up when called.
template <class Function>
Function* driver_function(const char* name) {
  constexpr int kApiVersion = 12000;
  void* function;
  check(cudaGetDriverEntryPointByVersion(name, &function, kApiVersion, cudaEnableDefault));
  if (!function) throw std::runtime_error(std::string("the driver lacks ") + name);
  return reinterpret_cast<Function*>(function);
}

inline void check_driver(CUresult status, const char* name) {
  if (status == CUDA_SUCCESS) return;
  const char* reason = "unknown error";
  driver_function<decltype(cuGetErrorString)>("cuGetErrorString")(status, &reason);
  throw std::runtime_error(std::string(name) + ": " + reason);
}

#define CAPY_DRIVER(name, ...)                                           \
  do {                                                                   \
    static const auto function = driver_function<decltype(name)>(#name); \
    check_driver(function(__VA_ARGS__), #name);                          \
  } while (false)

}  // namespace capy
