// Every 8-byte word carries its own one-bit flag, so data needs no fence, no second message and no
// more than the 8-byte atomicity that PCIe gives, and it travels at full density.
//
// Each row (a token) has two cells, used in turn and always written whole. Use n of a row goes to
// cell n % 2 with flag (n / 2 + 1) % 2, so what it replaces has the other flag. A rank starts use
// n + 2 only after hearing the other's n + 1, which was sent after n had been read.
#include "comm/mailbox.h"
#include "common/launch.cuh"
#include "norm/add_norm.cuh"
#include "sampling/sampling.h"

namespace capy {
namespace {

// Spinning blocks must all be resident at once, on a card with as few as 36 SMs.
constexpr int kMostBlocks = 32;
constexpr int kPollsPerClockRead = 256;

using Words = ulonglong2;
constexpr int kCandidateWords = kCandidates / 2;

struct Area {
  volatile u32 gave_up;
  alignas(128) volatile u32 bulk_number;
  alignas(128) Words candidates[2][kGatherRows][kCandidateWords];
  // Then the sums: [2][kMailboxRows][width / 8].
};

__device__ Area* area(uintptr_t address) { return reinterpret_cast<Area*>(address); }

template <class Ready>
__device__ void wait_until(const Mailbox& mailbox, Ready ready) {
  u64 started = 0;
  for (int polls = 1; !ready(); ++polls) {
    if (polls % kPollsPerClockRead) continue;
    const u64 now = wall_nanoseconds();
    if (!started) started = now;
    if (area(mailbox.own)->gave_up || now - started > mailbox.patience_ns) {
      area(mailbox.own)->gave_up = 1;
      return;
    }
  }
}

template <int kFlagBit>
struct Channel {
  static constexpr u64 kFlag = u64(1) << kFlagBit;
  __device__ static u64 flag(u32 use) { return use & 2 ? 0 : kFlag; }

  __device__ static void send(Words* cell, u32 use, Words words) {
    store_system(cell, {words.x & ~kFlag | flag(use), words.y & ~kFlag | flag(use)});
  }

  __device__ static Words receive(const Mailbox& mailbox, const Words* cell, u32 use) {
    Words words;
    wait_until(mailbox, [&] {
      words = load_system(cell);
      return (words.x & kFlag) == flag(use) && (words.y & kFlag) == flag(use);
    });
    return {words.x & ~kFlag, words.y & ~kFlag};
  }
};

// BF16 values travel times 2^-64, which leaves the top exponent bit of anything under 2^65 free.
struct Sums : Channel<14> {
  __device__ static Words encode(const Eight& values) {
    const Words words = bits_as<Words>((values * 0x1p-64f).pack());
    return {words.x & ~kFlag, words.y & ~kFlag};
  }

  __device__ static Eight decode(Words words) {
    return Eight::unpack(bits_as<uint4>(words)) * 0x1p64f;
  }

