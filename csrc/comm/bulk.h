// A large exchange by the copy engines, which takes no SM from the products that it overlaps.
//
// It is written here because torch's streams and events take the host longer than a fast card takes
// to compute what they are meant to overlap.
#pragma once

#include "comm/driver.h"
#include "common/device.h"

namespace capy {

// A word of host memory that each rank has. The rank's stream writes the low half, with bit 0 and
// bit 1 in turn, and the other rank's stream waits for that bit. The host ends every wait, now and
// later, by setting the high half, which no stream overwrites.
class Signal {
 public:
  void raise(uintptr_t own, Stream stream) { write_in_stream(own, 1 << raised_++ % 2, stream); }
  void await(uintptr_t peer, Stream stream) {
    wait_in_stream(peer, 1 << awaited_++ % 2 | ~u64(0) << 32, stream);
  }

 private:
  u32 raised_ = 0, awaited_ = 0;
};

class BulkExchange {
 public:
  static constexpr int kMostPieces = 7;
  // One says that the rank is ready to receive, and the others that a piece has been sent.
  static constexpr int kSignals = 1 + kMostPieces;

  BulkExchange(uintptr_t own_signals, uintptr_t peer_signals, Stream sending, Stream receiving)
      : own_(own_signals), peer_(peer_signals), sending_(sending), receiving_(receiving) {}

  // Once both ranks' streams have come this far, copies `own` to the outbox. If there is an
  // `other`, the inbox is copied to it, piece by piece as the other rank fills it.
  void start(const u8* own, u8* outbox, const u8* inbox, u8* other, size_t bytes, int pieces,
             Stream stream) {
    require(0 < pieces && pieces <= kMostPieces, "an exchange has too many pieces");
    ready_.record(stream);
    ready_.hold_up(sending_);
    ready_.hold_up(receiving_);
    raise(0, sending_);
    await(0, sending_);
    const auto edge = [&](int piece) {
      return piece < pieces ? bytes * piece / pieces / kAlignment * kAlignment : bytes;
    };
    for (int piece = 0; piece < pieces; ++piece) {
      const size_t first = edge(piece), size = edge(piece + 1) - first;
      start_copy(outbox + first, own + first, size, sending_);
      raise(1 + piece, sending_);
      await(1 + piece, receiving_);
      if (other) start_copy(other + first, inbox + first, size, receiving_);
    }
    sent_.record(sending_);
    sent_.hold_up(receiving_);
    done_.record(receiving_);
  }

  void finish(Stream stream) const { done_.hold_up(stream); }

 private:
  static constexpr size_t kAlignment = 256;

  void raise(int i, Stream stream) { signals_[i].raise(own_ + i * sizeof(u64), stream); }
  void await(int i, Stream stream) { signals_[i].await(peer_ + i * sizeof(u64), stream); }

  const uintptr_t own_, peer_;
  const Stream sending_, receiving_;
  Signal signals_[kSignals];
  Event ready_, sent_, done_;
};

}  // namespace capy
