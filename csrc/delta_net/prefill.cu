// Gated DeltaNet for a prefill, in blocks of up to 32 tokens on the tensor cores.
//
// With G the running sum of log decays within those 32 and D[i][j] = exp(G[i] - G[j]), j <= i:
//   T = inverse(I + strictly_lower(beta K Kᵀ * D)) diag(beta)     P = Q Kᵀ * D
//   Δ = T (V - exp(G) K Sᵀ)     O = exp(G) Q Sᵀ + P Δ
//   S = exp(G_last) S + Δᵀ (exp(G_last - G) K)
// T and P do not depend on S, so `solve` makes them all at once. `scan` then works on the
// transposes, where a warp's 16 rows of S never leave its registers and no warp needs another.
#include "common/copy.cuh"
#include "common/launch.cuh"
#include "delta_net/rule.cuh"
#include "rounding/factors.cuh"
#include "rounding/token.cuh"

namespace capy {
namespace {

constexpr int kChunk = 32, kRowBytes = 2 * kDeltaDim;
constexpr int kScanWarps = 4, kScanStages = 3, kSolveWarps = 4;
constexpr int kGateWarps = 8, kGateRows = 32, kNormPieces = 3;

struct Vectors {
  u8 bytes[kChunk * kRowBytes];  // swizzled BF16 rows; zeros past the last token
};

struct Solved {
  static constexpr int kStride = kChunk + 8;  // keeps `load_matrices` free of bank conflicts
  bf16 t[kChunk][kStride], p[kChunk][kStride];
  float since_start[kChunk], until_end[kChunk];  // exp(G) and exp(G_last - G)
};

struct Prefill {
  const bf16* x;
  Rows<const bf16> projected;
  Factors factors;
  DeltaRule rule;
  DeltaState state;
  const Span* spans;
  const DeltaBlock* blocks;
  int sequences, chunks;
  bool is_short;
  Vectors* vectors;  // [convolved head][chunk]
  Solved* solved;    // [value head][chunk]
  float* gates;      // [chunk][a, b][value head][token]
  bf16* out;

  __host__ __device__ int width() const { return rule.value_heads * kDeltaDim; }
  __device__ bf16* out_at(int token, int column) const {
    return out + size_t(token) * width() + column;
  }

  __device__ bool is_padding(int token) const {
    for (int i = 0; i < sequences; ++i) token -= spans[i].count;
    return token >= 0;
  }

  __device__ const Vectors& vectors_of(int value_head, int kind, int chunk) const {
    return vectors[convolved_head(rule, value_head, kind) * chunks + chunk];
  }

  // The convolution's input `t` tokens after a block's first, which may lie before the span.
  __device__ uint4 input(const DeltaBlock& block, const Span& span, int t, int channel) const {
    const bf16* row = block.offset + t < 0
                          ? history_row(rule, state, span.seq_id, span.start + block.offset + t)
                          : projected[block.row + min(t, block.count - 1)];
    return *reinterpret_cast<const uint4*>(row + channel);
  }

  // That input with its factors. The history has them already.
  __device__ uint4 completed(uint4 input, const DeltaBlock& block, int t, int channel) const {
    if (!factors.of_tokens || block.offset + t < 0) return input;
    const int row = block.row + min(t, block.count - 1);
    return with_factors(Eight::unpack(input), factors, row, channel).pack();
  }

