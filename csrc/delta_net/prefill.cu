// Carries the state through a prefill's prepared blocks, and norms the result. The formulas are in
// `prefill.cuh`.
#include "common/copy.cuh"
#include "common/launch.cuh"
#include "delta_net/prefill.cuh"
#include "rounding/token.cuh"

namespace capy {
namespace {

using namespace chunked;

constexpr int kScanWarps = 4, kScanStages = 3, kNormPieces = 3;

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
  prepare_blocks(op, stream);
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
