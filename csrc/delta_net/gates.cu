// The kernels that make a round's gates while its projection runs.
#include "common/launch.cuh"
#include "delta_net/gates.cuh"
#include "delta_net/round.cuh"

namespace capy {
namespace {

constexpr int kGateThreads = 128;

// For one sequence. Its blocks are small enough to run beside the projection's, which those of the
// round are not. Grid: value heads, groups of tokens.
template <bool kHalf>
__global__ void __launch_bounds__(kGateThreads, 4)
    gates_kernel(const __grid_constant__ DeltaRound op) {
  __shared__ float2 parts[kGateTokens][kGateParts];
  release_next_kernel();
  const int head = blockIdx.x, first = kGateTokens * blockIdx.y;
  const Span span = op.spans[0];
  if (first == 0) StoredMatrix<kHalf>(op.state, span.seq_id, head).prefetch();
#pragma unroll 1
  for (int part = threadIdx.x / 32; part < kGateParts; part += kGateThreads / 32) {
    GateRows(op.rule, head, part).multiply(op.x, first, span.count - first, parts);
  }
  __syncthreads();
  if (int(threadIdx.x) < min(kGateTokens, span.count - first)) {
    op.record(span, first + threadIdx.x, head)->update.next_gates =
        gates_of(parts[threadIdx.x], op.rule.decay_rate[head], op.rule.dt_bias[head]);
  }
  await_in_last_block();
}

constexpr int kWideHeads = 8, kWideOctets = 2, kWideTokens = 8 * kWideOctets;

// One warp's part of the gates of kWideHeads heads and kWideTokens tokens, as C operands with a in
// their upper rows and b in the lower. Each of the eight runs of columns that `GateRows` has on its
// diagonal gets a product of its own here, and they are added in the same order.
__device__ __forceinline__ void multiply_wide(const DeltaRound& op, int first_head, int first_token,
                                              int tokens, float (&totals)[kWideOctets][4]) {
  constexpr int kRuns = 4;  // at a time
  const int row = threadIdx.x % 32 / 4, heads = op.rule.value_heads, hidden = op.rule.hidden;
  const bf16* a_row = op.rule.gates + min(first_head + row, heads - 1) * hidden;
  const bf16* x_rows[kWideOctets];
#pragma unroll
  for (int octet = 0; octet < kWideOctets; ++octet)
    x_rows[octet] = op.x.at(min(first_token + 8 * octet + row, tokens - 1), 0);
#pragma unroll 1
  for (int half = 0; half < 2; ++half) {
    float sums[kRuns][kWideOctets][4] = {};
    const int own = threadIdx.x % 4 * 8;
#pragma unroll 1
    for (int start = (threadIdx.x / 32 * 2 + half) * kRuns * kRunColumns; start < hidden;
         start += kGateLoadColumns) {
      uint4 a[kRuns], b[kRuns], x[kRuns][kWideOctets];  // all in flight before the first is used
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        const auto load = [&](const bf16* values) {
          const bf16* source = values + (start + own) + run * kRunColumns;
          return start + own + run * kRunColumns < hidden ? *reinterpret_cast<const uint4*>(source)
                                                          : uint4{};
        };
        a[run] = load(a_row), b[run] = load(a_row + heads * hidden);
#pragma unroll
        for (int octet = 0; octet < kWideOctets; ++octet) x[run][octet] = load(x_rows[octet]);
      }
#pragma unroll
      for (int i = 0; i < kRuns * kWideOctets; ++i) {
        const int run = i / kWideOctets, octet = i % kWideOctets;
        add_gate_products(sums[run][octet], a[run], b[run], x[run][octet]);
      }
    }
#pragma unroll
    for (int i = 0; i < 4 * kWideOctets; ++i) {
      const auto of = [&](int run) { return sums[run][i / 4][i % 4]; };
      totals[i / 4][i % 4] += (of(0) + of(1)) + (of(2) + of(3));
    }
  }
}

// The wide projection fills the SMs that it runs on. These blocks have time to pass through the few
// that it leaves, since each reads its tokens once for several heads.
// Grid: groups of value heads, groups of tokens.
__global__ void __launch_bounds__(32 * kGateParts, 2)
    wide_gates_kernel(const __grid_constant__ DeltaRound op, int tokens) {
  __shared__ float2 parts[kWideTokens][kWideHeads][kGateParts];
  release_next_kernel();
  const DeltaRule& rule = op.rule;
  const int first_head = kWideHeads * blockIdx.x, first_token = kWideTokens * blockIdx.y;
  if (blockIdx.y == 0 && threadIdx.x < 2) {
    prefetch_to_l2(rule.gates + (threadIdx.x * rule.value_heads + first_head) * rule.hidden,
                   min(kWideHeads, rule.value_heads - first_head) * rule.hidden * sizeof(bf16));
  }
  float sums[kWideOctets][4] = {};
  multiply_wide(op, first_head, first_token, tokens, sums);
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int i = 0; i < 2 * kWideOctets; ++i) {
    parts[i / 2 * 8 + lane % 4 * 2 + i % 2][lane / 4][threadIdx.x / 32] = {sums[i / 2][i % 2],
                                                                           sums[i / 2][i % 2 + 2]};
  }
  __syncthreads();
  const int head = first_head + threadIdx.x % kWideHeads,
            token = first_token + threadIdx.x / kWideHeads;
  if (head < rule.value_heads && token < min(first_token + kWideTokens, tokens)) {
    const Span span = op.spans[token / op.width];
    if (const int column = token % op.width; column < span.count) {
      op.record(span, column, head)->update.next_gates = gates_of(
          parts[token - first_token][head - first_head], rule.decay_rate[head], rule.dt_bias[head]);
    }
  }
  await_in_last_block();
}

}  // namespace

bool launch_gates(const DeltaRound& op, int sequences, Stream stream) {
  const int heads = op.rule.value_heads, tokens = sequences * op.width;
  if (sequences == 1 && tokens > kGateTokens) {
    launch(op.state.is_half ? gates_kernel<true> : gates_kernel<false>,
           dim3(heads, ceil_div(tokens, kGateTokens)), kGateThreads, 0, stream, op);
    return true;
  }
  // The wide kernel cannot read tiles, and so short a projection would not hide it either.
  if (tokens <= kMostTiledTokens) return false;
  launch(wide_gates_kernel, dim3(ceil_div(heads, kWideHeads), ceil_div(tokens, kWideTokens)),
         32 * kGateParts, 0, stream, op, tokens);
  return true;
}

}  // namespace capy
