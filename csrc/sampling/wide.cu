// Drawing from more tokens than the candidates hold; see `ops/wide_sampling.py`.
#include "common/launch.cuh"
#include "sampling/draw.cuh"

namespace capy {
namespace {

constexpr int kThreads = kBins, kPerThread = kSliceLogits / kThreads, kDigits = 4;
constexpr float kPeakMass = 0x1p37f;
constexpr int kLowMassBits = 19;  // Both halves of a slice's sum then fit 32 bits.
constexpr int kLowBinBits = 24;
// The noise spans less than this, so a token that is further behind cannot win.
constexpr float kReach = 20;

struct WideRows {
  Logits logits;
  Draws draws;
  Candidates best;
  const Search* searches;
};

__device__ inline u32 key_of(float logit) { return order_bits(__float_as_int(logit)) ^ 1u << 31; }

// Calls `body(column, key, (logit - peak) / temperature)` for this thread's tokens above the floor.
template <class Body>
__device__ __forceinline__ void each_token(const WideRows& op, const Rule& rule, Body body) {
  const int row = blockIdx.y, first = blockIdx.x * kSliceLogits + threadIdx.x;
  const Candidate* best = op.best.lists + row * kCandidates;
  const float peak = logit_of(max(best[0], best[(op.best.ranks - 1) * op.best.rows * kCandidates]));
  const u32 floor = op.searches[row].floor;
  float values[kPerThread];
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) {
    const int column = first + i * kThreads;
    values[i] = column < op.logits.width ? op.logits.values[row][column] : -INFINITY;
  }
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) {
    if (values[i] != -INFINITY && key_of(values[i]) >= floor)
      body(first + i * kThreads, key_of(values[i]), (values[i] - peak) / rule.temperature);
  }
}

__global__ void __launch_bounds__(kThreads)
    weigh_kernel(const __grid_constant__ WideRows op, bool by_mass, int digit, i64* bins) {
  __shared__ u32 low[kBins], high[kBins];
  low[threadIdx.x] = high[threadIdx.x] = 0;
  __syncthreads();
  release_and_await();
  const Rule rule = Draw(op.draws, blockIdx.y).rule;
  if (!rule.is_wide()) return;
  const int shift = 8 * (kDigits - 1 - digit);
  const u32 prefix = op.searches[blockIdx.y].prefix;
  each_token(op, rule, [&](int, u32 key, float scaled) {
    if (digit && key >> shift >> 8 != prefix) return;
    const float share = expf(scaled);
    const u64 weight = !by_mass ? 1 : share >= rule.min_p ? u64(share * kPeakMass) : 0;
    const int bin = key >> shift & kBins - 1;
    if (weight) atomicAdd(&low[bin], u32(weight) & (1 << kLowMassBits) - 1);
    if (weight >> kLowMassBits) atomicAdd(&high[bin], u32(weight >> kLowMassBits));
  });
  __syncthreads();
  const u64 sum = (u64(high[threadIdx.x]) << kLowMassBits) + low[threadIdx.x];
  auto* bin = reinterpret_cast<unsigned long long*>(bins + blockIdx.y * kBins + threadIdx.x);
  if (sum) atomicAdd(bin, sum >> kLowBinBits << 32 | sum & (1 << kLowBinBits) - 1);
}

// A block to each row. Thread 0 has the highest bin.
__global__ void __launch_bounds__(kThreads)
    choose_kernel(const i64* bins, int ranks, const __grid_constant__ Draws draws, bool by_mass,
                  int digit, Search* searches) {
  __shared__ i64 warp_sums[kThreads / 32];
  release_and_await();
  const Rule rule = Draw(draws, blockIdx.x).rule;
  const Search search = searches[blockIdx.x];
  const int bin = kBins - 1 - threadIdx.x, lane = threadIdx.x % 32;
  i64 own = 0;
  for (int rank = 0; rank < ranks; ++rank) {
    const u64 word = bins[(rank * gridDim.x + blockIdx.x) * kBins + bin];
    own += (word >> 32 << kLowBinBits) + u32(word);
  }
  i64 through = own, total = 0;
  for (int step = 1; step < 32; step *= 2) {
    const i64 before = __shfl_up_sync(kAllLanes, through, step);
    if (lane >= step) through += before;
  }
  if (lane == 31) warp_sums[threadIdx.x / 32] = through;
  __syncthreads();
  for (int warp = 0; warp < kThreads / 32; ++warp) {
    total += warp_sums[warp];
    if (warp < threadIdx.x / 32) through += warp_sums[warp];
  }
  const i64 target = by_mass ? i64(ceil(double(rule.top_p) * total)) : rule.top_k;
  const i64 missing = digit ? search.missing : min(max(target, i64(1)), total);
  if (through < missing || through - own >= missing) return;
  const i64 prefix = (digit ? search.prefix << 8 : 0) | bin;
  const bool ends = digit == kDigits - 1 && !(by_mass && rule.top_p >= 1);
  searches[blockIdx.x] = {ends ? prefix : search.floor, prefix, missing - (through - own)};
}

__global__ void __launch_bounds__(kThreads)
    noise_kernel(const __grid_constant__ WideRows op, Candidate* out) {
  release_and_await();
  const Draw draw(op.draws, blockIdx.y);
  if (!draw.rule.is_wide()) return;
  Candidate best = kNoCandidate;
  each_token(op, draw.rule, [&](int column, u32, float scaled) {
    if (scaled < -kReach || expf(scaled) < draw.rule.min_p) return;
    const int id = op.logits.ids[column];
    best = max(best, candidate(scaled + draw.rule.noise(id, draw.position), id));
  });
  best = warp_best(best);
  if (threadIdx.x % 32 == 0 && best != kNoCandidate)
    atomicMax(reinterpret_cast<long long*>(out + blockIdx.y * kCandidates), best);
}

__global__ void pick_wide_kernel(Candidates winners, const __grid_constant__ Draws draws,
                                 Rows<int> out) {
  release_and_await();
  const Draw draw(draws, blockIdx.x);
  const Candidate* own = winners.lists + blockIdx.x * kCandidates;
  if (draw.rule.is_wide()) {
    out[draw.sequence][draw.column - draws.first_column] =
        id_of(max(own[0], own[(winners.ranks - 1) * winners.rows * kCandidates]));
  }
}

dim3 slices_of(const Logits& logits, const Draws& draws) {
  return dim3(ceil_div(logits.width, kSliceLogits), draws.rows());
}

}  // namespace

void weigh_digits(const Logits& logits, const Draws& draws, const Candidates& best,
                  Ptr<const Search> searches, bool by_mass, int digit, Ptr<i64> bins,
                  Stream stream) {
  launch(weigh_kernel, slices_of(logits, draws), kThreads, 0, stream,
         WideRows{logits, draws, best, searches}, by_mass, digit, bins);
}

void choose_digit(Ptr<const i64> bins, int ranks, const Draws& draws, bool by_mass, int digit,
                  Ptr<Search> searches, Stream stream) {
  launch(choose_kernel, draws.rows(), kThreads, 0, stream, bins, ranks, draws, by_mass, digit,
         searches);
}

void best_with_noise(const Logits& logits, const Draws& draws, const Candidates& best,
                     Ptr<const Search> searches, Ptr<i64> out, Stream stream) {
  launch(noise_kernel, slices_of(logits, draws), kThreads, 0, stream,
         WideRows{logits, draws, best, searches}, out);
}

void pick_wide(const Candidates& winners, const Draws& draws, Rows<int> out, Stream stream) {
  launch(pick_wide_kernel, draws.rows(), 1, 0, stream, winners, draws, out);
}

}  // namespace capy
