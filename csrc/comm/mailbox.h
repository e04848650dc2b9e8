// Small exchanges between two GPUs, each in one kernel; `comm/mailbox.py` drives them.
#pragma once

#include "common/device.h"

namespace capy {

constexpr int kMailboxRows = 256;
constexpr int kGatherRows = 1152;  // A longer gather takes several launches.
// Each row counts its uses. The last word is the card's own copy of `gave_up`.
constexpr int kMailboxCounters = kMailboxRows + kGatherRows + 1;

struct Mailbox {
  // One rank's outbox is the other's inbox. Each starts as `mailbox_bytes(width)` zeros.
  uintptr_t outbox, inbox;
  bool inbox_on_host;
  // This word of host memory turns nonzero when the rank gives up. The host sets it to end a wait.
  uintptr_t gave_up;
  Ptr<u32> uses;  // These are in device memory, so that a graph's replays count on.
  int rank, width;
  u64 patience_ns;
};

size_t mailbox_bytes(int width);

void exchange_add_norm(const Mailbox& mailbox, Parts parts, Ptr<const float> residual,
                       Ptr<const float> gain, float eps, Ptr<float> total, Activations<bf16> normed,
                       Stream stream);
void gather_candidates(const Mailbox& mailbox, Ptr<const i64> candidates, int rows, Ptr<i64> out,
                       Stream stream);

}  // namespace capy
