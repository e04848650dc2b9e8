// The wide GEMM of any format. A chain has a warp for each of a few tiles of rows, which decodes
// its own weights once for all the block's tokens.
#pragma once

#include "linear/wide_chain.cuh"

namespace capy::wide {

constexpr int kStaticSharedBytes = 1024;

// Dynamic shared memory holds each chain's inputs, then the lookup tables, then the warps' buffers.
template <class Shape>
__host__ __device__ int table_offset(const Gemm& gemm, int table) {
  return kChains * Shape::kChainBytes + table * gemm.table_bytes;
}

template <class Shape>
__host__ __device__ int buffer_offset(const Gemm& gemm, int tile, int chain) {
  return table_offset<Shape>(gemm, 1 + gemm.interleaved) +
         (tile * kChains + chain) * gemm.buffer_bytes;
}

// Starts to copy the pass's factors, its lookup tables, and each chain's first weights and inputs.
template <class Shape>
__device__ __forceinline__ void start_pass(const Gemm& gemm, const Place& place, const Pass& pass,
                                           u8* shared, float* factors) {
  const auto copy = [&](int to, const u8* from, int bytes, int thread, int threads) {
#pragma unroll 1
    for (int at = 16 * thread; at < bytes; at += 16 * threads)
      start_chunk_copy(shared + to + at, from + at);
  };
  const Sizes& sizes = gemm.sizes[pass.segment];
  const int stage = pass.first + place.chain, thread = thread_index();
  if (place.seat < pass.tiles && stage < pass.stop) {
    copy(buffer_offset<Shape>(gemm, place.seat, place.chain),
         pass.weights + stage * sizes.stage_bytes, sizes.buffer_bytes, place.lane, 32);
  }
  if (thread < pass.tiles * kTileRows)
    start_word_copy(&factors[thread], gemm.weight.factors + pass.first_tile * kTileRows + thread);
#pragma unroll 1
  for (int i = 0; gemm.table_bytes && i <= gemm.interleaved; ++i) {
    const int index = gemm.interleaved ? i : pass.segment, bytes = gemm.sizes[index].table_bytes;
    copy(table_offset<Shape>(gemm, i), gemm.weight.segments[index].data - bytes, bytes, thread,
         Shape::kThreads);
  }
  await_previous_kernel();
  release_next_kernel();
  if (stage < pass.stop) InputCopier<Shape>(gemm, place, shared, stage * sizes.stage_slabs).start();
}

__device__ __forceinline__ void prefetch_pass(const Gemm& gemm, const Place& place,
                                              const Pass& pass) {
  const int stage = pass.first + place.chain, bytes = gemm.sizes[pass.segment].stage_bytes;
  if (place.lane == 0 && place.seat < pass.tiles && stage < pass.stop)
    prefetch_to_l2(pass.weights + stage * bytes, bytes);
}

// Adds the chains' sums of half the octets through shared memory, and applies the factors. A tile's
// warp of chain `c` gets octet `c` of that half.
template <class Shape>
__device__ __forceinline__ void add_chains(const Gemm& gemm, const Place& place, bool has_tile,
                                           const typename Shape::Sums& sums, int half, u8* shared,
                                           const float* factors, float (&totals)[2][4]) {
  constexpr int kOctets = Shape::kOctets / 2;
  static_assert(kOctets <= kChains);
  const auto operand = [&](int chain, int tile, int m, int octet) -> float4& {
    float4* operands = reinterpret_cast<float4*>(shared + chain * Shape::kChainBytes);
    return operands[32 * ((tile * 2 + m) * kOctets + octet) + place.lane];
  };
#pragma unroll
  for (int i = 0; i < 2 * kOctets; ++i) {
    const float (&c)[4] = sums[i % 2][half * kOctets + i / 2];
    if (has_tile) operand(place.chain, place.seat, i % 2, i / 2) = {c[0], c[1], c[2], c[3]};
  }
  __syncthreads();
#pragma unroll
  for (int m = 0; m < 2; ++m) {
    if (!has_tile || place.chain >= kOctets) continue;
    // Two interleaved tiles of the output take half of their rows from each stored one.
    const int tile = gemm.interleaved ? place.seat / 2 * 2 + m : place.seat;
    const int rows = gemm.interleaved ? place.seat % 2 : m;
    add_operands([&](int chain) { return operand(chain, tile, rows, place.chain); },
                 factors + place.seat * kTileRows + 16 * m, place.lane, totals[m]);
  }
  __syncthreads();
}

// Multiplies a pass that has been started. Meanwhile a few lanes plan the next one, which spares
// all others the time and the registers.
template <class Formats>
__device__ __forceinline__ void multiply_pass(const Gemm& gemm, const Pass* passes, Pass* next,
                                              u8* shared, typename Formats::Sums& sums) {
  const Place place;
  const Pass pass = passes[place.seat];
  if (place.chain == 0 && place.seat == Formats::kTiles - 1 && place.lane < Formats::kTiles) {
    next[place.lane] = plan_pass(gemm, tile_after(gemm, pass), place.lane);
  }
  if (gemm.table_bytes) await_all_copies(), __syncthreads();
  if (place.seat >= pass.tiles) return help_chain<Formats>(gemm, place, pass, shared);
  const int table = table_offset<Formats>(gemm, gemm.interleaved ? pass.segment : 0);
  u8* buffer = shared + buffer_offset<Formats>(gemm, place.seat, place.chain);
  Formats::with_decoder(gemm.weight.segments[pass.segment], shared, table, [&](auto decoder) {
    multiply_chain<Formats>(gemm, decoder, place, pass, shared, buffer, sums);
  });
}

// `Formats` is a `Shape` for some formats of weights, with these members:
//   sizes(segment) describes a segment;
//   with_decoder(segment, shared, offset of its table, body) calls `body` with its decoder.
template <class Formats>
__global__ void __launch_bounds__(Formats::kThreads, 1)
    wide_gemm_kernel(const __grid_constant__ Gemm gemm) {
  extern __shared__ __align__(128) u8 shared[];
  __shared__ float factors[Formats::kTiles * kTileRows];
  // The present pass and the next take turns.
  __shared__ Pass passes[2][Formats::kTiles];
  static_assert(sizeof factors + sizeof passes <= kStaticSharedBytes);

  if (threadIdx.x < Formats::kTiles)
    passes[0][threadIdx.x] = plan_pass(gemm, first_tile_of_block(gemm), threadIdx.x);
  __syncthreads();
  const Place start;
  start_pass<Formats>(gemm, start, passes[0][start.seat], shared, factors);
  for (int turn = 0;; turn ^= 1) {
    typename Formats::Sums sums = {};
    multiply_pass<Formats>(gemm, passes[turn], passes[turn ^ 1], shared, sums);

    const Place place;
    const Pass done = passes[turn][place.seat];
    const Pass& next = passes[turn ^ 1][place.seat];
    const bool has_tile = place.seat < done.tiles;
    float totals[2][1][2][4] = {};
    meet_chain<Formats>(place);
    add_chains<Formats>(gemm, place, has_tile, sums, 0, shared, factors, totals[0][0]);
    prefetch_pass(gemm, place, next);
    add_chains<Formats>(gemm, place, has_tile, sums, 1, shared, factors, totals[1][0]);
    // The results are stored while the next pass's first copies travel.
    if (next.tiles) start_pass<Formats>(gemm, place, next, shared, factors);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int token = 8 * (half * Formats::kOctets / 2 + place.chain);
      if (!has_tile || place.chain >= Formats::kOctets / 2 || token >= token_count(gemm)) continue;
      store<1>(gemm, done.part, first_token(gemm) + token + place.lane % 4 * 2,
               (done.first_tile + place.seat) * kTileRows + place.lane / 4, 1, totals[half]);
    }
    if (!next.tiles) return;
  }
}