  __device__ static Words* cell(uintptr_t address, int width, int row, u32 use) {
    return reinterpret_cast<Words*>(area(address) + 1) +
           (use % 2 * kMailboxRows + row) * (width / 8) + threadIdx.x;
  }
};

__global__ void __launch_bounds__(1024) exchange_add_norm_kernel(Mailbox mailbox, AddNorm op) {
  const Eight gains = op.load_gain();
  await_previous_kernel();
  release_next_kernel();
  const int width = mailbox.width, tokens = op.parts.tokens;
  u32* uses = mailbox.uses;
  Words own;
  // Backwards, so that `own` is left holding the row that is finished first.
  for (int row = blockIdx.x + (tokens - 1 - blockIdx.x) / gridDim.x * gridDim.x; row >= 0;
       row -= gridDim.x) {
    const u32 use = uses[row];
    own = Sums::encode(op.load_parts(row));
    if (op.active()) Sums::send(Sums::cell(mailbox.own, width, row, use), use, own);
  }
  for (int row = blockIdx.x; row < tokens; row += gridDim.x) {
    if (row != blockIdx.x) {
      __syncthreads();
      own = Sums::encode(op.load_parts(row));
    }
    const u32 use = uses[row];
    const Eight residual = op.load_residual(row);
    const Words peer =
        op.active() ? Sums::receive(mailbox, Sums::cell(mailbox.peer, width, row, use), use) : own;
    op.finish(row, residual + add_shares(Sums::decode(own), Sums::decode(peer)), gains);
    if (threadIdx.x == 0) uses[row] = use + 1;
  }
}

// Each warp takes whole rows, and sends them all before it waits. Candidates keep bit 31 clear.
__global__ void gather_candidates_kernel(Mailbox mailbox, const Words* candidates, int rows,
                                         Words* own_out, Words* peer_out) {
  static_assert(kCandidateWords == 32);
  release_and_await();
  const int first = blockIdx.x * blockDim.y + threadIdx.y, warps = gridDim.x * blockDim.y;
  const int lane = threadIdx.x;
  u32* uses = mailbox.uses.data + kMailboxRows;
  for (int row = first; row < rows; row += warps) {
    const u32 use = uses[row];
    const Words own = candidates[row * kCandidateWords + lane];
    Channel<31>::send(&area(mailbox.own)->candidates[use % 2][row][lane], use, own);
    own_out[row * kCandidateWords + lane] = own;
  }
  for (int row = first; row < rows; row += warps) {
    const u32 use = uses[row];
    peer_out[row * kCandidateWords + lane] =
        Channel<31>::receive(mailbox, &area(mailbox.peer)->candidates[use % 2][row][lane], use);
    __syncwarp();
    if (lane == 0) uses[row] = use + 1;
  }
}

__global__ void announce_bulk_kernel(Mailbox mailbox, u32 number) {
  await_previous_kernel();
  __threadfence_system();
  area(mailbox.own)->bulk_number = number;
}

__global__ void await_bulk_kernel(Mailbox mailbox, u32 number) {
  await_previous_kernel();
  wait_until(mailbox, [&] { return int(area(mailbox.peer)->bulk_number - number) >= 0; });
  __threadfence_system();
}

}  // namespace

size_t mailbox_bytes(int width) { return sizeof(Area) + 2 * kMailboxRows * width * sizeof(bf16); }

void exchange_add_norm(const Mailbox& mailbox, Parts parts, Ptr<const float> residual,
                       Ptr<const float> gain, float eps, Ptr<float> total, Ptr<bf16> normed,
                       Stream stream) {
  require(parts.width == mailbox.width && parts.tokens <= kMailboxRows,
          "the sum does not fit the mailbox");
  const AddNorm op{parts, residual, gain, eps, total, normed};
  launch(exchange_add_norm_kernel, std::min(parts.tokens, kMostBlocks), op.threads(), 0, stream,
         mailbox, op);
}

void gather_candidates(const Mailbox& mailbox, Ptr<const i64> candidates, int rows, Ptr<i64> out,
                       Stream stream) {
  constexpr int kWarps = 8;
  for (int first = 0; first < rows; first += kGatherRows) {
    const int count = std::min(rows - first, kGatherRows);
    const auto share = [&](int rank) {
      return reinterpret_cast<Words*>(out.data + (size_t(rank) * rows + first) * kCandidates);
    };
    launch(gather_candidates_kernel, std::min(ceil_div(count, kWarps), kMostBlocks),
           dim3(32, kWarps), 0, stream, mailbox,
           reinterpret_cast<const Words*>(candidates.data + size_t(first) * kCandidates), count,
           share(mailbox.rank), share(1 - mailbox.rank));
  }
}

void BulkExchange::start(const Mailbox& mailbox, u32 number, Ptr<const void> own, Ptr<void> other,
                         size_t bytes, Stream stream) {
  require(bytes <= capacity_, "the share does not fit the mailbox");
  ready_.record(stream);
  ready_.hold_up(sending_);
  start_copy(outbox_, own, bytes, sending_);
  launch(announce_bulk_kernel, 1, 1, 0, sending_, mailbox, number);
  sent_.record(sending_);
  sent_.hold_up(receiving_);
  launch(await_bulk_kernel, 1, 1, 0, receiving_, mailbox, number);
  start_copy(other, inbox_, bytes, receiving_);
  received_.record(receiving_);
}

}  // namespace capy
