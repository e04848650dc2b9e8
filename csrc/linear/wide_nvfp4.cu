// The wide GEMM of NVFP4, the format of the models that we recommend.
//
// Every pass reads all the tokens from L2 again, and every warp reads them from shared memory. So
// here a chain has only two warps, each with 16 rows of every tile, and a pass takes as many tiles
// as their registers can hold sums for.
#include "linear/wide.h"
#include "linear/wide_pass.cuh"

namespace capy::wide {
namespace {

constexpr int kSlabs = stage_slabs(Format::kNvfp4), kSlabBytes = slab_bytes(Format::kNvfp4);
constexpr int kStageBytes = kSlabs * kSlabBytes, kCodeBytes = kTileRows * kSlabColumns / 2;
constexpr int kPassTiles = 5;

// Dynamic shared memory holds two sides of inputs for each chain, and then a slab of each tile for
// each chain. After a pass the sides take turns to hold a tile's sums.
template <int kMostOctets>
struct Nvfp4Shape {
  static constexpr int kOctets = kMostOctets;
  static constexpr int kChainThreads = 64, kThreads = kChains * kChainThreads;
  static constexpr int kSideBytes = std::bit_ceil(u32(8 * kOctets * kTokenBytes));
  static constexpr int kChainBytes = 2 * kSideBytes;

  __host__ __device__ static int weights_offset(int chain, int tile) {
    return kChains * kChainBytes + (chain * kPassTiles + tile) * kSlabBytes;
  }
};

__device__ inline const u8* weights_of(const Gemm& gemm, const Pass& pass, int tile, int stage) {
  return pass.weights + u32(tile * gemm.weight.slabs() + stage * kSlabs) * kSlabBytes;
}

// Which half of a tile this lane's rows are in. Taking some from each avoids bank conflicts.
__device__ inline int half_of(const Place& place) { return place.seat ^ place.lane / 16; }

// A lane's part in copying its chain's weights. Eight lanes take a tile, a cache line at a time.
template <class Shape>
class WeightCopier {
 public:
  __device__ WeightCopier(const Gemm& gemm, const Place& place, const Pass& pass, u8* shared)
      : shared_(shared) {
    const int tile = place.lane / 8 * 2 + place.seat, chunk = 16 * (place.lane % 8);
    from_ = weights_of(gemm, pass, tile, pass.first + place.chain) + chunk;
    to_ = Shape::weights_offset(place.chain, tile) + chunk;
    has_tile_ = tile < pass.tiles;
  }

  __device__ void advance(int slabs) { from_ += slabs * kSlabBytes; }

  __device__ __forceinline__ void start(bool wanted) const {
#pragma unroll
    for (int at = 0; at < kSlabBytes; at += 128)
      start_chunk_copy_if(has_tile_ & wanted, shared_ + to_ + at, from_ + at);
  }

 private:
  u8* shared_;
  const u8* from_;
  u32 to_;
  bool has_tile_;
};

// One buffer cannot hide DRAM's latency, so a warp brings one tile's weights as far as L2, for all
// the chains. In a turn each chain takes a slab.
class Prefetcher {
 public:
  static constexpr int kTurnsAhead = 3;

  __device__ Prefetcher(const Gemm& gemm, const Pass& pass, int first_turn) {
    const int tile = __shfl_sync(kAllLanes, thread_index() / 32, 0);
    from_ = weights_of(gemm, pass, tile, pass.first);
    left_ = tile < pass.tiles ? (pass.stop - pass.first) * kStageBytes : 0;
    skip(first_turn);
  }

  __device__ __forceinline__ void fetch(int turns) {
    if (left_ > 0 && threadIdx.x % 32 == 0) prefetch_to_l2(from_, min(left_, turns * kTurnBytes));
    skip(turns);
  }

 private:
  static constexpr int kTurnBytes = kChains * kSlabBytes;

  __device__ void skip(int turns) { from_ += turns * kTurnBytes, left_ -= turns * kTurnBytes; }

