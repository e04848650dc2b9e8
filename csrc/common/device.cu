#include <algorithm>
#include <cstring>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "common/driver_calls.h"
#include "common/launch.cuh"
#include "common/ptx.cuh"

namespace capy {
namespace {

int current_device() {
  int device;
  check(cudaGetDevice(&device));
  return device;
}

std::vector<const void*>& source_files() {
  static std::vector<const void*> kernels;
  return kernels;
}

int device_attribute(cudaDeviceAttr attribute) {
  int value;
  check(cudaDeviceGetAttribute(&value, attribute, current_device()));
  return value;
}

// Shared memory beyond what two overlapping kernels need serves better as L1, for activations.
constexpr int kUsefulSharedBytes = 164 * 1024;

int carveout_percent() {
  const int most = device_attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  return std::min(100, 100 * kUsefulSharedBytes / most);
}

__global__ void read_all_kernel(const uint4* data, size_t count, int* sink) {
  release_and_await();
  const size_t stride = size_t(gridDim.x) * blockDim.x;
  u32 mixed = 0;
  for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += 4 * stride) {
    uint4 v[4] = {};
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      if (i + j * stride < count) v[j] = load_streaming(data + i + j * stride);
    }
#pragma unroll
    for (int j = 0; j < 4; ++j) mixed ^= v[j].x ^ v[j].y ^ v[j].z ^ v[j].w;
  }
  if (mixed == 0x12345678) *sink = 1;
}

}  // namespace

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(status));
}

void bind_device(int index) { check(cudaSetDevice(index)); }
void set_device_flags(unsigned flags) { check(cudaSetDeviceFlags(flags)); }

void set_stack_bytes(size_t bytes) { check(cudaDeviceSetLimit(cudaLimitStackSize, bytes)); }

Event::Event() { check(cudaEventCreateWithFlags(&handle_, cudaEventDisableTiming)); }
Event::~Event() { cudaEventDestroy(handle_); }
void Event::record(Stream stream) { check(cudaEventRecord(handle_, stream.handle)); }

void Event::hold_up(Stream stream) const {
  cudaStreamCaptureStatus status;
  check(cudaStreamIsCapturing(stream.handle, &status));
  const bool in_graph = status != cudaStreamCaptureStatusNone;
  check(cudaStreamWaitEvent(stream.handle, handle_, in_graph ? cudaEventWaitExternal : 0));
}

void start_copy(void* to, const void* from, size_t bytes, Stream stream) {
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream.handle));
}

Boxes boxes_of(Rows<const bf16> values, int rows, int columns, int box_rows, int target) {
  Boxes boxes{{}, values, rows, columns};
  if (target < kFirstTargetWithBulkCopies) return boxes;
  static_assert(sizeof boxes.tensor_map == sizeof(CUtensorMap));
  const u64 sizes[] = {u64(columns), u64(rows)}, stride = values.stride * sizeof(bf16);
  const u32 box[] = {Boxes::kColumns, u32(box_rows)}, steps[] = {1, 1};
  CUtensorMap map;
  CAPY_DRIVER(cuTensorMapEncodeTiled, &map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 2,
              const_cast<bf16*>(values.data), sizes, &stride, box, steps,
              CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
              CU_TENSOR_MAP_L2_PROMOTION_NONE, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  std::memcpy(boxes.tensor_map, &map, sizeof map);
  return boxes;
}

uintptr_t pin(uintptr_t host, size_t bytes) {
  void *start = reinterpret_cast<void*>(host), *mapped;
  check(cudaHostRegister(start, bytes, cudaHostRegisterMapped));
  check(cudaHostGetDevicePointer(&mapped, start, 0));
  return reinterpret_cast<uintptr_t>(mapped);
}

void unpin(uintptr_t host) { check(cudaHostUnregister(reinterpret_cast<void*>(host))); }

uintptr_t allocate_pinned(size_t bytes) {
  void* host;
  check(cudaHostAlloc(&host, bytes, cudaHostAllocMapped));
  return reinterpret_cast<uintptr_t>(host);
}

// Runs from finalisers, where an error has nobody to go to.
void free_pinned(uintptr_t host) { cudaFreeHost(reinterpret_cast<void*>(host)); }

int prepare_launch(const void* kernel, size_t dynamic_shared_bytes) {
  static std::mutex mutex;
  static std::map<std::pair<int, const void*>, cudaFuncAttributes> known;
  const std::lock_guard lock(mutex);
  const std::pair key{current_device(), kernel};
  if (!known.contains(key)) {
    cudaFuncAttributes attributes;
    check(cudaFuncGetAttributes(&attributes, kernel));
    const int most = kSharedBytesLimit - attributes.sharedSizeBytes;
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most));
    // Kernels overlap on an SM only if they agree on how it divides L1 and shared memory.
    if (kernel != reinterpret_cast<const void*>(read_all_kernel)) {
      check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                                 carveout_percent()));
    }
    known[key] = attributes;
  }
  const cudaFuncAttributes& attributes = known[key];
  const size_t total = attributes.sharedSizeBytes + dynamic_shared_bytes;
  if (total > kSharedBytesLimit) {
    throw std::invalid_argument("a kernel asks for " + std::to_string(total) +
                                " bytes of shared memory; a GeForce card has " +
                                std::to_string(kSharedBytesLimit));
  }
  return attributes.ptxVersion;
}

size_t spreading_bytes(int blocks, size_t static_bytes, size_t dynamic_bytes) {
  if (device_attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor) <= kUsefulSharedBytes)
    return dynamic_bytes;
  const int share = ceil_div(blocks, device_attribute(cudaDevAttrMultiProcessorCount));
  return std::max<size_t>(kUsefulSharedBytes / (share + 1), static_bytes + dynamic_bytes) -
         static_bytes;
}

bool register_source_file(const void* kernel) {
  source_files().push_back(kernel);
  return true;
}

int load_kernels() {
  cudaFuncAttributes attributes;
  for (const void* kernel : source_files()) check(cudaFuncGetAttributes(&attributes, kernel));
  return attributes.ptxVersion;
}

void read_all(Ptr<const u8> data, size_t bytes, Ptr<int> sink, int blocks, size_t shared_bytes,
              Stream stream) {
  launch(read_all_kernel, blocks, 512, shared_bytes, stream,
         reinterpret_cast<const uint4*>(data.data), bytes / 16, sink);
}

}  // namespace capy