  // Writes the input `back` tokens before a block's end to the history in a row of the states.
  __device__ void save_input(const DeltaBlock& block, const Span& span, int back, int channel,
                             int state_row) const {
    const int t = block.count - back;
    bf16* row = history_row(rule, state, state_row, span.start + block.offset + t);
    *reinterpret_cast<uint4*>(row + channel) =
        completed(input(block, span, t, channel), block, t, channel);
  }
};

// The gates a and b of a block's tokens: 32 of their rows to a thread block, whose warps share out
// the columns. The vendor's GEMM would let a token's bits depend on the size of the batch.
//
// They do not need the projection, so in a short prefill they run beside it, on the SMs that it
// leaves. A long one's products may still be reading temporaries whose memory is now the scratch.
__global__ void __launch_bounds__(32 * kGateWarps, 1)
    gates_kernel(const __grid_constant__ Prefill op) {
  __shared__ float sums[kGateWarps][kGateRows][kChunk + 2];
  release_next_kernel();
  if (!op.is_short) await_previous_kernel();
  const DeltaBlock block = op.blocks[blockIdx.y];
  const int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  const int first_row = blockIdx.x * kGateRows, rows = 2 * op.rule.value_heads,
            hidden = op.rule.hidden;
  float c[2][4][4] = {};
  constexpr int kAtOnce = 5, kStep = 32 * kGateWarps;
#pragma unroll 1
  for (int first = 32 * warp; first < hidden && block.count; first += kAtOnce * kStep) {
    uint4 gates[kAtOnce][4], tokens[kAtOnce][4];  // All are in flight before the first is used.
#pragma unroll
    for (int n = 0; n < 4 * kAtOnce; ++n) {
      const int i = n / 4, j = n % 4, column = first + i * kStep + 8 * t;
      const auto load = [&](const bf16* matrix, int row) {
        const bf16* source = matrix + size_t(row) * hidden + column;
        return column < hidden ? *reinterpret_cast<const uint4*>(source) : uint4{};
      };
      gates[i][j] = load(op.rule.gates, min(first_row + 8 * j + g, rows - 1));
      tokens[i][j] = load(op.x, block.row + min(8 * j + g, block.count - 1));
    }
#pragma unroll
    for (int n = 0; n < 8 * kAtOnce; ++n) {
      const int m = n / 4 % 2, j = n % 4;
      const uint4 low = gates[n / 8][2 * m], high = gates[n / 8][2 * m + 1], b = tokens[n / 8][j];
      mma(c[m][j], {low.x, high.x, low.y, high.y}, b.x, b.y);
      mma(c[m][j], {low.z, high.z, low.w, high.w}, b.z, b.w);
    }
  }
#pragma unroll
  for (int i = 0; i < 32; ++i)
    sums[warp][i / 16 * 16 + i % 4 / 2 * 8 + g][i / 4 % 4 * 8 + 2 * t + i % 2] =
        c[i / 16][i / 4 % 4][i % 4];
  __syncthreads();
  for (int row = warp; row < min(kGateRows, rows - first_row); row += kGateWarps) {
    float sum = 0;
#pragma unroll
    for (int w = 0; w < kGateWarps; ++w) sum += sums[w][row][threadIdx.x % 32];
    op.gates[(blockIdx.y * rows + first_row + row) * kChunk + threadIdx.x % 32] = sum;
  }
  await_in_last_block();
}

// A thread takes eight channels of kTokens tokens.
template <int kTokens>
__global__ void __launch_bounds__(128) convolve_kernel(const __grid_constant__ Prefill op) {
  release_next_kernel();
  const int head = (blockIdx.x * blockDim.x + threadIdx.x) / kHeadLanes,
            lane = threadIdx.x % kHeadLanes;
  const int channel = head * kDeltaDim + 8 * lane, chunk = blockIdx.y * kTokens / kChunk,
            first = blockIdx.y * kTokens % kChunk;
  const DeltaBlock block = op.blocks[chunk];
  if (head >= op.rule.convolved_heads() || !block.count) return await_in_last_block();
  const Span span = op.spans[block.span];
  Eight taps[kTaps];
#pragma unroll
  for (int j = 0; j < kTaps; ++j)
    taps[j] = Eight::load(op.rule.convolution + j * op.rule.channels() + channel);
  await_previous_kernel();

  uint4 inputs[kTokens + kTaps - 1];
#pragma unroll
  for (int i = 0; i < kTokens + kTaps - 1; ++i)
    inputs[i] = op.input(block, span, first + i - (kTaps - 1), channel);
  if (op.factors.of_tokens) {
#pragma unroll
    for (int i = 0; i < kTokens + kTaps - 1; ++i)
      inputs[i] = op.completed(inputs[i], block, first + i - (kTaps - 1), channel);
  }
  u8* out = op.vectors[head * op.chunks + chunk].bytes;
#pragma unroll
  for (int i = 0; i < kTokens; ++i) {
    Eight sum = {};
#pragma unroll
    for (int j = 0; j < kTaps; ++j) sum = sum + Eight::unpack(inputs[i + j]) * taps[j];
    const uint4 vector = activate(sum, head < 2 * op.rule.key_heads).pack();
    *reinterpret_cast<uint4*>(out + swizzled(first + i, lane, kRowBytes)) =
        first + i < block.count ? vector : uint4{};
  }
  if (first || block.snapshot < 0) return;
  for (int back = 1; back < kTaps; ++back)
    op.save_input(block, span, back, channel, block.snapshot);
}

// A warp to each chunk of each value head.
__global__ void __launch_bounds__(32 * kSolveWarps)
    solve_kernel(const __grid_constant__ Prefill op) {
  __shared__ __align__(16) float couplings[kSolveWarps][kChunk][kChunk + 4];
  release_next_kernel();
  const int lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
  const int head = blockIdx.x * kSolveWarps + threadIdx.x / 32, chunk = blockIdx.y;
  const int count = op.blocks[chunk].count;
  if (head >= op.rule.value_heads || !count) return await_in_last_block();
  const float decay_rate = op.rule.decay_rate[head], dt_bias = op.rule.dt_bias[head];
  await_previous_kernel();
  auto& coupling = couplings[threadIdx.x / 32];
  Solved& out = op.solved[head * op.chunks + chunk];

  float total = 0, beta = 0;
  if (lane < count) {
    const float* gates = op.gates + (chunk * 2 * op.rule.value_heads + head) * kChunk + lane;
    total = log_decay(gates[0], decay_rate, dt_bias);
    beta = sigmoid(gates[op.rule.value_heads * kChunk]);
  }

  // Any order of the head's values will do for a dot product, so fragments load straight.
  float kk[2][4][4] = {}, qk[2][4][4] = {};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    uint4 q[4], k[4];
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const int offset = swizzled(8 * j + g, 4 * i + t, kRowBytes);
      q[j] = *reinterpret_cast<const uint4*>(op.vectors_of(head, 0, chunk).bytes + offset);
      k[j] = *reinterpret_cast<const uint4*>(op.vectors_of(head, 1, chunk).bytes + offset);
    }
    const auto multiply = [&](const uint4(&a)[4], float(&c)[2][4][4]) {
#pragma unroll
      for (int n = 0; n < 8; ++n) {
        const int m = n / 4, j = n % 4;
        if (j > 2 * m + 1) continue;  // above the diagonal
        mma(c[m][j], {a[2 * m].x, a[2 * m + 1].x, a[2 * m].y, a[2 * m + 1].y}, k[j].x, k[j].y);
        mma(c[m][j], {a[2 * m].z, a[2 * m + 1].z, a[2 * m].w, a[2 * m + 1].w}, k[j].z, k[j].w);
      }
    };
    multiply(k, kk), multiply(q, qk);
  }

