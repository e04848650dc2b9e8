#include <cstring>
#include <stdexcept>

#include "common/device.h"
#include "common/threads.h"

// Saves this coroutine's registers on its stack, and its stack in `from`; then continues `to`.
extern "C" void switch_stack(void** from, void* to);
asm(R"(.text
switch_stack:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi); mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret)");

namespace emulator {
namespace {

constexpr int kMostThreads = 1024, kSavedRegisters = 6;
constexpr size_t kStackBytes = 32 * 1024 + 64;  // the odd part spreads them over the cache

alignas(1024) uint8_t shared[capy::kSharedBytesLimit];
alignas(64) uint8_t stacks[kMostThreads][kStackBytes];
void *scheduler, *paused[kMostThreads];
uint3 indices[kMostThreads];
Warp warps[kMostThreads / 32];
const std::function<void()>* body;
const char* failure;
struct NamedBarrier {
  int arrived, passed;
} named_barriers[16];
int running, living, at_barrier, barriers_passed;

void run_thread() {
  (*body)();
  warp->alive &= ~(1u << lane), --living, progressed = true;
  yield();
}

// Returns whether anything happened.
bool run_warp(int index) {
  warp = &warps[index];
  for (bool any = false;; any = true) {
    progressed = false;
    for (lane = 0; lane < 32; ++lane) {
      if (!(warp->alive >> lane & 1)) continue;
      running = 32 * index + lane, threadIdx = indices[running];
      switch_stack(&scheduler, paused[running]);
      if (failure) throw std::runtime_error(failure);
    }
    if (!progressed) return any;
  }
}

void run_block(unsigned threads, size_t shared_bytes) {
  memset(shared, 0xff, shared_bytes);
  memset(warps, 0, sizeof(Warp) * ((threads + 31) / 32));
  memset(named_barriers, 0, sizeof named_barriers);
  living = threads, at_barrier = 0;
  for (unsigned i = 0; i < threads; ++i) {
    indices[i] = {i % blockDim.x, i / blockDim.x % blockDim.y, i / blockDim.x / blockDim.y};
    warps[i / 32].alive |= 1u << i % 32;
    void** top = reinterpret_cast<void**>(stacks[i] + kStackBytes) - 2;
    *top = reinterpret_cast<void*>(run_thread);
    paused[i] = top - kSavedRegisters;
  }
  while (living) {
    bool any = false;
    for (unsigned w = 0; 32 * w < threads; ++w) any |= run_warp(w);
    if (!any) throw std::runtime_error("every thread of a block is waiting");
  }
}

}  // namespace

void yield() { switch_stack(&paused[running], scheduler); }
uint8_t* dynamic_shared() { return shared; }

void fault(const char* what) {
  for (failure = what;;) yield();
}

void block_barrier() {
  const int mine = barriers_passed;
  for (++at_barrier, progressed = true; barriers_passed == mine;) {
    if (at_barrier < living) {
      yield();
    } else {
      at_barrier = 0, ++barriers_passed;
    }
  }
  progressed = true;
}

void named_barrier(int id, int threads) {
  if (id < 1 || id > 15 || threads % 32) fault("a GPU has no such barrier");
  NamedBarrier& barrier = named_barriers[id];
  const int mine = barrier.passed;
  if (++barrier.arrived == threads) barrier = {0, mine + 1};
  for (progressed = true; barrier.passed == mine;) yield();
  progressed = true;
}

void run_grid(dim3 grid, dim3 block, size_t shared_bytes, const std::function<void()>& thread) {
  const unsigned threads = block.x * block.y * block.z;
  capy::require(threads && threads <= kMostThreads && grid.x && grid.y && grid.z &&
                    grid.y < 65536 && grid.z < 65536 && shared_bytes <= sizeof shared,
                "a GPU would refuse this launch");
  gridDim = grid, blockDim = block, body = &thread, failure = nullptr;
  for (blockIdx.z = 0; blockIdx.z < grid.z; ++blockIdx.z) {
    for (blockIdx.y = 0; blockIdx.y < grid.y; ++blockIdx.y) {
      for (blockIdx.x = 0; blockIdx.x < grid.x; ++blockIdx.x) run_block(threads, shared_bytes);
    }
  }
}

}  // namespace emulator
