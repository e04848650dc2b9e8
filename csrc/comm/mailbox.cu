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
// Polling more rows of host memory than this fills the link, and holds up the awaited words.
constexpr int kMostPolledRows = 2;
constexpr int kPollsPerClockRead = 256;
// Reads of one word of host memory are served in turn, which takes a kernel's warps a millisecond.
// If a short wait made them, the other rank would have to wait as long, and so on for ever.
constexpr u64 kNanosecondsPerHostRead = 20'000'000;

using Words = ulonglong2;
constexpr int kCandidateWords = kCandidates / 2;

struct Box {
  Words candidates[2][kGatherRows][kCandidateWords];
  // Then the sums: [2][kMailboxRows][width / 8].
};

__device__ Box* box(uintptr_t address) { return reinterpret_cast<Box*>(address); }

// Returns false if the rank has given up.
template <class Ready>
__device__ bool wait_until(const Mailbox& mailbox, Ready ready) {
  volatile u32& on_host = *reinterpret_cast<u32*>(mailbox.gave_up);
  volatile u32& on_card = mailbox.uses.data[kMailboxCounters - 1];
  u64 started = 0, host_read = 0;
  for (int polls = 1; !ready(); ++polls) {
    if (polls % kPollsPerClockRead) continue;
    if (on_card) return false;
    const u64 now = wall_nanoseconds();
    if (!started) started = host_read = now;
    if (now - host_read < kNanosecondsPerHostRead) continue;
    host_read = now;
    if (on_host || now - started > mailbox.patience_ns) {
      on_host = 1;
      on_card = 1;
      return false;
    }
  }
  return true;
}

template <int kFlagBit>
struct Channel {
  static constexpr u64 kFlag = u64(1) << kFlagBit;
  __device__ static u64 flag(u32 use) { return use & 2 ? 0 : kFlag; }

  __device__ static void send(Words* cell, u32 use, Words words) {
    store_system(cell, {words.x & ~kFlag | flag(use), words.y & ~kFlag | flag(use)});
  }

  __device__ static bool is_of(u32 use, Words words) {
    return (words.x & kFlag) == flag(use) && (words.y & kFlag) == flag(use);
  }

  __device__ static Words without_flags(Words words) {
    return {words.x & ~kFlag, words.y & ~kFlag};
  }

  // A rank that gives up gets its `own` words, since later kernels may use them as indices before
  // the host learns of the failure.
  __device__ static Words receive(const Mailbox& mailbox, const Words* cell, u32 use, Words own) {
    Words words;
    const bool arrived = wait_until(mailbox, [&] { return is_of(use, words = load_system(cell)); });
    return arrived ? without_flags(words) : own;
  }

  // The same by a whole block, of which only one thread keeps looking while the words are missing.
  __device__ static Words receive_quietly(const Mailbox& mailbox, const Words* cell, u32 use,
                                          Words own) {
    const Words words = load_system(cell);
    if (!__syncthreads_or(!is_of(use, words))) return without_flags(words);
    if (threadIdx.x == blockDim.x - 1) receive(mailbox, cell, use, own);
    __syncthreads();
    return receive(mailbox, cell, use, own);
  }
};

// BF16 values travel times 2^-64, which leaves the top exponent bit of anything under 2^65 free.
struct Sums : Channel<14> {
  __device__ static Words encode(const Eight& values) {
    return without_flags(bits_as<Words>((values * 0x1p-64f).pack()));
  }

  __device__ static Eight decode(Words words) {
    return Eight::unpack(bits_as<uint4>(words)) * 0x1p64f;
  }

  __device__ static Words* cell(uintptr_t address, const AddNorm& op, int row, u32 use) {
    return reinterpret_cast<Words*>(box(address) + 1) + op.offset(use % 2 * kMailboxRows + row) / 8;
  }
};

// A block sends its next row before it waits for this one, so both directions of a link are busy.
__global__ void __launch_bounds__(1024) exchange_add_norm_kernel(Mailbox mailbox, AddNorm op) {
  struct Sent {
    Words own;
    u32 use;
  };
  const Eight gains = op.load_gain();
  await_previous_kernel();
  release_next_kernel();
  const int tokens = op.parts.tokens;
  const bool quiet = mailbox.inbox_on_host && tokens > kMostPolledRows;
  u32* uses = mailbox.uses;
  const auto send = [&](int row) -> Sent {
    if (row >= tokens) return {};
    const u32 use = uses[row];
    const Words own = Sums::encode(op.load_parts(row));
    if (op.active()) Sums::send(Sums::cell(mailbox.outbox, op, row, use), use, own);
    return {own, use};
  };
  Sent next = send(blockIdx.x);
  for (int row = blockIdx.x; row < tokens; row += gridDim.x) {
    if (row != blockIdx.x) __syncthreads();
    const auto [own, use] = next;
    next = send(row + gridDim.x);
    const Eight residual = op.load_residual(row);
    const Words* cell = Sums::cell(mailbox.inbox, op, row, use);
    const Words peer = quiet ? Sums::receive_quietly(mailbox, cell, use, own)
                             : Sums::receive(mailbox, cell, use, own);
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
    Channel<31>::send(&box(mailbox.outbox)->candidates[use % 2][row][lane], use, own);
    own_out[row * kCandidateWords + lane] = own;
  }
  for (int row = first; row < rows; row += warps) {
    const u32 use = uses[row];
    const int at = row * kCandidateWords + lane;
    const Words* cell = &box(mailbox.inbox)->candidates[use % 2][row][lane];
    peer_out[at] = Channel<31>::receive(mailbox, cell, use, own_out[at]);
    __syncwarp();
    if (lane == 0) uses[row] = use + 1;
  }
}

}  // namespace

size_t mailbox_bytes(int width) { return sizeof(Box) + 2 * kMailboxRows * width * sizeof(bf16); }

void exchange_add_norm(const Mailbox& mailbox, Parts parts, Ptr<const float> residual,
                       Ptr<const float> gain, float eps, Ptr<float> total, Activations<bf16> normed,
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

}  // namespace capy