  for (int step = 1; step < kChunk; step *= 2) {
    const float before = __shfl_up_sync(kAllLanes, total, step);
    if (lane >= step) total += before;
  }
  out.since_start[lane] = __expf(total);
  out.until_end[lane] = __expf(__shfl_sync(kAllLanes, total, kChunk - 1) - total);

#pragma unroll
  for (int n = 0; n < 16; ++n) {
    const int m = n / 8, r = n / 4 % 2, j = n % 4, row = 16 * m + 8 * r + g, column = 8 * j + 2 * t;
    const float row_total = __shfl_sync(kAllLanes, total, row),
                row_beta = __shfl_sync(kAllLanes, beta, row);
    float decay[2];
#pragma unroll
    for (int e = 0; e < 2; ++e) {
      const float since = row_total - __shfl_sync(kAllLanes, total, column + e);
      decay[e] = column + e <= row ? __expf(since) : 0;
      coupling[row][column + e] = row_beta * kk[m][j][2 * r + e] * decay[e];
    }
    *reinterpret_cast<u32*>(&out.p[row][column]) =
        pack_pair(qk[m][j][2 * r] * decay[0], qk[m][j][2 * r + 1] * decay[1]);
  }
  __syncwarp();

  // Forward substitution, a column to each lane.
  float inverse[kChunk];
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    inverse[i] = i == lane;
#pragma unroll
    for (int j = 0; j < i; ++j) inverse[i] = fmaf(-coupling[i][j], inverse[j], inverse[i]);
    out.t[i][lane] = inverse[i] * beta;
  }
}

struct Stage {
  Vectors qkv[3];
  Solved solved;
};

