// A round of Gated DeltaNet, with a block to each value head of each sequence.
//
// All that does not need this round's projection starts as soon as that GEMM leaves room: the gates
// a and b, loading the state, replaying the committed tokens and storing it again. The state then
// stays in registers, 4 values x 16 keys to a thread.
//
// The state takes in only the trunk of a tree: the path from the anchor that no later column
// skips. A column on a side branch applies its other ancestors to a copy, a quarter at a time.
#include <algorithm>

#include "common/launch.cuh"
#include "common/tree.cuh"
#include "delta_net/gates.cuh"

namespace capy {
namespace {

constexpr int kThreads = 32 * kGateParts, kGateThreads = 128, kTeams = kThreads / kHeadLanes;
constexpr int kMostTokens = 64, kQuads = kDeltaDim / 4;

struct Update {
  float4 key[kQuads], delta[kQuads];
  float decay, padding;
  float2 next_gates;  // the next round's for this column, if `gates_kernel` makes them
};

// What a round leaves of each column, for the next to commit.
struct Record {
  Update update;
  uint4 inputs[3][kHeadLanes];
};
static_assert(sizeof(Record) == kRecordFloats * sizeof(float));

// A column in shared memory.
struct Column {
  Record record;
  float4 query[kQuads], value[kQuads];  // S q replaces the value.
  uint4 z[kHeadLanes];
};

struct Shared {
  float taps[kTaps][3][kDeltaDim];
  float gain[kDeltaDim];
  uint4 past[kTaps - 1][3][kHeadLanes];  // The inputs before the pass's first column.
  float2 gate_parts[kMostTokens][kGateParts];
  float2 gates[kMostTokens];  // decay and beta
  u32 skipped[kMostTokens];
  float decay_rate, dt_bias;
};

struct Round {
  Activations<const bf16> x;
  Rows<const bf16> projected;
  DeltaRule rule;
  DeltaState state;
  const Span* spans;
  Rows<const u32> skipped;
  int width;
  int pass_columns;  // So many fit in shared memory: any whole tree.
  bool gates_apart;
  Activations<bf16> out;

  __device__ Record* record(const Span& span, int column, int head) const {
    return reinterpret_cast<Record*>(state.records[span.seq_id]) + column * rule.value_heads + head;
  }
};

// The column before on the path that `skipped` describes. The anchor's is -1, and so on back.
__device__ inline int parent_of(int column, u32 skipped) {
  return skipped && column > 0 ? 31 - __clz(~skipped & (1 << column) - 1) : column - 1;
}

// Replay, the trunk and side branches all go through `take_in`, so they round alike. An FP16 state
// is rounded after every token, or it would show where rounds were cut.
template <bool kHalf>
class StateTile {
 public:
  using Stored = StoredMatrix<kHalf>;
  struct alignas(2 * sizeof(typename Stored::Pair)) Quad {
    typename Stored::Pair low, high;
  };
  const int value_quad = threadIdx.x / 8, key_lane = threadIdx.x % 8;

  __device__ void load(const Stored& matrix) {
#pragma unroll
    for (int i = 0; i < 16; ++i) s_[i % 4][i / 4] = widen(place(matrix, i));
  }

  __device__ void store(const Stored& matrix) const {
#pragma unroll
    for (int i = 0; i < 16; ++i) place(matrix, i) = narrow(s_[i % 4][i / 4]);
  }

  __device__ void update(const Update& u) {
    const float4 delta = u.delta[value_quad];
#pragma unroll
    for (int i = 0; i < 4; ++i) take_in(s_[i], u.key[8 * i + key_lane], delta, u.decay);
  }

  // Reads the state for a column of the trunk, and takes that column in.
  __device__ void advance(Column& column, float2 gates) {
    float4 keys[4];
    Sums with_key = {}, with_query = {};
#pragma unroll
    for (int i = 0; i < 4; ++i)
      add_products(with_key, s_[i], keys[i] = column.record.update.key[8 * i + key_lane]);
#pragma unroll
    for (int i = 0; i < 4; ++i) add_products(with_query, s_[i], column.query[8 * i + key_lane]);
    write(column, gates, with_key, with_query);
    const float4 delta = column.record.update.delta[value_quad];
#pragma unroll
    for (int i = 0; i < 4; ++i) take_in(s_[i], keys[i], delta, gates.x);
  }

  // Reads it as it would be after the columns in `branch`, which has a bit for each.
  __device__ void read(Column& column, float2 gates, const Column* columns, u32 branch) const {
    Sums with_key = {}, with_query = {};
    const auto add = [&](const Quarter& s, int quad) {
      add_products(with_key, s, column.record.update.key[quad]);
      add_products(with_query, s, column.query[quad]);
    };
    const auto earliest = [&](u32 bits) -> const Update& {
      return columns[__ffs(bits) - 1].record.update;
    };
    // Most branches are short. Their first column stands outside the loop, and makes the copy.
    if (branch) {
      const Update& first = earliest(branch);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int quad = 8 * i + key_lane;
        Quarter s = {s_[i][0], s_[i][1], s_[i][2], s_[i][3]};
        take_in(s, first.key[quad], first.delta[value_quad], first.decay);
#pragma unroll 1
        for (u32 rest = branch & branch - 1; rest; rest &= rest - 1) {
          const Update& u = earliest(rest);
          take_in(s, u.key[quad], u.delta[value_quad], u.decay);
        }
        add(s, quad);
      }
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) add(s_[i], 8 * i + key_lane);
    }
    write(column, gates, with_key, with_query);
  }

