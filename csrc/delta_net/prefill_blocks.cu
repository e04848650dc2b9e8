// What a prefill works out for all its blocks at once, as it does not depend on the state: the
// gates, the convolved vectors, and the T and P of `prefill.cuh`.
#include "common/launch.cuh"
#include "delta_net/prefill.cuh"

namespace capy::chunked {
namespace {

constexpr int kGateWarps = 8, kGateRows = 32, kSolveWarps = 4;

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
    const auto multiply = [&](const uint4(&a)[4], float (&c)[2][4][4]) {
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

}  // namespace

void prepare_blocks(const Prefill& op, Stream stream) {
  launch(gates_kernel, dim3(ceil_div(2 * op.rule.value_heads, kGateRows), op.chunks),
         32 * kGateWarps, 0, stream, op);
  const auto convolve = [&]<int kTokens>() {
    launch(
        convolve_kernel<kTokens>,
        dim3(ceil_div(op.rule.convolved_heads() * kHeadLanes, 128), op.chunks * kChunk / kTokens),
        128, 0, stream, op);
  };
  // With fewer tokens to a thread more are read twice, but a short prefill then fills the GPU.
  op.is_short ? convolve.template operator()<4>() : convolve.template operator()<16>();
  launch(solve_kernel, dim3(ceil_div(op.rule.value_heads, kSolveWarps), op.chunks),
         32 * kSolveWarps, 0, stream, op);
}

}  // namespace capy::chunked
