// What the wide GEMMs (`wide.cuh`, `wide_float.cu`) share. They multiply many tokens with packed
// weights, and give each the bits that it would get alone.
//
// The decode GEMM (`block.cuh`) deals the stages of K out to four chains, and adds the chains' sums
// in order. Here a chain has several warps, which share the tokens through shared memory. A block
// fills an SM. It takes an equal share of the tiles, and works through it in passes.
#pragma once

#include <bit>

#include "common/launch.cuh"
#include "linear/block.cuh"

namespace capy::wide {

constexpr int kChains = gemm_block::kWarps;
// One token's inputs in a slab.
constexpr int kTokenBytes = kSlabColumns * sizeof(bf16);

// Of one tile of a segment. A warp's buffer holds `buffer_bytes` at a time.
struct Sizes {
  int stage_slabs, stage_bytes, buffer_bytes, table_bytes;
};

struct Gemm {
  Weight weight;
  // Whether there are two segments, whose rows take turns 16 at a time.
  bool interleaved;
  Rows<const bf16> x;
  int tokens;
  Rows<void> out;
  Epilogue epilogue;
  int parts;

  // The launcher plans the rest.
  Sizes sizes[Weight::kMostSegments];
  int block_tokens, pass_tiles;
  int block_halves;  // A block's share of the tiles, in halves.
  // Only `wide.cuh` uses these: the largest of `sizes`, and the bytes of x between two tokens that
  // one lane copies.
  int table_bytes, buffer_bytes;
  u32 copy_stride;
};

__device__ inline int first_token(const Gemm& gemm) { return blockIdx.x * gemm.block_tokens; }
__device__ inline int token_count(const Gemm& gemm) {
  return min(gemm.block_tokens, gemm.tokens - first_token(gemm));
}
__device__ inline int first_tile_of_block(const Gemm& gemm) {
  return blockIdx.y * gemm.block_halves / 2;
}

// Neighbouring tiles of the output, in one part of K, as one of those tiles sees them.
struct Pass {
  const u8* weights;
  int segment;
  // The part's stages are those from `first` to `stop`.
  int part, first, stop;
  int first_tile, tiles;
};

// The pass that starts at tile `first`, counted through all parts, as its tile number `own` sees
// it. A pass stays within one segment, because formats differ in how they deal out K. After the
// block's last comes one with no tiles.
__device__ inline Pass plan_pass(const Gemm& gemm, u32 first, u32 own) {
  const u32 all = gemm.weight.tiles(), part = first / all, first_tile = first % all;
  const u32 stop = min(((blockIdx.y + 1) * gemm.block_halves + 1) / 2, gemm.parts * all);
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

__device__ inline int tile_after(const Gemm& gemm, const Pass& pass) {
  return pass.part * gemm.weight.tiles() + pass.first_tile + pass.tiles;
}

// Each of an SM's four schedulers gets a warp of every seat, so they have equal work. Those warps
// are of different chains, so they do not wait at the same barrier.
struct Place {
  int lane, seat, chain;

  __device__ Place() {
    const u32 warp = uniform(thread_index() / 32);
    lane = thread_index() % 32, seat = warp / kChains, chain = (warp + seat) % kChains;
  }
};

// How far it is from a stage's slab number `index` to the chain's next slab.
__device__ inline int slabs_to_next(int index, int stage_slabs) {
  return index + 1 < stage_slabs ? 1 : 1 + (kChains - 1) * stage_slabs;
}

// Adds the chains' C operands of 16 rows in order, and applies those rows' factors.
template <class OperandOf>
__device__ __forceinline__ void add_operands(OperandOf operand_of, const float* factors, int lane,
                                             float (&total)[4]) {
#pragma unroll
  for (int chain = 0; chain < kChains; ++chain) {
    const float4 c = operand_of(chain);
    total[0] += c.x, total[1] += c.y, total[2] += c.z, total[3] += c.w;
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) total[i] *= factors[i / 2 * 8 + lane / 4];
}

// Writes the C operands of some tiles' halves. This lane's values are of `token` and the one
// kTokenStep after it, from `row` on.
template <int kTokenStep, int kTiles>
__device__ __forceinline__ void store(const Gemm& gemm, int part, int token, int row, int tiles,
                                      const float (&values)[kTiles][2][4]) {
  const i64 start = (part * gemm.tokens + token) * gemm.out.stride;
  const int rows = min(tiles * kTileRows, gemm.weight.outputs - row);
  const auto write = [&](auto* out, int halves, auto value) {
#pragma unroll
    for (int n = 0; n < kTiles * 4 * halves; ++n) {
      const int tile = n / (4 * halves), i = n % (4 * halves), down = i / 2 * 8;
      const int later = i % 2 * kTokenStep;
      const float own = value(values[tile], i / 4, i % 4);
      if (token + later < gemm.tokens && tile * kTileRows + down < rows)
        out[later * gemm.out.stride + 16 * halves * tile + down] = own;
    }
  };
  const auto plain = [](const auto& tile, int m, int i) { return tile[m][i]; };
  if (gemm.epilogue == Epilogue::kFloat) {
    write(static_cast<float*>(gemm.out.data) + start + row, 2, plain);
  } else if (gemm.epilogue == Epilogue::kBf16) {
    write(static_cast<bf16*>(gemm.out.data) + start + row, 2, plain);
  } else {
    write(static_cast<bf16*>(gemm.out.data) + start + (u32(row) / kTileRows * 16 + row % 8), 1,
          [](const auto& tile, int, int i) { return silu(tile[0][i]) * tile[1][i]; });
  }
}

// Tokens are shared evenly among the fewest groups of at most `most`, 16 at a time.
inline int block_tokens(int tokens, int most) {
  return 16 * ceil_div(tokens, 16 * ceil_div(tokens, most));
}

// Gives each block its tokens, and at least one tile in steps of `unit` halves. The grid is groups
// of tokens (adjacent, so that they share weights in L2) by shares of the tiles.
template <class Shape>
dim3 share_out(Gemm& gemm, int sms, int unit) {
  gemm.block_tokens = block_tokens(gemm.tokens, 8 * Shape::kOctets);
  const int groups = ceil_div(gemm.tokens, gemm.block_tokens);
  const int all = 2 * gemm.parts * gemm.weight.tiles();
  gemm.block_halves = std::max(2, unit * ceil_div(all, unit * std::max(1, sms / groups)));
  return dim3(groups, ceil_div(all, gemm.block_halves));
}

}  // namespace capy::wide
