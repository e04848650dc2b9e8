#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstring>

#include "comm/driver.h"

namespace capy {

void write_in_stream(uintptr_t address, u32 value, Stream) {
  std::atomic_ref(*reinterpret_cast<u32 *>(address)) = value;
}

void wait_in_stream(uintptr_t address, u64 mask, Stream) {
  while (!(std::atomic_ref(*reinterpret_cast<u64 *>(address)) & mask))
    usleep(100);
}

int create_shareable(size_t bytes) {
  const int descriptor = memfd_create("device", MFD_CLOEXEC);
  require(ftruncate(descriptor, bytes) == 0, "the emulator is out of memory");
  // A card's new memory need not be zeros.
  void *memory = mmap(nullptr, bytes, PROT_WRITE, MAP_SHARED, descriptor, 0);
  memset(memory, 0xff, bytes);
  munmap(memory, bytes);
  return descriptor;
}

uintptr_t map_shareable(int descriptor, size_t bytes) {
  return uintptr_t(
      mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0));
}

void unmap_shareable(uintptr_t address, size_t bytes) {
  munmap(reinterpret_cast<void *>(address), bytes);
}

} // namespace capy
