// Gated DeltaNet; the contract and the meaning of each field are in `ops/delta_net.py`.
#pragma once

#include "common/views.h"
#include "rounding/rounding.h"

namespace capy {

constexpr int kDeltaDim = 128;
constexpr int kTaps = 4;
constexpr int kRecordFloats = 2 * kDeltaDim + 4 + 3 * kDeltaDim / 2;

struct DeltaRule {
  int key_heads, value_heads, hidden;
  Ptr<const bf16> gates;
  Ptr<const float> convolution, decay_rate, dt_bias, gain;
  float eps;

  __host__ __device__ int convolved_heads() const { return 2 * key_heads + value_heads; }
  __host__ __device__ int channels() const { return convolved_heads() * kDeltaDim; }
};

struct DeltaState {
  Rows<u8> matrix;
  bool is_half;  // else float32
  Rows<bf16> history;
  int history_length;
  Rows<float> records;
  int round_width;
};

void delta_round(Activations<const bf16> x, Rows<const bf16> projected, const DeltaRule& rule,
                 const DeltaState& state, Ptr<const Span> spans, Rows<const u32> skipped,
                 int sequences, int width, Activations<bf16> out, int sms, Stream stream);

// Up to 32 tokens of one span, and the row of the states that gets a snapshot after them, if any.
struct DeltaBlock {
  int span, row, offset, count, snapshot;
};

size_t delta_prefill_bytes(const DeltaRule& rule, int blocks);

// The result goes to `rounded` if there is one, and `out` is then only scratch. If the prefill
// `is_short`, `projected` must come straight from `gemm`.
void delta_prefill(Ptr<const bf16> x, Rows<const bf16> projected, Factors factors,
                   const DeltaRule& rule, const DeltaState& state, Ptr<const Span> spans,
                   int sequences, Ptr<const DeltaBlock> blocks, int chunks, int tokens,
                   bool is_short, Ptr<u8> scratch, Ptr<bf16> out, const Rounded* rounded,
                   Stream stream);

}  // namespace capy
