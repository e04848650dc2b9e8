#include "comm/driver.h"
#include "common/driver_calls.h"

namespace capy {
namespace {

constexpr auto kByDescriptor = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

CUmemLocation bound_device() {
  CUmemLocation location{CU_MEM_LOCATION_TYPE_DEVICE};
  check(cudaGetDevice(&location.id));
  return location;
}

// A reference that is needed only until a descriptor or a mapping holds the memory.
struct Handle {
  CUmemGenericAllocationHandle value = 0;
  ~Handle() {
    if (value) driver_function<decltype(cuMemRelease)>("cuMemRelease")(value);
  }
};

}  // namespace

void write_in_stream(uintptr_t address, u32 value, Stream stream) {
  CAPY_DRIVER(cuStreamWriteValue32, stream.handle, address, value, CU_STREAM_WRITE_VALUE_DEFAULT);
}

void wait_in_stream(uintptr_t address, u64 mask, Stream stream) {
  CAPY_DRIVER(cuStreamWaitValue64, stream.handle, address, mask, CU_STREAM_WAIT_VALUE_AND);
}

int create_shareable(size_t bytes) {
  const CUmemAllocationProp kind{CU_MEM_ALLOCATION_TYPE_PINNED, kByDescriptor, bound_device()};
  Handle memory;
  int descriptor;
  CAPY_DRIVER(cuMemCreate, &memory.value, bytes, &kind, 0);
  CAPY_DRIVER(cuMemExportToShareableHandle, &descriptor, memory.value, kByDescriptor, 0);
  return descriptor;
}

uintptr_t map_shareable(int descriptor, size_t bytes) {
  const CUmemAccessDesc access{bound_device(), CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  Handle memory;
  CUdeviceptr address;
  CAPY_DRIVER(cuMemImportFromShareableHandle, &memory.value,
              reinterpret_cast<void*>(intptr_t(descriptor)), kByDescriptor);
  CAPY_DRIVER(cuMemAddressReserve, &address, bytes, 0, 0, 0);
  CAPY_DRIVER(cuMemMap, address, bytes, 0, memory.value, 0);
  try {
    CAPY_DRIVER(cuMemSetAccess, address, bytes, &access, 1);
  } catch (const std::runtime_error&) {
    unmap_shareable(address, bytes);
    throw;
  }
  return address;
}

void unmap_shareable(uintptr_t address, size_t bytes) {
  CAPY_DRIVER(cuMemUnmap, address, bytes);
  CAPY_DRIVER(cuMemAddressFree, address, bytes);
}

}  // namespace capy