 private:
  // Each has an element for each of the thread's values.
  using Quarter = float4[4];
  using Sums = float[4];

  __device__ static void take_in(Quarter& s, float4 k, float4 delta, float decay) {
    const float deltas[4] = {delta.x, delta.y, delta.z, delta.w};
#pragma unroll
    for (int v = 0; v < 4; ++v) {
      const auto entry = [&](float old, float key) {
        return fmaf(deltas[v], key, __fmul_rn(old, decay));
      };
      s[v] = widen(
          narrow({entry(s[v].x, k.x), entry(s[v].y, k.y), entry(s[v].z, k.z), entry(s[v].w, k.w)}));
    }
  }

  __device__ static void add_products(Sums& sums, const Quarter& s, float4 b) {
#pragma unroll
    for (int v = 0; v < 4; ++v)
      sums[v] = fmaf(s[v].w, b.w, fmaf(s[v].z, b.z, fmaf(s[v].y, b.y, fmaf(s[v].x, b.x, sums[v]))));
  }

  // Each step halves the sums that a lane holds, until it has all of sum `key_lane % 4`.
  __device__ float total(Sums& sums) const {
#pragma unroll
    for (int step = 2; step; step /= 2) {
#pragma unroll
      for (int i = 0; i < step; ++i) {
        const bool upper = key_lane & step;
        const float sent = upper ? sums[i] : sums[i + step];
        sums[i] = (upper ? sums[i + step] : sums[i]) + __shfl_xor_sync(kAllLanes, sent, step);
      }
    }
    return sums[0] + __shfl_xor_sync(kAllLanes, sums[0], 4);
  }

  // Leaves the column's delta and S q.
  __device__ void write(Column& column, float2 gates, Sums& with_key, Sums& with_query) const {
    float& value = (&column.value[value_quad].x)[key_lane % 4];
    const float given = value, delta = gates.y * fmaf(-gates.x, total(with_key), given);
    const float answer = total(with_query);
    if (key_lane < 4) (&column.record.update.delta[value_quad].x)[key_lane] = delta, value = answer;
    __syncwarp();
  }

  __device__ Quad& place(const Stored& matrix, int i) const {
    return reinterpret_cast<Quad*>(
        matrix.bytes)[(4 * value_quad + i / 4) * kQuads + i % 4 * 8 + key_lane];
  }

  __device__ static Quad narrow(float4 s) {
    return {Stored::narrow(s.x, s.y), Stored::narrow(s.z, s.w)};
  }

  __device__ static float4 widen(Quad quad) {
    const float2 low = Stored::widen(quad.low), high = Stored::widen(quad.high);
    return {low.x, low.y, high.x, high.y};
  }

  Quarter s_[4];
};

// By the whole block. `from(n)` and `to(n)` give the places of the n-th of `count` structures.
template <class From, class To, class Copy>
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

// Its blocks are small enough to run beside the projection's, which those of the round are not.
// Grid: value heads, groups of tokens, sequences.
template <bool kHalf>
__global__ void __launch_bounds__(kGateThreads, 4) gates_kernel(const __grid_constant__ Round op) {
  __shared__ float2 parts[kGateTokens][kGateParts];
  release_next_kernel();
  const int head = blockIdx.x, first = kGateTokens * blockIdx.y;
  const Span span = op.spans[blockIdx.z];
  if (first == 0) StoredMatrix<kHalf>(op.state, span.seq_id, head).prefetch();
#pragma unroll 1
  for (int part = threadIdx.x / 32; part < kGateParts; part += kGateThreads / 32) {
    GateRows(op.rule, head, part)
        .multiply(op.x, blockIdx.z * op.width + first, span.count - first, parts);
  }
  __syncthreads();
  if (int(threadIdx.x) < min(kGateTokens, span.count - first)) {
    op.record(span, first + threadIdx.x, head)->update.next_gates =
        gates_of(parts[threadIdx.x], op.rule.decay_rate[head], op.rule.dt_bias[head]);
  }
  // The last block keeps the chain whole. The others make room.
  if (head + 1 == gridDim.x && blockIdx.y + 1 == gridDim.y) await_previous_kernel();
}

