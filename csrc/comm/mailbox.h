// Exchanges between two GPUs through host memory; `comm/mailbox.py` drives them.
#pragma once

#include "common/device.h"

namespace capy {

constexpr int kMailboxRows = 256;
constexpr int kGatherRows = 1152;  // A longer gather takes several launches.
constexpr int kMailboxCounters = kMailboxRows + kGatherRows;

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

// One large exchange at a time, by the copy engines. It is here because torch's streams and
// events take the host longer than a fast card takes to compute what they are meant to overlap.
class BulkExchange {
 public:
  BulkExchange(Ptr<u8> outbox, Ptr<const u8> inbox, size_t capacity, Stream sending,
               Stream receiving)
      : outbox_(outbox),
        inbox_(inbox),
        capacity_(capacity),
        sending_(sending),
        receiving_(receiving) {}

  // Sends `own` once `stream` has made it, and fetches the other rank's share of that number.
  void start(const Mailbox& mailbox, u32 number, Ptr<const void> own, Ptr<void> other, size_t bytes,
             Stream stream);
  void finish(Stream stream) const { received_.hold_up(stream); }

 private:
  u8* const outbox_;
  const u8* const inbox_;
  const size_t capacity_;
  const Stream sending_, receiving_;
  Event ready_, sent_, received_;
};

}  // namespace capy
