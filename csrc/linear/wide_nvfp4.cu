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
constexpr int kPassTiles = 5, kWarps = 2 * kChains;
// So every pass starts with side 0 and with phase 0 of the barriers, and slabs take them in turn.
static_assert(kSlabs == 2);
static_assert(Boxes::kColumns == kSlabColumns);

// Dynamic shared memory holds two sides of inputs for each chain, and then a slab of each tile for
// each chain. After a pass the sides take turns to hold a tile's sums.
template <int kMostOctets>
struct Nvfp4Shape {
  static constexpr int kOctets = kMostOctets;
  static constexpr int kChainThreads = 64, kThreads = 32 * kWarps;
  static_assert(kPassTiles <= kWarps && kOctets <= kWarps, "a warp takes one of each");
  static constexpr int kSideBytes = std::bit_ceil(u32(8 * kOctets * kTokenBytes));
  static constexpr int kChainBytes = 2 * kSideBytes;

  __host__ __device__ static int weights_offset(int chain, int tile) {
    return kChains * kChainBytes + (chain * kPassTiles + tile) * kSlabBytes;
  }
};

__device__ inline u32 slab_offset(const Gemm& gemm, int tile, int slab) {
  return u32(tile * gemm.weight.slabs() + slab) * kSlabBytes;
}

// Which half of a tile this lane's rows are in. Taking some from each avoids bank conflicts.
__device__ inline int half_of(const Place& place) { return place.seat ^ place.lane / 16; }

// A chain's copies of a slab: one warp starts those of the weights, and the other those of the
// inputs.
template <class Shape>
struct SlabCopier {
  const Gemm& gemm;
  const Boxes& x;
  CopyBarrier* barriers;
  u8* shared;

  __device__ __forceinline__ void weights(const Place& place, const u8* first_tile, int tiles,
                                          int slab) const {
    if (place.seat != 0) return;
    barriers[place.chain].template fill<Reuse::kOften>(
        elected_lane(place.lane), tiles * kSlabBytes, [&](auto copy) {
#pragma unroll
          for (int tile = 0; tile < kPassTiles; ++tile) {
            if (tile < tiles)
              copy(shared + Shape::weights_offset(place.chain, tile),
                   first_tile + slab_offset(gemm, tile, slab), kSlabBytes);
          }
        });
  }

  __device__ __forceinline__ void inputs(const Place& place, int slab) const {
    if (place.seat != 1) return;
    u8* side = shared + place.chain * Shape::kChainBytes + slab % 2 * Shape::kSideBytes;
    barriers[place.chain].template fill_box<8 * Shape::kOctets>(
        elected_lane(place.lane), side, x, slab * kSlabColumns, first_token(gemm));
  }
};

// One buffer cannot hide DRAM's latency, so a warp brings one tile's weights as far as L2, for all
// the chains. In a turn each chain takes a slab.
class Prefetcher {
 public:
  static constexpr int kTurnsAhead = 3;

  __device__ Prefetcher(const Gemm& gemm, const Pass& pass, int first_turn) {
    const int tile = uniform(thread_index() / 32);
    from_ = pass.weights + slab_offset(gemm, tile, pass.first * kSlabs);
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

// Adds this warp's chain to `sums`. The copies of its first slab have been started.
//
// A scheduler has only two warps, so each must keep the tensor cores busy by itself. It multiplies
// one tile behind what it decodes, and so has work in hand while it loads the next slab.
template <class Shape, int kTiles>
__device__ __forceinline__ void multiply_chain(const Gemm& gemm, const Pass& pass,
                                               const SlabCopier<Shape>& copier, u8* shared,
                                               float (&sums)[kTiles][Shape::kOctets][4]) {
  // A refill first waits for the warp's loads. By the second tile they have arrived.
  constexpr int kRefillTile = std::min(CAPY_BY_TARGET(1, 1, 2), kTiles - 1);
  const Place place;
  const int first = pass.first + place.chain;
  const u8* weights = reinterpret_cast<const u8*>(uniform(u64(pass.weights)));
  int slab = uniform(first * kSlabs);
  Prefetcher prefetcher(gemm, pass, Prefetcher::kTurnsAhead);
  const u8* buffer = shared + Shape::weights_offset(place.chain, 0) + 4 * half_of(place);
  const auto word = [&](int tile, int at) {
    return *reinterpret_cast<const u32*>(buffer + tile * kSlabBytes + at);
  };
  // Columns 2t and 2t + 1 of the MMA are tokens t and t + 4, which lie in different banks.
  const int token = place.lane / 8 + (place.lane & 4);
  int offset = place.chain * Shape::kChainBytes + swizzled(token, place.lane % 4, kTokenBytes);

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
  for (int slabs = uniform(kSlabs * ceil_div(pass.stop - first, kChains)); slabs > 0; --slabs) {
    copier.barriers[place.chain].wait(slabs % 2);
    u32 codes[kTiles][4], scales[kTiles];  // This lane's words of a `Slab`.
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      scales[tile] = word(tile, kCodeBytes + place.lane / 2 * 8);
#pragma unroll
      for (int i = 0; i < 4; ++i) codes[tile][i] = word(tile, 8 * (32 * i + place.lane));
    }
    slab += slabs_to_next(slabs % kSlabs, kSlabs);
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) {
      const int half_slab = i / kTiles, tile = i % kTiles;
      multiply((tile + kTiles - 1) % kTiles, tile == 0);
      // On to the slab's other half, and after that to the other side.
      if (tile == 0) offset ^= kTokenBytes / 2 + half_slab * Shape::kSideBytes;
#pragma unroll
      for (int j = 0; j < 2; ++j)
        decode_nvfp4(codes[tile][2 * half_slab + j], scales[tile], half_slab, a[j]);
      if (i != kRefillTile) continue;
      meet_warps(1 + place.chain, Shape::kChainThreads);  // Both have the weights in registers.
      if (slabs > 1) copier.weights(place, weights, kTiles, slab), copier.inputs(place, slab);
      prefetcher.fetch(1);
    }
  }
  multiply(kTiles - 1, false);
}