// An accumulator's 16 x 16 block as the next product's A operand.
__device__ __forceinline__ void as_operand(const float (&low)[4], const float (&high)[4],
                                           u32 (&a)[4]) {
  a[0] = pack_pair(low[0], low[1]), a[1] = pack_pair(low[2], low[3]);
  a[2] = pack_pair(high[0], high[1]), a[3] = pack_pair(high[2], high[3]);
}

// c += a · lowerᵀ, for 16 rows by 32 tokens.
__device__ __forceinline__ void times_triangle(const float (&a)[4][4],
                                               const bf16 (&lower)[kChunk][Solved::kStride],
                                               int lane, float (&c)[4][4]) {
  u32 early[4], late[4];
  as_operand(a[0], a[1], early), as_operand(a[2], a[3], late);
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    const uint4 b = load_matrices(&lower[8 * j + lane % 8][lane / 8 * 8]);
    mma(c[j], early, b.x, b.y);
    if (j >= 2) mma(c[j], late, b.z, b.w);
  }
}

template <bool kHalf>
__global__ void __launch_bounds__(32 * kScanWarps) scan_kernel(const __grid_constant__ Prefill op) {
  extern __shared__ __align__(128) u8 shared[];
  __shared__ CopyBarrier barriers[kScanStages];
  Stage* stages = reinterpret_cast<Stage*>(shared);
  const int lane = threadIdx.x % 32, g = lane / 4, t = lane % 4, head = blockIdx.y;
  const int first_value = 16 * (blockIdx.x * kScanWarps + threadIdx.x / 32);
  int first_chunk = 0, chunks = 0;
  for (int i = lane; i < op.chunks; i += 32) {
    if (op.blocks[i].count)
      first_chunk += op.blocks[i].span < blockIdx.z, chunks += op.blocks[i].span == blockIdx.z;
  }
  first_chunk = __reduce_add_sync(kAllLanes, first_chunk),
  chunks = __reduce_add_sync(kAllLanes, chunks);
  if (!chunks) return await_previous_kernel();
  const Span span = op.spans[blockIdx.z];
  const Vectors* vectors[3] = {&op.vectors_of(head, 0, first_chunk),
                               &op.vectors_of(head, 1, first_chunk),
                               &op.vectors_of(head, 2, first_chunk)};
  const auto fetch = [&](int chunk) {
    if (threadIdx.x >= 32 || chunk >= chunks) return;
    Stage& stage = stages[chunk % kScanStages];
    barriers[chunk % kScanStages].fill(lane, sizeof(Stage), [&](auto copy) {
#pragma unroll
      for (int kind = 0; kind < 3; ++kind)
        copy(&stage.qkv[kind], vectors[kind] + chunk, sizeof(Vectors));
      copy(&stage.solved, &op.solved[head * op.chunks + first_chunk + chunk], sizeof(Solved));
    });
  };
  if (threadIdx.x == 0) {
    for (CopyBarrier& barrier : barriers) barrier.init();
  }
  __syncthreads();
  await_previous_kernel();
  fence_global_for_copies();
  for (int chunk = 0; chunk < kScanStages; ++chunk) fetch(chunk);

  // The convolution has read the old history by now. A block of each head writes the new one.
  const bool owns_key_head = head % (op.rule.value_heads / op.rule.key_heads) == 0;
  for (int job = threadIdx.x / kHeadLanes; !blockIdx.x && job < 3 * min(kTaps - 1, span.count);
       job += blockDim.x / kHeadLanes) {
    const int channel =
        convolved_head(op.rule, head, job % 3) * kDeltaDim + 8 * (lane % kHeadLanes);
    if (job % 3 == 2 || owns_key_head)
      op.save_input(op.blocks[first_chunk + chunks - 1], span, 1 + job / 3, channel, span.seq_id);
  }

  using Stored = StoredMatrix<kHalf>;
  const auto matrix_in = [&](int state_row) {
    return reinterpret_cast<typename Stored::Pair*>(Stored(op.state, state_row, head).bytes) +
           (first_value + g) * kDeltaDim / 2 + t;
  };
  float s[kDeltaDim / 8][4];
  const auto save = [&](int state_row) {
    auto* matrix = matrix_in(state_row);
#pragma unroll
    for (int n = 0; n < kDeltaDim / 8; ++n) {
      matrix[4 * n] = Stored::narrow(s[n][0], s[n][1]);
      matrix[4 * n + 4 * kDeltaDim] = Stored::narrow(s[n][2], s[n][3]);
    }
  };
  const auto* matrix = matrix_in(span.seq_id);
#pragma unroll
  for (int n = 0; n < kDeltaDim / 8; ++n) {
    const float2 upper = Stored::widen(matrix[4 * n]),
                 lower = Stored::widen(matrix[4 * n + 4 * kDeltaDim]);
    s[n][0] = upper.x, s[n][1] = upper.y, s[n][2] = lower.x, s[n][3] = lower.y;
  }

  for (int chunk = 0; chunk < chunks; ++chunk) {
    const DeltaBlock block = op.blocks[first_chunk + chunk];
    barriers[chunk % kScanStages].wait(chunk / kScanStages % 2);
    const Stage& stage = stages[chunk % kScanStages];
    const u8 *queries = stage.qkv[0].bytes, *keys = stage.qkv[1].bytes,
             *values = stage.qkv[2].bytes;

    float unknown[4][4] = {}, out[4][4] = {};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      u32 a[4], b[4];
      as_operand(s[4 * i], s[4 * i + 1], a), as_operand(s[4 * i + 2], s[4 * i + 3], b);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const uint4 k =
            load_matrices(SwizzledRows(keys, kRowBytes, lane % 8, lane / 8).at(8 * j, 4 * i));
        const uint4 q =
            load_matrices(SwizzledRows(queries, kRowBytes, lane % 8, lane / 8).at(8 * j, 4 * i));
        mma(unknown[j], a, k.x, k.y), mma(out[j], a, q.x, q.y);
        mma(unknown[j], b, k.z, k.w), mma(out[j], b, q.z, q.w);
      }
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const Eight v = Eight::unpack(
          load_matrices_transposed(values + swizzled(lane, first_value / 8 + r, kRowBytes)));
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float decay = stage.solved.since_start[i / 2 * 8 + 2 * t + i % 2];
        float& entry = unknown[i / 2][2 * r + i % 2];
        entry = v[i] - decay * entry;
        out[i / 2][2 * r + i % 2] *= decay;
      }
    }
    float delta[4][4] = {};
    times_triangle(unknown, stage.solved.t, lane, delta);
    times_triangle(delta, stage.solved.p, lane, out);