template <bool kHalf>
__global__ void CAPY_BY_TARGET(__maxnreg__(152), __launch_bounds__(kThreads, 2), __maxnreg__(152))
    round_kernel(const __grid_constant__ Round op) {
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

  if (!op.gates_apart) matrix.prefetch();
  const auto fetch_updates = [&](int first) {
    copy_each(
        min(op.pass_columns, span.commit - first), [&](int n) { return &kept(first + n)->update; },
        [&](int n) { return &columns[n].record.update; }, start_chunk_copy);
  };
  fetch_updates(0);
  const int tap = team / 3, kind = team % 3;
  const float* constants =
      tap < kTaps ? rule.convolution + tap * rule.channels() + channel(kind) : rule.gain + 8 * lane;
  if (team <= 3 * kTaps) {
    float* place = (tap < kTaps ? shared.taps[tap][kind] : shared.gain) + 8 * lane;
    start_chunk_copy(place, constants), start_chunk_copy(place + 4, constants + 4);
  }
  // The convolution's last inputs are in the kept records, or if those are too few, in the history.
  const int back = kTaps - 1 - min(tap, kTaps - 2);
  const bool recorded = back <= span.commit;
  uint4* past = reinterpret_cast<uint4*>(
      history_row(rule, op.state, span.seq_id, span.start - back) + channel(kind));
  if (tap < kTaps - 1) {
    start_chunk_copy(&shared.past[tap][kind][lane],
                     recorded ? &kept(span.commit - back)->inputs[kind][lane] : past);
  } else if (threadIdx.x == kThreads - 1) {
    start_word_copy(&shared.decay_rate, rule.decay_rate + head);
    start_word_copy(&shared.dt_bias, rule.dt_bias + head);
  }
  const bool has_tree = op.skipped.data && threadIdx.x < span.count;
  const u32 own_skipped = has_tree ? op.skipped[blockIdx.y][threadIdx.x] : 0;
  if (!op.gates_apart) {
    const GateRows rows(rule, head, threadIdx.x / 32);
#pragma unroll 1
    for (int t = 0; t < span.count; t += kGateTokens)
      rows.multiply(op.x, blockIdx.y * op.width + t, span.count - t, shared.gate_parts + t);
  }
  StateTile<kHalf> state;
  state.load(matrix);
  if (threadIdx.x < kMostTokens) shared.skipped[threadIdx.x] = own_skipped;
  await_all_copies();
  const bool owns_key_head = head % (rule.value_heads / rule.key_heads) == 0;
  if (tap < kTaps - 1 && recorded && (kind == 2 || owns_key_head))
    *past = shared.past[tap][kind][lane];
  __syncthreads();
  if (!op.gates_apart && threadIdx.x < span.count) {
    shared.gates[threadIdx.x] =
        gates_of(shared.gate_parts[threadIdx.x], shared.decay_rate, shared.dt_bias);
  }
  for (int first = 0; first < span.commit; first += op.pass_columns) {
    const int count = min(op.pass_columns, span.commit - first);
    if (first) fetch_updates(first), await_all_copies(), __syncthreads();
#pragma unroll 1
    for (int n = 0; n < count; ++n) state.update(columns[n].record.update);
    __syncthreads();
  }
  if (span.commit) state.store(matrix);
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
      const bool fetches_gates = op.gates_apart && lane == 0;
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

    // A bit for each column. Only a tree sets any, and it takes one pass.
    u32 off_trunk = __reduce_or_sync(kAllLanes, shared.skipped[thread_index() % 32]);
#pragma unroll 1
    for (int n = 0; n < count; ++n) {
      const float2 gates = shared.gates[first + n];
      const u32 own = 1 << n, branch = off_trunk & ~shared.skipped[n] & own - 1;
      if (branch) off_trunk |= own;  // Nothing below a side branch is on the trunk.
      // The last column has no child, so the state need not take it in.
      if (off_trunk & own || first + n + 1 == span.count) {
        state.read(columns[n], gates, columns, branch);
      } else {
        state.advance(columns[n], gates);
      }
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
    copy_each(
        count, [&](int n) { return &columns[n].record; }, [&](int n) { return record(first + n); },
        [](uint4* to, const uint4* from) { *to = *from; });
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
                 int sequences, int width, Activations<bf16> out, Stream stream) {
  static_assert(kMostTreeColumns <= kTeams, "a team takes each column of a pass");
  require(width <= kMostTokens && width <= state.round_width, "delta_round: the round is too wide");
  require(rule.hidden % 8 == 0 && rule.hidden <= 8192,
          "delta_round: hidden must be a multiple of 8, up to 8192");
  const int pass_columns = std::min(width, kMostTreeColumns);
  const size_t bytes =
      spreading_bytes(rule.value_heads * sequences, sizeof(Shared), pass_columns * sizeof(Column));
  // Several sequences have blocks enough to hide each other's waits for the gates' inputs.
  const bool gates_apart = sequences == 1 && width > kGateTokens;
  const Round op{x, projected, rule, state, spans, skipped, width, pass_columns, gates_apart, out};
  if (gates_apart) {
    launch(state.is_half ? gates_kernel<true> : gates_kernel<false>,
           dim3(rule.value_heads, ceil_div(width, kGateTokens), sequences), kGateThreads, 0, stream,
           op);
  }
  launch(state.is_half ? round_kernel<true> : round_kernel<false>,
         dim3(rule.value_heads, sequences), kThreads, bytes, stream, op);
}

}  // namespace capy
