// The product of many tokens with packed weights, with the bits that each token would get alone.
//
// The decode GEMM (`block.cuh`) deals the stages of K out to four chains, and adds the chains' sums
// in order. Here a chain has a warp for each of a few tiles of rows. Those warps share the
// tokens through shared memory, and each decodes its own weights once for all of them.
//
// A block fills an SM. It takes an equal share of the tiles, and works through it in passes.
#pragma once

#include "common/launch.cuh"
#include "linear/wide_chain.cuh"

namespace capy::wide {

constexpr int kStaticSharedBytes = 1024;

// The pass that starts at tile `first`, counted through all parts, as its tile number `own` sees
// it. A pass stays within one segment, because formats differ in how they deal out K. After the
// block's last comes one with no tiles.
__device__ inline Pass plan_pass(const Gemm& gemm, u32 first, u32 own) {
  const u32 all = gemm.weight.tiles(), part = first / all, first_tile = first % all;
  const u32 stop = min((blockIdx.y + 1) * gemm.block_tiles, gemm.parts * all);
  if (first >= stop) return {};
  const int index =
      gemm.interleaved ? own % 2 : &segment_of(gemm.weight, first_tile) - gemm.weight.segments;
  const Segment& segment = gemm.weight.segments[index];
  const u32 end = gemm.interleaved ? all : segment.first_tile + segment.tiles;
  const u32 left = min(stop - first, end - first_tile);
  const u32 passes = (left + gemm.pass_tiles - 1) / gemm.pass_tiles;
  const u32 tiles = (left + passes - 1) / passes;

  const u32 tile = first_tile + own,
            stored = gemm.interleaved ? tile / 2 : tile - segment.first_tile;
  const u32 stages = u32(gemm.weight.slabs()) / gemm.sizes[index].stage_slabs;
  return {
      .weights = segment.data + size_t(stored) * (stages * gemm.sizes[index].stage_bytes),
      .segment = index,
      .part = int(part),
      .first = int(stages * part / gemm.parts),
      .stop = int(stages * (part + 1) / gemm.parts),
      .first_tile = int(first_tile),
      .tiles = int(gemm.interleaved ? tiles + tiles % 2 : tiles),
  };
}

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
  if (place.tile < pass.tiles && stage < pass.stop) {
    copy(buffer_offset<Shape>(gemm, place.tile, place.chain),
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
  if (place.lane == 0 && place.tile < pass.tiles && stage < pass.stop)
    prefetch_to_l2(pass.weights + stage * bytes, bytes);
}

// Writes the C operands of a tile's two halves. This lane's first value is of `token` and `row`.
__device__ __forceinline__ void store(const Gemm& gemm, int part, int token, int row,
                                      const float (&values)[2][4]) {
  const i64 start = (part * gemm.tokens + token) * gemm.out.stride;
  const auto write = [&](auto* out, int halves, auto value) {
#pragma unroll
    for (int i = 0; i < 4 * halves; ++i) {
      const int down = i / 2 * 8;
      if (token + i % 2 < gemm.tokens && row + down < gemm.weight.outputs)
        out[i % 2 * gemm.out.stride + down] = value(i / 4, i % 4);
    }
  };
  const auto plain = [&](int m, int i) { return values[m][i]; };
  if (gemm.epilogue == Epilogue::kFloat) {
    write(static_cast<float*>(gemm.out.data) + start + row, 2, plain);
  } else if (gemm.epilogue == Epilogue::kBf16) {
    write(static_cast<bf16*>(gemm.out.data) + start + row, 2, plain);
  } else {
    write(static_cast<bf16*>(gemm.out.data) + start + (u32(row) / kTileRows * 16 + row % 8), 1,
          [&](int, int i) { return silu(values[0][i]) * values[1][i]; });
  }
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
    if (has_tile) operand(place.chain, place.tile, i % 2, i / 2) = {c[0], c[1], c[2], c[3]};
  }
  __syncthreads();
#pragma unroll
  for (int m = 0; m < 2; ++m) {
    if (!has_tile || place.chain >= kOctets) continue;
    float (&total)[4] = totals[m];
#pragma unroll
    for (int chain = 0; chain < kChains; ++chain) {
      // Two interleaved tiles of the output take half of their rows from each stored one.
      const float4 c = operand(chain, gemm.interleaved ? place.tile / 2 * 2 + m : place.tile,
                               gemm.interleaved ? place.tile % 2 : m, place.chain);
      total[0] += c.x, total[1] += c.y, total[2] += c.z, total[3] += c.w;
    }
#pragma unroll
    for (int i = 0; i < 4; ++i)
      total[i] *= factors[place.tile * kTileRows + 16 * m + i / 2 * 8 + place.lane / 4];
  }
  __syncthreads();
}

// Multiplies a pass that has been started. Meanwhile a few lanes plan the next one, which spares
// all others the time and the registers.
template <class Formats>
__device__ __forceinline__ void multiply_pass(const Gemm& gemm, const Pass* passes, Pass* next,
                                              u8* shared, typename Formats::Sums& sums) {
  const Place place;
  const Pass pass = passes[place.tile];
  if (place.chain == 0 && place.tile == Formats::kTiles - 1 && place.lane < Formats::kTiles) {
    const int first = pass.part * gemm.weight.tiles() + pass.first_tile + pass.tiles;
    next[place.lane] = plan_pass(gemm, first, place.lane);
  }
  if (gemm.table_bytes) await_all_copies(), __syncthreads();
  if (place.tile >= pass.tiles) return help_chain<Formats>(gemm, place, pass, shared);
  const int table = table_offset<Formats>(gemm, gemm.interleaved ? pass.segment : 0);
  u8* buffer = shared + buffer_offset<Formats>(gemm, place.tile, place.chain);
  Formats::with_decoder(gemm.weight.segments[pass.segment], shared, table, [&](auto decoder) {
    multiply_chain<Formats>(gemm, decoder, place, pass, shared, buffer, sums);
  });
}

// `Formats` is a `Shape` for some formats of weights, with these members:
//   sizes(segment) describes a segment;
//   with_decoder(segment, shared, offset of its table, body) calls `body` with its decoder.
// The grid is groups of tokens (adjacent, so that they share weights in L2) by shares of the tiles.
template <class Formats>
__global__ void __launch_bounds__(Formats::kThreads, 1)
    wide_gemm_kernel(const __grid_constant__ Gemm gemm) {
  extern __shared__ __align__(128) u8 shared[];
  __shared__ float factors[Formats::kTiles * kTileRows];
  // The present pass and the next take turns.
  __shared__ Pass passes[2][Formats::kTiles];
  static_assert(sizeof factors + sizeof passes <= kStaticSharedBytes);

  if (threadIdx.x < Formats::kTiles)
    passes[0][threadIdx.x] = plan_pass(gemm, blockIdx.y * gemm.block_tiles, threadIdx.x);
  __syncthreads();
  const Place start;
  start_pass<Formats>(gemm, start, passes[0][start.tile], shared, factors);
  for (int turn = 0;; turn ^= 1) {
    typename Formats::Sums sums = {};
    multiply_pass<Formats>(gemm, passes[turn], passes[turn ^ 1], shared, sums);

    const Place place;
    const Pass done = passes[turn][place.tile];
    const Pass& next = passes[turn ^ 1][place.tile];
    const bool has_tile = place.tile < done.tiles;
    float totals[2][2][4] = {};
    meet_chain<Formats>(place);
    add_chains<Formats>(gemm, place, has_tile, sums, 0, shared, factors, totals[0]);
    prefetch_pass(gemm, place, next);
    add_chains<Formats>(gemm, place, has_tile, sums, 1, shared, factors, totals[1]);
    // The results are stored while the next pass's first copies travel.
    if (next.tiles) start_pass<Formats>(gemm, place, next, shared, factors);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int token = 8 * (half * Formats::kOctets / 2 + place.chain);
      if (!has_tile || place.chain >= Formats::kOctets / 2 || token >= token_count(gemm)) continue;
      store(gemm, done.part, first_token(gemm) + token + place.lane % 4 * 2,
            (done.first_tile + place.tile) * kTileRows + place.lane / 4, totals[half]);
    }
    if (!next.tiles) return;
  }
}

// Tokens are shared evenly among the fewest groups of at most `most`, 16 at a time.
inline int block_tokens(int tokens, int most) {
  return 16 * ceil_div(tokens, 16 * ceil_div(tokens, most));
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
  gemm.block_tokens = block_tokens(gemm.tokens, 8 * Formats::kOctets);
  const int groups = ceil_div(gemm.tokens, gemm.block_tokens);

  // Interleaved tiles go in pairs.
  const int unit = 1 + gemm.interleaved, all = gemm.parts * gemm.weight.tiles();
  const int room = int(kSharedBytesLimit) - kStaticSharedBytes - buffer_offset<Formats>(gemm, 0, 0);
  gemm.pass_tiles = std::min(Formats::kTiles, room / (kChains * gemm.buffer_bytes)) / unit * unit;
  require(gemm.pass_tiles > 0, "gemm: too little shared memory");
  gemm.block_tiles = unit * ceil_div(all, unit * std::max(1, sms / groups));
  launch(wide_gemm_kernel<Formats>, dim3(groups, ceil_div(all, gemm.block_tiles)),
         Formats::kThreads, buffer_offset<Formats>(gemm, gemm.pass_tiles, 0), stream, gemm);
}

}  // namespace capy::wide
