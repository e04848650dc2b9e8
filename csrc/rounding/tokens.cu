// Rounds the tokens that a product is about to multiply: as they are, or as SwiGLU makes them.
#include "common/launch.cuh"
#include "rounding/factors.cuh"
#include "rounding/token.cuh"

namespace capy {
namespace {

// With these an SM holds two of the 27B's widest tokens, so that one loads while the other rounds.
constexpr int kPieces = 5, kRegisters = 72;
static_assert(32 * ceil_div(kMostRoundedColumns, 32 * 8 * kPieces) * kRegisters <= 1 << 16);

// A block to each token. All of a thread's loads are in flight before it uses the first.
template <Rounding kRounding, bool kSwiglu>
__global__ void __maxnreg__(kRegisters)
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
  const auto swiglu = [&](Factors factors) {
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      const int column = source_of(i);
      const Eight gate = with_factors(Eight::unpack(loaded[i][0]), factors, token, column),
                  up = with_factors(Eight::unpack(loaded[i][kSwiglu]), factors, token, column + 16);
      loaded[i][0] = Eight::of([&](int j) { return silu(gate[j]) * up[j]; }).pack();
    }
  };
  // One branch around all pieces takes fewer registers than one in each.
  if constexpr (kSwiglu) factors.of_tokens ? swiglu(factors) : swiglu({});
  Eight pieces[kPieces];
#pragma unroll
  for (int i = 0; i < kPieces; ++i)
    pieces[i] = Eight::unpack(piece_column(i) < out.columns ? loaded[i][0] : uint4{});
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
