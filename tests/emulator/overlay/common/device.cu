#include <cstdlib>
#include <cstring>

#include "common/device.h"
#include "common/threads.h"

namespace capy {

void bind_device(int) {}
void set_device_flags(unsigned) {}
void set_stack_bytes(size_t) {}
int load_kernels() { return emulator::kTarget; }
Event::Event() {}
Event::~Event() {}
void Event::record(Stream) {}
void Event::hold_up(Stream) const {}
void start_copy(void *to, const void *from, size_t bytes, Stream) {
  memcpy(to, from, bytes);
}
Boxes boxes_of(Rows<const bf16> values, int rows, int columns, int box_rows,
               int) {
  require(uintptr_t(values.data) % 16 == 0 && values.stride % 8 == 0,
          "a tensor map's address and stride must be multiples of 16");
  return {{u8(box_rows)}, values, rows, columns};
}
uintptr_t pin(uintptr_t host, size_t) { return host; }
void unpin(uintptr_t) {}
uintptr_t allocate_pinned(size_t bytes) {
  return uintptr_t(aligned_alloc(256, (bytes | 255) + 1));
}
void free_pinned(uintptr_t host) { free(reinterpret_cast<void *>(host)); }

void read_all(Ptr<const u8>, size_t, Ptr<int>, int, size_t, Stream) {
  throw std::runtime_error("the emulator has no bandwidth to measure");
}

} // namespace capy