#pragma unroll
    for (int i = 0; i < 16; ++i)
      delta[i / 4][i % 4] *= stage.solved.until_end[i / 4 * 8 + 2 * t + i % 2];
    u32 early[4], late[4];
    as_operand(delta[0], delta[1], early), as_operand(delta[2], delta[3], late);
    const float decay = stage.solved.since_start[kChunk - 1];
#pragma unroll
    for (int n = 0; n < kDeltaDim / 8; ++n) {
      const uint4 k = load_matrices_transposed(SwizzledRows(keys, kRowBytes, lane, 0).at(0, n));
#pragma unroll
      for (float& entry : s[n]) entry *= decay;
      mma(s[n], early, k.x, k.y), mma(s[n], late, k.z, k.w);
    }

#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int j = i / 2, r = i % 2, token = 8 * j + g;
      const u32 pair =
          transpose_matrix(pack_pair(out[j][2 * r] * kQueryScale, out[j][2 * r + 1] * kQueryScale));
      bf16* row = op.out + (size_t(block.row + token) * op.rule.value_heads + head) * kDeltaDim;
      if (token < block.count) *reinterpret_cast<u32*>(row + first_value + 8 * r + 2 * t) = pair;
    }
    __syncthreads();
    fetch(chunk + kScanStages);
    if (block.snapshot >= 0) save(block.snapshot);
  }
  save(span.seq_id);
}

// Eight of the values that the scan has left for a token, and their gates.
struct Ungated {
  uint4 x, z;

  __device__ __forceinline__ static Ungated load(const Prefill& op, int token, int column) {
    return {*reinterpret_cast<const uint4*>(op.out_at(token, column)),
            *reinterpret_cast<const uint4*>(op.projected[token] + op.rule.channels() + column)};
  }

  __device__ __forceinline__ Eight normed(const Prefill& op, int token, int column) const {
    const Eight gates =
        with_factors(Eight::unpack(z), op.factors, token, op.rule.channels() + column);
    return gated_norm(Eight::unpack(x), Eight::load(op.rule.gain + column % kDeltaDim), gates,
                      op.rule.eps);
  }
};