// Adds the chains' sums through shared memory, and applies the factors. Each warp gets an octet.
template <class Shape, int kTiles>
__device__ __forceinline__ void add_chains(const Gemm& gemm, const Pass& next,
                                           const float (&sums)[kTiles][Shape::kOctets][4],
                                           u8* shared, const float* factors,
                                           float (&totals)[kPassTiles][2][4]) {
  const Place place;
  const int own_octet = min(thread_index() / 32, Shape::kOctets - 1);
  await_all_copies();
  meet_warps(1 + place.chain, Shape::kChainThreads);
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
__device__ __forceinline__ void start_pass(const Gemm& gemm, const Pass& pass,
                                           const SlabCopier<Shape>& copier, float* factors,
                                           bool prefetches) {
  const Place place;
  const int stage = pass.first + place.chain, row = thread_index();
  if (stage < pass.stop) copier.weights(place, pass.weights, pass.tiles, stage * kSlabs);
  if (prefetches) Prefetcher(gemm, pass, 0).fetch(Prefetcher::kTurnsAhead);
  if (row < pass.tiles * kTileRows)
    start_word_copy(&factors[row], gemm.weight.factors + pass.first_tile * kTileRows + row);
  await_previous_kernel();
  release_next_kernel();
  if (place.seat == 1) fence_global_for_copies();
  if (stage < pass.stop) copier.inputs(place, stage * kSlabs);
}

// Calls `body` with a count from 1 to kMost as a compile-time constant.
template <int kMost, class Body>
__device__ __forceinline__ void with_count(int count, Body body) {
  if (kMost == 1 || count == kMost) return body.template operator()<kMost>();
  if constexpr (kMost > 1) with_count<kMost - 1>(count, body);
}

template <class Shape>
__global__ void __launch_bounds__(Shape::kThreads, 1)
    nvfp4_gemm_kernel(const __grid_constant__ Gemm gemm, const __grid_constant__ Boxes x) {
  extern __shared__ __align__(1024) u8 shared[];
  __shared__ CopyBarrier barriers[kChains];
  __shared__ float factors[kPassTiles * kTileRows];
  // The present pass and the next take turns.
  __shared__ Pass passes[2];

  if (threadIdx.x == 0) passes[0] = plan_pass(gemm, blockIdx.y * gemm.block_tiles, 0);
  if (threadIdx.x == 32) {
    for (CopyBarrier& barrier : barriers) barrier.init(2);
  }
  if (threadIdx.x == 64) prefetch_tensor_map(x);
  __syncthreads();
  const SlabCopier<Shape> copier{gemm, x, barriers, shared};
  start_pass<Shape>(gemm, passes[0], copier, factors, true);
  for (int turn = 0;; turn ^= 1) {
    const Pass &pass = passes[turn], &next = passes[turn ^ 1];
    if (threadIdx.x == Shape::kThreads - 1)
      passes[turn ^ 1] = plan_pass(gemm, tile_after(gemm, pass), 0);
    float totals[kPassTiles][2][4] = {};
    with_count<kPassTiles>(pass.tiles, [&]<int kTiles>() {
      float sums[kTiles][Shape::kOctets][4] = {};
      multiply_chain<Shape>(gemm, pass, copier, shared, sums);
      add_chains<Shape>(gemm, next, sums, shared, factors, totals);
    });

    // The results are stored while the next pass's first copies travel.
    const Pass done = pass;
    if (next.tiles) __syncthreads(), start_pass<Shape>(gemm, next, copier, factors, false);
    const int token = thread_index() / 32 * 8, lane = thread_index() % 32;
    if (token < token_count(gemm)) {
      store<4>(gemm, done.part, first_token(gemm) + token + lane % 4,
               done.first_tile * kTileRows + lane / 4, done.tiles, totals);
    }
    if (!next.tiles) return;
  }
}

template <int kOctets>
void launch_gemm(Gemm gemm, int sms, Stream stream) {
  std::fill_n(gemm.sizes, gemm.weight.segment_count, Sizes{kSlabs, kStageBytes});
  gemm.pass_tiles = kPassTiles;
  using Shape = Nvfp4Shape<kOctets>;
  const dim3 grid = share_out<Shape>(gemm, sms);
  const auto kernel = nvfp4_gemm_kernel<Shape>;
  const size_t bytes = Shape::weights_offset(kChains, 0);
  const int target = prepare_launch(reinterpret_cast<const void*>(kernel), bytes);
  launch(kernel, grid, Shape::kThreads, bytes, stream, gemm,
         boxes_of(gemm.x, gemm.tokens, gemm.weight.inputs, 8 * kOctets, target));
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
