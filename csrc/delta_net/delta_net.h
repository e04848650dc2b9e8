// Gated DeltaNet; the contract and the meaning of each field are in `ops/delta_net.py`.
#pragma once

#include "common/views.h"

namespace capy {

constexpr int kDeltaDim = 128;
constexpr int kTaps = 4;
constexpr int kRecordFloats = 2 * kDeltaDim + 4;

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
};

void delta_round(Ptr<const bf16> x, Rows<const bf16> projected, const DeltaRule& rule,
                 const DeltaState& state, Ptr<const Span> spans, int sequences, int width,
                 Ptr<bf16> out, Stream stream);

size_t delta_prefill_bytes(const DeltaRule& rule, int tokens);

// `gates` is x times `rule.gates`.
void delta_prefill(Ptr<const float> gates, Rows<const bf16> projected, const DeltaRule& rule,
                   const DeltaState& state, Ptr<const Span> span, int tokens, Ptr<u8> scratch,
                   Ptr<bf16> out, Stream stream);

}  // namespace capy
