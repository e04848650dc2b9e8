// A round of Gated DeltaNet, with a block to each value head of each sequence.
//
// All that does not need this round's projection starts as soon as that GEMM leaves room: the gates
// a and b, loading the state, replaying the committed tokens and storing it again. The state then
// stays in registers.
//
// The states of many sequences do not all fit in the card's registers. Blocks then have half the
// threads, and take the state's values in two slices, so that more of them wait for memory at once.
#include <algorithm>

#include "common/launch.cuh"
#include "common/tree.cuh"
#include "delta_net/gates.cuh"
#include "delta_net/state_tile.cuh"

namespace capy {
namespace {

constexpr int kMostTokens = 64;
// A team is the half warp that holds a head's vector. Each column of a pass has its own.
constexpr int kStateTeams = kStateThreads / kHeadLanes;
static_assert(kMostTreeColumns <= kStateTeams && kStateThreads == 32 * kGateParts);

struct Shared {
  float taps[kTaps][3][kDeltaDim];
  float gain[kDeltaDim];
  uint4 past[kTaps - 1][3][kHeadLanes];  // The inputs before the pass's first column.
  float2 gate_parts[kMostTokens][kGateParts];
  float2 gates[kMostTokens];  // decay and beta
  u32 skipped[kMostTokens];
  float decay_rate, dt_bias;
};

// The column before on the path that `skipped` describes. The anchor's is -1, and so on back.
__device__ inline int parent_of(int column, u32 skipped) {
  return skipped && column > 0 ? 31 - __clz(~skipped & (1 << column) - 1) : column - 1;
}

// By the whole block. `from(n)` and `to(n)` give the places of the n-th of `count` structures.
template <int kThreads, class From, class To, class Copy>
__device__ __forceinline__ void copy_each(int count, From from, To to, Copy copy) {
  constexpr int kChunks = sizeof *from(0) / sizeof(uint4);
#pragma unroll 2
  for (int i = thread_index(); i < count * kChunks; i += kThreads) {
    copy(reinterpret_cast<uint4*>(to(i / kChunks)) + i % kChunks,
         reinterpret_cast<const uint4*>(from(i / kChunks)) + i % kChunks);
  }
}

// Half a warp convolves one of a column's q, k and v. The columns before `first` are in `past`.
__device__ __forceinline__ Eight convolve(const Shared& shared, const Column* columns, int first,
                                          int column, int kind, int lane) {
  const u32 skipped = shared.skipped[column];
  Eight sum = {};
#pragma unroll 2
  for (int tap = kTaps - 1; tap >= 0; --tap, column = parent_of(column, skipped)) {
    const int at = column - first;
    const auto& inputs = at < 0 ? shared.past[kTaps - 1 + at] : columns[at].record.inputs;
    sum = sum + Eight::unpack(inputs[kind][lane]) * Eight::load(shared.taps[tap][kind] + 8 * lane);
  }
  return activate(sum, kind < 2);
}

// What the state gives a column's query once it has taken that column in, by half a warp.
__device__ __forceinline__ Eight output_of(const Column& column, int lane) {
  const auto own = [&](const float4* vector) { return Eight::load(&vector[2 * lane].x); };
  const Update& update = column.record.update;
  const float overlap =
      lane_sum(own(update.key).dot(own(column.query)), kHeadLanes, half_warp_mask());
  const Eight delta = own(update.delta), earlier = own(column.value);
  return Eight::of([&](int i) {
    return fmaf(delta[i], overlap, __fmul_rn(update.decay, earlier[i])) * kQueryScale;
  });
}

// Leaves each column's delta and S q, for the values that `state` holds.
template <bool kHalf>
__device__ __forceinline__ void run_columns(StateTile<kHalf>& state, const Shared& shared,
                                            Column* columns, int first, int count, int stop) {
  // A bit for each column. Only a tree sets any, and it takes one pass.
  u32 off_trunk = __reduce_or_sync(kAllLanes, shared.skipped[thread_index() % 32]);
#pragma unroll 1
  for (int n = 0; n < count; ++n) {
    const float2 gates = shared.gates[first + n];
    const u32 own = 1 << n, branch = off_trunk & ~shared.skipped[n] & own - 1;
    if (branch) off_trunk |= own;  // Nothing below a side branch is on the trunk.
    // The last column has no child, so the state need not take it in.
    if (off_trunk & own || first + n + 1 == stop) {
      state.read(columns[n], gates, columns, branch);
    } else {
      state.advance(columns[n], gates);
    }
  }
}

// With two slices there is one pass, and the gates are made apart.
template <bool kHalf, int kSlices>
__global__ void __maxnreg__(kSlices > 1 ? 168 : CAPY_BY_TARGET(152, 128, 152))
    round_kernel(const __grid_constant__ DeltaRound op) {
  constexpr int kThreads = kStateThreads / kSlices, kTeams = kThreads / kHeadLanes;
  const bool gates_apart = kSlices > 1 || op.gates_apart;
  extern __shared__ __align__(16) u8 column_bytes[];
  __shared__ __align__(16) Shared shared;
  Column* const columns = reinterpret_cast<Column*>(column_bytes);
  const DeltaRule& rule = op.rule;
  const int head = blockIdx.x;
  int lane = threadIdx.x % kHeadLanes, team = threadIdx.x / kHeadLanes;
  const Span span = op.spans[blockIdx.y];
  const auto channel = [&](int kind) {
    return convolved_head(rule, head, kind) * kDeltaDim + 8 * lane;
  };
  const auto record = [&](int column) { return op.record(span, column, head); };
  const auto kept = [&](int depth) { return record(column_at(depth, span.skipped)); };
  const StoredMatrix<kHalf> matrix(op.state, span.seq_id, head);

  if (!gates_apart) matrix.prefetch();
  // The second slice replays when the columns are in use, so it needs room behind them.
  const auto staged = [&](int n) {
    return kSlices > 1 ? reinterpret_cast<Update*>(columns + op.pass_columns) + n
                       : &columns[n].record.update;
  };
  const auto fetch_updates = [&](int first) {
    copy_each<kThreads>(
        min(op.pass_columns, span.commit - first), [&](int n) { return &kept(first + n)->update; },
        staged, start_chunk_copy);
  };
  StateTile<kHalf> state;
  // `is_staged` is whether the first updates are in shared memory.
  const auto replay = [&](bool is_staged) {
    for (int first = 0; first < span.commit; first += op.pass_columns) {
      const int count = min(op.pass_columns, span.commit - first);
      if (first || !is_staged)
        __syncthreads(), fetch_updates(first), await_all_copies(), __syncthreads();
#pragma unroll 1
      for (int n = 0; n < count; ++n) state.update(*staged(n));
    }
    if (span.commit) state.store(matrix);
  };
  fetch_updates(0);
  const auto history = [&](int tap, int kind) {
    const int position = span.start - (kTaps - 1 - tap);
    return reinterpret_cast<uint4*>(history_row(rule, op.state, span.seq_id, position) +
                                    channel(kind));
  };
#pragma unroll
  for (int turn = 0; turn < kSlices; ++turn) {
    const int job = turn * kTeams + team, tap = job / 3, kind = job % 3;
    const float* constants = tap < kTaps ? rule.convolution + tap * rule.channels() + channel(kind)
                                         : rule.gain + 8 * lane;
    if (job <= 3 * kTaps) {
      float* place = (tap < kTaps ? shared.taps[tap][kind] : shared.gain) + 8 * lane;
      start_chunk_copy(place, constants), start_chunk_copy(place + 4, constants + 4);
    }
    // The convolution's last inputs are in the kept records, or if those are too few, in the
    // history.
    if (const int depth = span.commit - (kTaps - 1 - tap); tap < kTaps - 1) {
      start_chunk_copy(&shared.past[tap][kind][lane],
                       depth >= 0 ? &kept(depth)->inputs[kind][lane] : history(tap, kind));
    }
  }
  if (!gates_apart && threadIdx.x == kThreads - 1) {
    start_word_copy(&shared.decay_rate, rule.decay_rate + head);
    start_word_copy(&shared.dt_bias, rule.dt_bias + head);
  }
  const bool has_tree = op.skipped.data && threadIdx.x < span.count;
  const u32 own_skipped = has_tree ? op.skipped[blockIdx.y][threadIdx.x] : 0;
  if (!gates_apart) {
    const GateRows rows(rule, head, threadIdx.x / 32);
#pragma unroll 1
    for (int t = 0; t < span.count; t += kGateTokens)
      rows.multiply(op.x, blockIdx.y * op.width + t, span.count - t, shared.gate_parts + t);
  }
  state.load(matrix, 0);
  if (threadIdx.x < kMostTokens) shared.skipped[threadIdx.x] = own_skipped;
  await_all_copies();
  const bool owns_key_head = head % (rule.value_heads / rule.key_heads) == 0;
#pragma unroll
  for (int turn = 0; turn < kSlices; ++turn) {
    const int job = turn * kTeams + team, tap = job / 3, kind = job % 3;
    if (tap < kTaps - 1 && kTaps - 1 - tap <= span.commit && (kind == 2 || owns_key_head))
      *history(tap, kind) = shared.past[tap][kind][lane];
  }
  __syncthreads();
  if (!gates_apart && threadIdx.x < span.count) {
    shared.gates[threadIdx.x] =
        gates_of(shared.gate_parts[threadIdx.x], shared.decay_rate, shared.dt_bias);
  }
  replay(true);
  await_previous_kernel();
  release_next_kernel();

  for (int first = 0; first < op.width; first += op.pass_columns) {
    lane = thread_index() % kHeadLanes, team = thread_index() / kHeadLanes;
    const int count = min(op.pass_columns, span.count - first);
    if (team < count) {
      const bf16* projected = op.projected[blockIdx.y * op.width + first + team];
      uint4 inputs[3];
#pragma unroll
      for (int i = 0; i < 3; ++i)
        inputs[i] = *reinterpret_cast<const uint4*>(projected + channel(i));
      const bool fetches_gates = gates_apart && lane == 0;
      const float2 gates = fetches_gates ? record(first + team)->update.next_gates : float2{};
      columns[team].z[lane] =
          reinterpret_cast<const uint4*>(projected + rule.channels() + head * kDeltaDim)[lane];
#pragma unroll
      for (int i = 0; i < 3; ++i) columns[team].record.inputs[i][lane] = inputs[i];
      if (fetches_gates) shared.gates[first + team] = gates;
    }
    __syncthreads();
    if (int(threadIdx.x) < count)
      columns[threadIdx.x].record.update.decay = shared.gates[first + threadIdx.x].x;

#pragma unroll 1
    for (int job = team; job < 3 * count; job += kTeams) {
      Column& own = columns[job / 3];
      float4* vector = job % 3 == 0 ? own.query : job % 3 == 1 ? own.record.update.key : own.value;
      convolve(shared, columns, first, first + job / 3, job % 3, lane).store(&vector[2 * lane].x);
    }
    __syncthreads();

#pragma unroll 1
    for (int slice = 0; slice < kSlices; ++slice) {
      if (slice) state.load(matrix, slice * kThreads), replay(span.commit <= op.pass_columns);
      run_columns(state, shared, columns, first, count, span.count);
    }
    __syncthreads();

    lane = thread_index() % kHeadLanes, team = thread_index() / kHeadLanes;
    if (team < min(op.pass_columns, op.width - first)) {
      const int row = blockIdx.y * op.width + first + team;
      const uint4 z = team < count ? columns[team].z[lane] : uint4{};
      const Eight mixed = team < count ? output_of(columns[team], lane) : Eight{};
      gated_norm(mixed, Eight::load(shared.gain + 8 * lane), Eight::unpack(z), rule.eps)
          .store(op.out.at(row, head * kDeltaDim + 8 * lane));
    }
    copy_each<kThreads>(
        count, [&](int n) { return &columns[n].record; }, [&](int n) { return record(first + n); },
        [](uint4* to, const uint4* from) { *to = *from; });
    if (kSlices > 1) return;
    if (first + op.pass_columns >= span.count) continue;
    if (team < 3 * (kTaps - 1)) {
      const Record& last = columns[count - (kTaps - 1) + team / 3].record;
      shared.past[team / 3][team % 3][lane] = last.inputs[team % 3][lane];
    }
    __syncthreads();
  }
}

}  // namespace

void delta_round(Activations<const bf16> x, Rows<const bf16> projected, const DeltaRule& rule,
                 const DeltaState& state, Ptr<const Span> spans, Rows<const u32> skipped,
                 int sequences, int width, Activations<bf16> out, int sms, Stream stream) {
  require(width <= kMostTokens && width <= state.round_width, "delta_round: the round is too wide");
  require(rule.hidden % 8 == 0 && rule.hidden <= kMostGateLoads * kGateLoadColumns,
          "delta_round: hidden must be a multiple of 8, up to 8192");
  const int pass_columns = std::min(width, kMostTreeColumns), blocks = rule.value_heads * sequences;
  DeltaRound op{x, projected, rule, state, spans, skipped, width, pass_columns, false, out};
  op.gates_apart = launch_gates(op, sequences, stream);
  const auto launch_in = [&]<int kSlices>() {
    const size_t bytes = pass_columns * (sizeof(Column) + (kSlices > 1) * sizeof(Update));
    launch(state.is_half ? round_kernel<true, kSlices> : round_kernel<false, kSlices>,
           dim3(rule.value_heads, sequences), kStateThreads / kSlices,
           spreading_bytes(blocks, sizeof(Shared), bytes), stream, op);
  };
  // No card's SM has registers for more than two whole blocks.
  if (op.gates_apart && width <= kStateTeams / 2 && blocks > 2 * sms)
    return launch_in.template operator()<2>();
  launch_in.template operator()<1>();
}

}  // namespace capy