// Takes a `Gemm` with the call's own fields, and fills in the plan.
template <class Formats>
void launch_gemm(Gemm gemm, int sms, Stream stream) {
  for (int i = 0; i < gemm.weight.segment_count; ++i) {
    const Sizes& sizes = gemm.sizes[i] = Formats::sizes(gemm.weight.segments[i]);
    gemm.table_bytes = std::max(gemm.table_bytes, sizes.table_bytes);
    gemm.buffer_bytes = std::max(gemm.buffer_bytes, sizes.buffer_bytes);
  }
  gemm.copy_stride = InputCopier<Formats>::kTokenStep * gemm.x.stride * sizeof(bf16);
  const int unit = 1 + gemm.interleaved;  // Interleaved tiles go in pairs.
  const dim3 grid = share_out<Formats>(gemm, sms, 2 * unit);
  const int room = int(kSharedBytesLimit) - kStaticSharedBytes - buffer_offset<Formats>(gemm, 0, 0);
  gemm.pass_tiles = std::min(Formats::kTiles, room / (kChains * gemm.buffer_bytes)) / unit * unit;
  require(gemm.pass_tiles > 0, "gemm: too little shared memory");
  launch(wide_gemm_kernel<Formats>, grid, Formats::kThreads,
         buffer_offset<Formats>(gemm, gemm.pass_tiles, 0), stream, gemm);
}

}  // namespace capy::wide
