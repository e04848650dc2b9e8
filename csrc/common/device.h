// The device itself: binding, limits, pinned memory and its read bandwidth.
#pragma once

#include "common/views.h"

namespace capy {

// What GeForce cards allow a block, static and dynamic together. The compiler checks only the
// former, and Hopper would allow more than twice as much.
constexpr size_t kSharedBytesLimit = 101376;

void check(cudaError_t status);
void bind_device(int index);
void set_device_flags(unsigned flags);
void set_stack_bytes(size_t bytes);

// Has the driver choose the code for the bound device, and compile it if that is PTX. Returns the
// target of that code, such as 86.
int load_kernels();

// A point in a stream's work. A wait refers to the latest `record` before it, or if a graph holds
// the wait, before that graph's launch.
class Event {
 public:
  Event();
  Event(const Event&) = delete;
  ~Event();

  void record(Stream stream);
  void hold_up(Stream stream) const;

 private:
  cudaEvent_t handle_;
};

// By a copy engine, between the device and pinned memory.
void start_copy(void* to, const void* from, size_t bytes, Stream stream);

// `target` is that of the code which will copy boxes of `box_rows` rows. The thread must have bound
// its device.
Boxes boxes_of(Rows<const bf16> values, int rows, int columns, int box_rows, int target);

// Returns the device's address for the range.
uintptr_t pin(uintptr_t host, size_t bytes);
void unpin(uintptr_t host);

// Pinned memory of exactly this size, at the same address for the host and the device.
uintptr_t allocate_pinned(size_t bytes);
void free_pinned(uintptr_t host);

// Reads `bytes`, a multiple of 16, as fast as the device can. `sink` is as good as never written.
void read_all(Ptr<const u8> data, size_t bytes, Ptr<int> sink, int blocks, size_t shared_bytes,
              Stream stream);

}  // namespace capy
