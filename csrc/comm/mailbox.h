// Exchanges between two GPUs through host memory; `comm/mailbox.py` drives them.
#pragma once

#include "common/views.h"

namespace capy {

constexpr int kMailboxRows = 256;
constexpr int kMailboxCounters = 2 * kMailboxRows;

// Each rank writes only its own area, of `mailbox_bytes(width)` zeros to begin with. An area's
// first word turns nonzero when its rank gives up waiting; the host may set it to end a wait.
struct Mailbox {
  uintptr_t own, peer;
  Ptr<u32> uses;  // in device memory, so that a graph's replays count on
  int rank, width;
  u64 patience_ns;
};

size_t mailbox_bytes(int width);

void exchange_add_norm(const Mailbox& mailbox, Parts parts, Ptr<const float> residual,
                       Ptr<const float> gain, float eps, Ptr<float> total, Ptr<bf16> normed,
                       Stream stream);
void gather_candidates(const Mailbox& mailbox, Ptr<const i64> candidates, int rows, Ptr<i64> out,
                       Stream stream);

// Says, or waits to hear, that bulk exchange `number` lies in host memory.
void announce_bulk(const Mailbox& mailbox, u32 number, Stream stream);
void await_bulk(const Mailbox& mailbox, u32 number, Stream stream);

}  // namespace capy
