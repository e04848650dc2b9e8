#include "common/launch.cuh"
#include "norm/add_norm.cuh"
#include "norm/norm.h"
#include "rounding/token.cuh"

namespace capy {
namespace {

__global__ void __launch_bounds__(1024) add_norm_kernel(AddNorm op, const bf16* peer) {
  const Eight gains = op.load_gain();
  await_previous_kernel();
  release_next_kernel();
  const int token = blockIdx.x;
  const Eight residual = op.load_residual(token);
  Eight sum = op.load_parts(token);
  if (peer) sum = add_shares(sum, Eight::load(peer + op.offset(token)));
  op.finish(token, residual + sum, gains);
}

template <Rounding kRounding>
__global__ void __launch_bounds__(1024)
    add_norm_round_kernel(AddNorm op, const bf16* peer, Rounded out) {
  await_previous_kernel();
  release_next_kernel();
  const int token = blockIdx.x;
  if (clears_padding(out, token)) return;
  const Eight residual = op.load_residual(token);
  Eight sum = op.load_parts(token);
  if (peer) sum = add_shares(sum, Eight::load(peer + op.offset(token)));
  const Eight values = op.normalise(token, residual + sum, op.load_gain());
  if (op.normed.data && op.active()) values.store(op.normed.at(token, op.column()));
  Eight pieces[] = {op.active() ? as_stored(values) : Eight{}};
  round_token<kRounding>(pieces, token, out);
}

__global__ void __launch_bounds__(1024) sum_parts_kernel(Parts parts, bf16* out) {
  release_and_await();
  const int token = blockIdx.x, column = 8 * threadIdx.x;
  sum_eight(parts, token, column).store(out + size_t(token) * parts.width + column);
}

// A thread takes eight channels. Usually they are all in one group.
template <bool kOneGroup>
__global__ void block_convolution_kernel(Parts z, Parts offsets, const float* base, int lags,
                                         int groups, int side, int width, bf16* out) {
  constexpr int kAtOnce = 2;
  release_next_kernel();
  const int channel = 8 * (blockIdx.x * blockDim.x + threadIdx.x), token = blockIdx.y;
  const int group_size = z.width / groups, group = channel / group_size;
  const int present = min(lags, token % width + 1);
  await_previous_kernel();
  if (channel >= z.width) return;
  Eight sum = {};
#pragma unroll 1
  for (int first = 0; first < present; first += kAtOnce) {
    Eight values[kAtOnce], fixed[kAtOnce], own[kAtOnce];  // all in flight before the first is used
#pragma unroll
    for (int n = 0; n < kAtOnce; ++n) {
      const int lag = min(first + n, present - 1), tap = side * lags + lag;
      values[n] = sum_eight(z, token - lag, channel);
      fixed[n] = Eight::load(base + tap * z.width + channel);
      own[n] = Eight::of([&](int i) {
        return sum_one(offsets, token,
                       tap * groups + (kOneGroup ? group : (channel + i) / group_size));
      });
    }
#pragma unroll
    for (int n = 0; n < kAtOnce; ++n) {
      if (first + n < present) sum = sum + (fixed[n] + own[n]) * values[n];
    }
  }
  sum.store(out + size_t(token) * z.width + channel);
}

}  // namespace

void add_norm(Parts parts, Ptr<const bf16> peer, Ptr<const float> residual, Ptr<const float> gain,
              float eps, Ptr<float> total, Activations<bf16> normed, const Rounded* rounded,
              Stream stream) {
  const AddNorm op{parts, residual, gain, eps, total, normed};
  if (!rounded) {
    // A lone block has no other to keep away from.
    const size_t bytes = parts.tokens > 1 ? spreading_bytes(parts.tokens, 0, 0) : 0;
    return launch(add_norm_kernel, parts.tokens, op.threads(), bytes, stream, op, peer);
  }
  with_rounding(rounded->rounding, [&]<Rounding kRounding>() {
    launch(add_norm_round_kernel<kRounding>, rounded->padded_rows(), op.threads(), 0, stream, op,
           peer, *rounded);
  });
}

void sum_parts(Parts parts, Ptr<bf16> out, Stream stream) {
  require(parts.width % 8 == 0, "sum_parts: the width must be a multiple of 8");
  launch(sum_parts_kernel, parts.tokens, parts.width / 8, 0, stream, parts, out);
}

void block_convolution(Parts z, Parts offsets, Ptr<const float> base, int lags, int side, int width,
                       Ptr<bf16> out, Stream stream) {
  constexpr int kThreads = 128;
  require(offsets.few(), "block_convolution: too many parts");
  require(z.width % 8 == 0, "block_convolution: the width must be a multiple of 8");
  const int groups = lags ? offsets.width / (2 * lags) : 0;
  require(groups && z.width % groups == 0, "block_convolution: the groups must divide the width");
  launch(z.width / groups % 8 ? block_convolution_kernel<false> : block_convolution_kernel<true>,
         dim3(ceil_div(z.width, 8 * kThreads), z.tokens), kThreads, 0, stream, z, offsets, base,
         lags, groups, side, width, out);
}

}  // namespace capy