  const u8* from_;
  int left_;
};

// Adds this warp's chain to `sums`. The copies of its first weights and inputs have been started.
//
// A scheduler has only two warps, so each must keep the tensor cores busy by itself. The loop has
// no branch, and multiplies one tile behind what it decodes: at a barrier there is still work in
// hand.
template <class Shape, int kTiles>
__device__ __forceinline__ void multiply_chain(const Gemm& gemm, const Pass& pass, u8* shared,
                                               float (&sums)[kTiles][Shape::kOctets][4]) {
  // With fewer tokens a slab takes too little time to hide a copy that starts halfway through it.
  constexpr bool kCopiesEarly = Shape::kOctets < 8;
  const Place place;
  const int first = pass.first + place.chain;
  InputCopier<Shape> inputs(gemm, place, shared, first * kSlabs);
  WeightCopier<Shape> weights(gemm, place, pass, shared);
  Prefetcher prefetcher(gemm, pass, Prefetcher::kTurnsAhead);
  const u8* buffer = shared + Shape::weights_offset(place.chain, 0) + 4 * half_of(place);
  const auto word = [&](int tile, int at) {
    return *reinterpret_cast<const u32*>(buffer + tile * kSlabBytes + at);
  };
  int offset = first_input<Shape>(place, 8);

  // Half a slab of one tile, and of all the tokens. The first product is of zeros.
  u32 a[2][4] = {};
  uint4 b[Shape::kOctets] = {};
  const auto multiply = [&](int tile, bool reloads) {
#pragma unroll
    for (int octet = 0; octet < Shape::kOctets; ++octet)
      mma(sums[tile][octet], a[0], b[octet].x, b[octet].y);
#pragma unroll
    for (int octet = 0; octet < Shape::kOctets; ++octet) {
      mma(sums[tile][octet], a[1], b[octet].z, b[octet].w);
      if (reloads)
        b[octet] = *reinterpret_cast<const uint4*>(shared + offset + 8 * octet * kTokenBytes);
    }
  };

#pragma unroll 1
  for (int slabs = kSlabs * ceil_div(pass.stop - first, kChains); slabs > 0; --slabs) {
    meet_chain<Shape>(place);
    u32 codes[kTiles][4], scales[kTiles];
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      scales[tile] = word(tile, kCodeBytes + place.lane / 2 * 8);
#pragma unroll
      for (int i = 0; i < 4; ++i) codes[tile][i] = word(tile, 8 * (32 * i + place.lane));
    }
    const int step = slabs_to_next(slabs % kSlabs, kSlabs);
    inputs.advance(step), weights.advance(step);
    if (kCopiesEarly) inputs.start(slabs > 1);
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) {
      const int half_slab = i / kTiles, tile = i % kTiles;
      multiply((tile + kTiles - 1) % kTiles, tile == 0);
      if (tile == 0) offset ^= kTokenBytes / 2 + half_slab * Shape::kSideBytes;
#pragma unroll
      for (int j = 0; j < 2; ++j)
        decode_nvfp4(codes[tile][2 * half_slab + j], scales[tile], half_slab, a[j]);
      if (i) continue;
      meet_warps(1 + place.chain, Shape::kChainThreads);  // Both have the weights in registers.
      weights.start(slabs > 1);
      if (!kCopiesEarly) inputs.start(slabs > 1);
      prefetcher.fetch(1);
    }
  }
  multiply(kTiles - 1, false);
}

// Adds the chains' sums through shared memory. Each warp gets an octet.
template <class Shape, int kTiles>
__device__ __forceinline__ void add_chains(const Gemm& gemm, const Pass& next,
                                           const float (&sums)[kTiles][Shape::kOctets][4],
                                           u8* shared, const float* factors,
                                           float (&totals)[kPassTiles][2][4]) {
  const Place place;
  const int own_octet = min(thread_index() / 32, Shape::kOctets - 1);
  meet_chain<Shape>(place);
#pragma unroll
  for (int tile = 0; tile < kTiles; ++tile) {
    const auto operand = [&](int chain, int m, int octet) -> float4& {
      u8* side = shared + chain * Shape::kChainBytes + tile % 2 * Shape::kSideBytes;
      return reinterpret_cast<float4*>(side)[32 * (2 * octet + m) + place.lane];
    };
#pragma unroll
    for (int octet = 0; octet < Shape::kOctets; ++octet) {
      const float (&c)[4] = sums[tile][octet];
      operand(place.chain, half_of(place), octet) = {c[0], c[1], c[2], c[3]};
    }
    __syncthreads();
    if (tile == 0) Prefetcher(gemm, next, 0).fetch(Prefetcher::kTurnsAhead);
#pragma unroll
    for (int m = 0; m < 2; ++m) {
      add_operands([&](int chain) { return operand(chain, m, own_octet); },
                   factors + tile * kTileRows + 16 * m, place.lane, totals[tile][m]);
    }
  }
}

