// Rounds the tokens that a product is about to multiply: as they are, or as SwiGLU makes them.
#include "common/launch.cuh"
#include "rounding/factors.cuh"
#include "rounding/token.cuh"

namespace capy {
namespace {

constexpr int kPieces = kMostRoundedColumns / (8 * 1024);

// A block to each token. All of a thread's loads are in flight before it uses the first.
template <Rounding kRounding, bool kSwiglu>
__global__ void __launch_bounds__(1024)
    round_kernel(Rows<const bf16> x, Factors factors, Rounded out) {
  await_previous_kernel();
  release_next_kernel();
  const int token = blockIdx.x;
  if (clears_padding(out, token)) return;
  const auto source_of = [&](int i) {
    const int column = min(piece_column(i), out.columns - 8);
    return kSwiglu ? column / 16 * 32 + column % 16 : column;
  };
  uint4 loaded[kPieces][1 + kSwiglu];
#pragma unroll
  for (int i = 0; i < kPieces; ++i) {
    const uint4* source = reinterpret_cast<const uint4*>(x[token] + source_of(i));
    loaded[i][0] = source[0];
    if constexpr (kSwiglu) loaded[i][1] = source[2];
  }
  Eight pieces[kPieces];
#pragma unroll
  for (int i = 0; i < kPieces; ++i) {
    pieces[i] = Eight::unpack(loaded[i][0]);
    if constexpr (kSwiglu) {
      const Eight gate = with_factors(pieces[i], factors, token, source_of(i)),
                  up = with_factors(Eight::unpack(loaded[i][1]), factors, token, source_of(i) + 16);
      pieces[i] = as_stored(Eight::of([&](int j) { return silu(gate[j]) * up[j]; }));
    }
    if (piece_column(i) >= out.columns) pieces[i] = {};
  }
  round_token<kRounding>(pieces, token, out);
}

template <bool kSwiglu>
void launch_round(Rows<const bf16> x, Factors factors, const Rounded& out, Stream stream) {
  require(out.columns <= kMostRoundedColumns, "a token is too wide to be rounded");
  const int threads = 32 * ceil_div(out.columns, 32 * 8 * kPieces);
  with_rounding(out.rounding, [&]<Rounding kRounding>() {
    launch(round_kernel<kRounding, kSwiglu>, out.padded_rows(), threads, 0, stream, x, factors,
           out);
  });
}

}  // namespace

void round_tokens(Rows<const bf16> x, const Rounded& out, Stream stream) {
  launch_round<false>(x, {}, out, stream);
}

void round_swiglu(Rows<const bf16> gate_up, Factors factors, const Rounded& out, Stream stream) {
  launch_round<true>(gate_up, factors, out, stream);
}

}  // namespace capy
