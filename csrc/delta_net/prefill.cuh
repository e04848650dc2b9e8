// Gated DeltaNet for a prefill, in blocks of up to 32 tokens on the tensor cores.
//
// With G the running sum of log decays within those 32 and D[i][j] = exp(G[i] - G[j]), j <= i:
//   T = inverse(I + strictly_lower(beta K Kᵀ * D)) diag(beta)     P = Q Kᵀ * D
//   Δ = T (V - exp(G) K Sᵀ)     O = exp(G) Q Sᵀ + P Δ
//   S = exp(G_last) S + Δᵀ (exp(G_last - G) K)
// T and P do not depend on S, so `solve` makes them all at once. `scan` then works on the
// transposes, where a warp's 16 rows of S never leave its registers and no warp needs another.
#pragma once

#include "delta_net/rule.cuh"
#include "rounding/factors.cuh"

namespace capy::chunked {

constexpr int kChunk = 32, kRowBytes = 2 * kDeltaDim;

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

// Starts the kernels that fill `vectors` and `solved`.
void prepare_blocks(const Prefill& op, Stream stream);

}  // namespace capy::chunked