// Starts to copy the pass's factors, and each chain's first weights and inputs.
template <class Shape>
__device__ __forceinline__ void start_pass(const Gemm& gemm, const Pass& pass, u8* shared,
                                           float* factors, bool prefetches) {
  const Place place;
  const int stage = pass.first + place.chain, row = thread_index();
  WeightCopier<Shape>(gemm, place, pass, shared).start(stage < pass.stop);
  if (prefetches) Prefetcher(gemm, pass, 0).fetch(Prefetcher::kTurnsAhead);
  if (row < pass.tiles * kTileRows)
    start_word_copy(&factors[row], gemm.weight.factors + pass.first_tile * kTileRows + row);
  await_previous_kernel();
  release_next_kernel();
  InputCopier<Shape>(gemm, place, shared, stage * kSlabs).start(stage < pass.stop);
}

// Calls `body` with a count from 1 to kMost as a compile-time constant.
template <int kMost, class Body>
__device__ __forceinline__ void with_count(int count, Body body) {
  if (kMost == 1 || count == kMost) return body.template operator()<kMost>();
  if constexpr (kMost > 1) with_count<kMost - 1>(count, body);
}

template <class Shape>
__global__ void __launch_bounds__(Shape::kThreads, 1)
    nvfp4_gemm_kernel(const __grid_constant__ Gemm gemm) {
  extern __shared__ __align__(128) u8 shared[];
  __shared__ float factors[kPassTiles * kTileRows];
  // The present pass and the next take turns.
  __shared__ Pass passes[2];

  constexpr int kMost = kPassTiles - (Shape::kOctets == 8) * CAPY_BY_TARGET(0, 0, 1);
  if (threadIdx.x == 0) passes[0] = plan_pass(gemm, blockIdx.y * gemm.block_tiles, kMost, 0);
  __syncthreads();
  start_pass<Shape>(gemm, passes[0], shared, factors, true);
  for (int turn = 0;; turn ^= 1) {
    const Pass &pass = passes[turn], &next = passes[turn ^ 1];
    if (threadIdx.x == Shape::kThreads - 1)
      passes[turn ^ 1] = plan_pass(gemm, tile_after(gemm, pass), kMost, 0);
    float totals[kPassTiles][2][4] = {};
    with_count<kMost>(pass.tiles, [&]<int kTiles>() {
      float sums[kTiles][Shape::kOctets][4] = {};
      multiply_chain<Shape>(gemm, pass, shared, sums);
      add_chains<Shape>(gemm, next, sums, shared, factors, totals);
    });

    // The results are stored while the next pass's first copies travel.
    const Pass done = pass;
    if (next.tiles) __syncthreads(), start_pass<Shape>(gemm, next, shared, factors, false);
    const int token = thread_index() / 32 * 8, lane = thread_index() % 32;
    if (token < token_count(gemm)) {
      store(gemm, done.part, first_token(gemm) + token + lane % 4 * 2,
            done.first_tile * kTileRows + lane / 4, done.tiles, totals);
    }
    if (!next.tiles) return;
  }
}

template <int kOctets>
void launch_gemm(Gemm gemm, int sms, Stream stream) {
  std::fill_n(gemm.sizes, gemm.weight.segment_count, Sizes{kSlabs, kStageBytes});
  const dim3 grid = share_out<Nvfp4Shape<kOctets>>(gemm, sms);
  launch(nvfp4_gemm_kernel<Nvfp4Shape<kOctets>>, grid, Nvfp4Shape<kOctets>::kThreads,
         Nvfp4Shape<kOctets>::weights_offset(kChains, 0), stream, gemm);
}

}  // namespace
}  // namespace capy::wide

namespace capy {

void wide_nvfp4_gemm(const Weight& weight, Rows<const bf16> x, int tokens, Rows<void> out,
                     Epilogue epilogue, int parts, int sms, Stream stream) {
  const wide::Gemm gemm{weight, false, x, tokens, out, epilogue, parts};
  const int block_tokens = wide::block_tokens(tokens, kWideGroupTokens);
  if (block_tokens <= 32) return wide::launch_gemm<4>(gemm, sms, stream);
  if (block_tokens <= 48) return wide::launch_gemm<6>(gemm, sms, stream);
  wide::launch_gemm<8>(gemm, sms, stream);
}

}  // namespace capy