__global__ void gated_norm_kernel(const __grid_constant__ Prefill op) {
  release_and_await();
  const int token = blockIdx.x, column = 8 * (blockIdx.y * blockDim.x + threadIdx.x);
  if (column >= op.width()) return;
  if (op.is_padding(token)) return Eight{}.store(op.out_at(token, column));
  Ungated::load(op, token, column).normed(op, token, column).store(op.out_at(token, column));
}

// A block to each token. Small blocks let an SM load some tokens while it rounds others.
template <Rounding kRounding>
__global__ void __launch_bounds__(512, 2)
    gated_norm_round_kernel(const __grid_constant__ Prefill op, Rounded out) {
  await_previous_kernel();
  release_next_kernel();
  const int token = blockIdx.x;
  if (clears_padding(out, token)) return;
  // Spare threads repeat the last head.
  const auto column_of = [&](int i) {
    return min(piece_column(i), op.width() - kDeltaDim + piece_column(0) % kDeltaDim);
  };
  Ungated loaded[kNormPieces];
#pragma unroll
  for (int i = 0; i < kNormPieces; ++i) loaded[i] = Ungated::load(op, token, column_of(i));
  const bool real = !op.is_padding(token);
  Eight pieces[kNormPieces];
#pragma unroll
  for (int i = 0; i < kNormPieces; ++i) {
    const Eight values = as_stored(loaded[i].normed(op, token, column_of(i)));
    pieces[i] = real && piece_column(i) < op.width() ? values : Eight{};
  }
  round_token<kRounding>(pieces, token, out);
}

}  // namespace

size_t delta_prefill_bytes(const DeltaRule& rule, int blocks) {
  return blocks * (rule.convolved_heads() * sizeof(Vectors) +
                   rule.value_heads * (sizeof(Solved) + 2 * kChunk * sizeof(float)));
}

void delta_prefill(Ptr<const bf16> x, Rows<const bf16> projected, Factors factors,
                   const DeltaRule& rule, const DeltaState& state, Ptr<const Span> spans,
                   int sequences, Ptr<const DeltaBlock> blocks, int chunks, int tokens,
                   bool is_short, Ptr<u8> scratch, Ptr<bf16> out, const Rounded* rounded,
                   Stream stream) {
  Vectors* vectors = reinterpret_cast<Vectors*>(scratch.data);
  Solved* solved = reinterpret_cast<Solved*>(vectors + rule.convolved_heads() * chunks);
  float* gates = reinterpret_cast<float*>(solved + rule.value_heads * chunks);
  const Prefill op{x,         projected, factors,  rule,    state,  spans, blocks,
                   sequences, chunks,    is_short, vectors, solved, gates, out};
  launch(gates_kernel, dim3(ceil_div(2 * rule.value_heads, kGateRows), chunks), 32 * kGateWarps, 0,
         stream, op);
  const auto convolve = [&]<int kTokens>() {
    launch(convolve_kernel<kTokens>,
           dim3(ceil_div(rule.convolved_heads() * kHeadLanes, 128), chunks * kChunk / kTokens), 128,
           0, stream, op);
  };
  // With fewer tokens to a thread more are read twice, but a short prefill then fills the GPU.
  is_short ? convolve.template operator()<4>() : convolve.template operator()<16>();
  launch(solve_kernel, dim3(ceil_div(rule.value_heads, kSolveWarps), chunks), 32 * kSolveWarps, 0,
         stream, op);
  launch(state.is_half ? scan_kernel<true> : scan_kernel<false>,
         dim3(kDeltaDim / 16 / kScanWarps, rule.value_heads, sequences), 32 * kScanWarps,
         kScanStages * sizeof(Stage), stream, op);
  if (!rounded) {
    return launch(gated_norm_kernel, dim3(tokens, ceil_div(op.width(), 8 * 256)), 256, 0, stream,
                  op);
  }
  with_rounding(rounded->rounding, [&]<Rounding kRounding>() {
    launch(gated_norm_round_kernel<kRounding>, rounded->padded_rows(),
           rounded->block_threads(kNormPieces), 0, stream, op, *rounded);
  });
}

}  // namespace capy
