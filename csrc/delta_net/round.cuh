// What the kernels of a round of Gated DeltaNet share.
#pragma once

#include "delta_net/rule.cuh"

namespace capy {

constexpr int kQuads = kDeltaDim / 4;

struct Update {
  float4 key[kQuads], delta[kQuads];
  float decay, padding;
  float2 next_gates;  // the next round's for this column, if they are made apart
};

// What a round leaves of each column, for the next to commit.
struct Record {
  Update update;
  uint4 inputs[3][kHeadLanes];
};
static_assert(sizeof(Record) == kRecordFloats * sizeof(float));

struct DeltaRound {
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

// Starts a kernel that leaves the gates in the records, if that is faster than having each block of
// the round make its own. Returns whether it did.
bool launch_gates(const DeltaRound& op, int sequences, Stream stream);

}  // namespace capy
