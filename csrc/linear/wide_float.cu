// The wide GEMM of NVFP4 and of FP8, the formats of the models that we recommend. Neither has
// scales that follow the MMAs.
//
// Every pass reads all the tokens from L2 again, and every warp reads them from shared memory. So
// here a chain has only two warps, each with 16 rows of every tile, and a pass takes as many tiles
// as their registers can hold sums for.
#include "linear/wide.h"
#include "linear/wide_pass.cuh"

namespace capy::wide {
namespace {

constexpr int kWarps = 2 * kChains;
static_assert(Boxes::kColumns == kSlabColumns);

// Dynamic shared memory holds two sides of inputs for each chain, and then a slab of each tile for
// each chain. After a pass the sides take turns to hold a tile's sums.
template <Format F, int kMostOctets>
struct FloatShape {
  static constexpr Format kFormat = F;
  static constexpr int kSlabs = stage_slabs(F), kSlabBytes = slab_bytes(F);
  static constexpr int kOctets = kMostOctets, kPassTiles = F == Format::kNvfp4 ? 5 : 4;
  static constexpr int kChainThreads = 64, kThreads = 32 * kWarps;
  static_assert(kPassTiles <= kWarps, "a warp prefetches one tile");
  static_assert(kOctets <= kWarps, "a warp stores one octet");
  static constexpr int kSideBytes = std::bit_ceil(u32(8 * kOctets * kTokenBytes));
  static constexpr int kChainBytes = 2 * kSideBytes;

  // Copies by lanes need registers too.
  __host__ __device__ static constexpr int pass_tiles(int target) {
    return target < kFirstTargetWithBulkCopies && kOctets == 8 ? 4 : kPassTiles;
  }

  __host__ __device__ static int weights_offset(int chain, int tile) {
    return kChains * kChainBytes + (chain * kPassTiles + tile) * kSlabBytes;
  }

  __device__ static u32 slab_offset(const Gemm& gemm, int tile, int slab) {
    return u32(tile * gemm.weight.slabs() + slab) * kSlabBytes;
  }
};

// The first 16 lanes of a warp take their rows from a tile's first half, and the others the same
// rows of the second. That avoids bank conflicts, and keeps SwiGLU's gate and up rows together, so
// two blocks can share a tile: the earlier takes seat 0's rows, and the later seat 1's.
struct SeatRows {
  int half, lane;  // where a `Slab` has this lane's words

  __device__ explicit SeatRows(const Place& place)
      : half(place.lane / 16), lane(16 * place.seat + place.lane % 16) {}
};

// The tiles of a pass that are left to one seat of this block. A tile that is alone in its pass is
// computed whole. A neighbour that has half of it then writes the same values.
struct SeatTiles {
  int first, count;

  __device__ SeatTiles(const Gemm& gemm, const Pass& pass, int seat) {
    const int half =
        2 * (tile_after(gemm, pass) - pass.tiles) + seat - blockIdx.y * gemm.block_halves;
    first = pass.tiles > 1 && half < 0;
    count =
        pass.tiles - first - (pass.tiles > 1 && half + 2 * (pass.tiles - 1) >= gemm.block_halves);
  }
};

// This lane's words of a `Slab`.
template <Format F>
class SlabWords {
 public:
  __device__ __forceinline__ void load(const u8* slab, SeatRows rows) {
    const auto word = [&](int at) {
      return reinterpret_cast<const u32*>(slab)[2 * at + rows.half];
    };
    if constexpr (F == Format::kNvfp4) scales_ = word(32 * kBits + rows.lane / 2);
#pragma unroll
    for (int i = 0; i < kBits; ++i) codes_[i] = word(32 * i + rows.lane);
  }

  __device__ __forceinline__ void fragment(int step, u32 (&a)[4]) const {
    if constexpr (F == Format::kNvfp4) {
      decode_nvfp4(codes_[step], scales_, step / 2, a);
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) a[i] = fp8_pair(codes_[2 * step + i / 2], i % 2);
    }
  }

 private:
  static constexpr int kBits = code_bits(F);
  u32 codes_[kBits], scales_;
};

// A chain's copies of a slab: one warp starts those of the weights, and the other those of the
// inputs.
template <class Shape>
struct SlabCopier {
  const Gemm& gemm;
  const Boxes& x;
  CopyBarrier* barriers;
  u8* shared;

  // There are kLeast to kMost tiles. Each copy that needs a test holds up the whole chain.
  template <int kLeast, int kMost>
  __device__ __forceinline__ void weights(const Place& place, const u8* first_tile, int tiles,
                                          int slab) const {
    if (place.seat != 0) return;
    barriers[place.chain].template fill<Reuse::kOnce>(
        elected_lane(place.lane), tiles * Shape::kSlabBytes, [&](auto copy) {
#pragma unroll
          for (int tile = 0; tile < std::min(kMost, int(Shape::kPassTiles)); ++tile) {
            if (tile < kLeast || tile < tiles)
              copy(shared + Shape::weights_offset(place.chain, tile),
                   first_tile + Shape::slab_offset(gemm, tile, slab), Shape::kSlabBytes);
          }
        });
  }

  __device__ __forceinline__ void inputs(const Place& place, int slab, int side) const {
    if (place.seat != 1) return;
    u8* to = shared + place.chain * Shape::kChainBytes + side * Shape::kSideBytes;
    barriers[place.chain].template fill_box<8 * Shape::kOctets>(
        elected_lane(place.lane), to, x, slab * kSlabColumns, first_token(gemm));
  }
};

// One buffer cannot hide DRAM's latency, so a warp brings one tile's weights as far as L2, for all
// the chains. In a turn each chain takes a slab.
template <class Shape>
class Prefetcher {
 public:
  static constexpr int kTurnsAhead = Shape::kFormat == Format::kNvfp4 ? 3 : 2;

  __device__ Prefetcher(const Gemm& gemm, const Pass& pass, int first_turn) {
    const int tile = uniform(thread_index() / 32);
    from_ = pass.weights + Shape::slab_offset(gemm, tile, pass.first * Shape::kSlabs);
    left_ = tile < pass.tiles ? (pass.stop - pass.first) * stage_bytes(Shape::kFormat) : 0;
    skip(first_turn);
  }

  __device__ __forceinline__ void fetch(int turns) {
    if (left_ > 0 && threadIdx.x % 32 == 0) prefetch_to_l2(from_, min(left_, turns * kTurnBytes));
    skip(turns);
  }

  __device__ __forceinline__ void start() { fetch(kTurnsAhead); }

 private:
  static constexpr int kTurnBytes = kChains * Shape::kSlabBytes;

  __device__ void skip(int turns) { from_ += turns * kTurnBytes, left_ -= turns * kTurnBytes; }

  const u8* from_;
  int left_;
};

// Adds this warp's chain to `sums`. The copies of its first slab have been started, into side 0.
// `phase` is that of the chain's barrier.
//
// A scheduler has only two warps, so each must keep the tensor cores busy by itself. It multiplies
// one tile behind what it decodes, and so has work in hand while it loads the next slab.
template <class Shape, int kTiles>
__device__ __forceinline__ void multiply_chain(const Gemm& gemm, const Pass& pass,
                                               const SlabCopier<Shape>& copier, u8* shared,
                                               u32& phase,
                                               float (&sums)[kTiles][Shape::kOctets][4]) {
  constexpr int kSlabs = Shape::kSlabs;
  // A refill first waits for the warp's loads, so it comes a tile or two after them. Where
  // registers allow, the inputs follow later, so that a scheduler's two warps do not pause
  // together.
  constexpr int kWeightsAt = std::min(CAPY_BY_TARGET(1, 2, 2), kTiles - 1);
  constexpr int kInputsAt = kWeightsAt + (kTiles > 2 ? CAPY_BY_TARGET(0, 2, 0) : 0);
  const Place place;
  const int first = pass.first + place.chain;
  const u8* weights = reinterpret_cast<const u8*>(uniform(u64(pass.weights)));
  int slab = uniform(first * kSlabs);
  Prefetcher<Shape> prefetcher(gemm, pass, Prefetcher<Shape>::kTurnsAhead);
  const SeatRows rows(place);
  const int tiles = uniform(pass.tiles);
  const u8* buffer =
      shared + Shape::weights_offset(place.chain, SeatTiles(gemm, pass, place.seat).first);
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

  const int count = kSlabs * uniform(ceil_div(pass.stop - first, kChains));
#pragma unroll 1
  for (int slabs = count; slabs > 0; --slabs) {
    const u32 side = u32(count - slabs) % 2;
    copier.barriers[place.chain].wait(phase ^ side);
    SlabWords<Shape::kFormat> words[kTiles];
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile)
      words[tile].load(buffer + tile * Shape::kSlabBytes, rows);
    slab += slabs_to_next(slabs % kSlabs, kSlabs);
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) {
      const int half_slab = i / kTiles, tile = i % kTiles;
      multiply((tile + kTiles - 1) % kTiles, tile == 0);
      // On to the slab's other half, and after that to the other side.
      if (tile == 0) offset ^= kTokenBytes / 2 + half_slab * Shape::kSideBytes;
#pragma unroll
      for (int j = 0; j < 2; ++j) words[tile].fragment(2 * half_slab + j, a[j]);
      if (i == kWeightsAt) {
        meet_warps(1 + place.chain, Shape::kChainThreads);  // Both have the weights in registers.
        if (slabs > 1) copier.template weights<kTiles, kTiles + 1>(place, weights, tiles, slab);
      }
      if (i == kInputsAt && slabs > 1) copier.inputs(place, slab, side ^ 1);
      if (i == kWeightsAt) prefetcher.fetch(1);
    }
  }
  multiply(kTiles - 1, false);
  phase ^= count % 2;
}

// Adds the chains' sums through shared memory, and applies the factors. Each warp gets an octet,
// and each half of it the rows of one seat.
template <class Shape, int kTiles>
__device__ __forceinline__ void add_chains(const Gemm& gemm, const Pass& pass, const Pass& next,
                                           const float (&sums)[kTiles][Shape::kOctets][4],
                                           u8* shared, const float* factors,
                                           float (&totals)[Shape::kPassTiles][2][4]) {
  const Place place;
  const SeatRows rows(place);
  const SeatTiles taken(gemm, pass, place.lane / 16);
  const int own_octet = min(thread_index() / 32, Shape::kOctets - 1), tiles = pass.tiles;
  await_all_copies();
  meet_warps(1 + place.chain, Shape::kChainThreads);
#pragma unroll
  for (int tile = 0; tile < std::min(kTiles + 1, int(Shape::kPassTiles)); ++tile) {
    const auto operands = [&](int chain, int m, int octet) {
      u8* side = shared + chain * Shape::kChainBytes + tile % 2 * Shape::kSideBytes;
      return reinterpret_cast<float4*>(side) + 32 * (2 * octet + m);
    };
    if (tile == kTiles && tiles == kTiles) break;  // The other seat has no more either.
#pragma unroll
    for (int octet = 0; tile < kTiles && octet < Shape::kOctets; ++octet) {
      const float (&c)[4] = sums[tile][octet];
      operands(place.chain, rows.half, octet)[rows.lane] = {c[0], c[1], c[2], c[3]};
    }
    meet_warps(1 + kChains, Shape::kThreads);  // The seats may be in different copies of this code.
    if (tile == 0) Prefetcher<Shape>(gemm, next, 0).start();
    const float* own_factors = factors + min(taken.first + tile, tiles - 1) * kTileRows;
#pragma unroll
    for (int m = 0; m < 2; ++m) {
      add_operands([&](int chain) { return operands(chain, m, own_octet)[place.lane]; },
                   own_factors + 16 * m, place.lane, totals[tile][m]);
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
  if (stage < pass.stop)
    copier.template weights<1, Shape::kPassTiles>(place, pass.weights, pass.tiles,
                                                  stage * Shape::kSlabs);
  if (prefetches) Prefetcher<Shape>(gemm, pass, 0).start();
  if (row < pass.tiles * kTileRows)
    start_word_copy(&factors[row], gemm.weight.factors + pass.first_tile * kTileRows + row);
  await_previous_kernel();
  release_next_kernel();
  if (place.seat == 1) fence_global_for_copies();
  if (stage < pass.stop) copier.inputs(place, stage * Shape::kSlabs, 0);
}

// Calls `body` with a count from 1 to kMost as a compile-time constant.
template <int kMost, class Body>
__device__ __forceinline__ void with_count(int count, Body body) {
  if (kMost == 1 || count == kMost) return body.template operator()<kMost>();
  if constexpr (kMost > 1) with_count<kMost - 1>(count, body);
}

template <class Shape>
__global__ void __launch_bounds__(Shape::kThreads, 1)
    float_gemm_kernel(const __grid_constant__ Gemm gemm, const __grid_constant__ Boxes x) {
  constexpr int kPassTiles = Shape::kPassTiles;
  extern __shared__ __align__(1024) u8 shared[];
  __shared__ CopyBarrier barriers[kChains];
  __shared__ float factors[kPassTiles * kTileRows];
  // The present pass and the next take turns.
  __shared__ Pass passes[2];

  if (threadIdx.x == 0) passes[0] = plan_pass(gemm, first_tile_of_block(gemm), 0);
  if (threadIdx.x == 32) {
    for (CopyBarrier& barrier : barriers) barrier.init(2);
  }
  if (threadIdx.x == 64) prefetch_tensor_map(x);
  __syncthreads();
  const SlabCopier<Shape> copier{gemm, x, barriers, shared};
  start_pass<Shape>(gemm, passes[0], copier, factors, true);
  u32 phase = 0;
  for (int turn = 0;; turn ^= 1) {
    const Pass &pass = passes[turn], &next = passes[turn ^ 1];
    if (threadIdx.x == Shape::kThreads - 1)
      passes[turn ^ 1] = plan_pass(gemm, tile_after(gemm, pass), 0);
    float totals[kPassTiles][2][4] = {};
    const SeatTiles own(gemm, pass, Place().seat);
    with_count<Shape::pass_tiles(kTarget)>(own.count, [&]<int kTiles>() {
      float sums[kTiles][Shape::kOctets][4] = {};
      multiply_chain<Shape>(gemm, pass, copier, shared, phase, sums);
      add_chains<Shape>(gemm, pass, next, sums, shared, factors, totals);
    });

    // The results are stored while the next pass's first copies travel.
    const Pass done = pass;
    if (next.tiles) __syncthreads(), start_pass<Shape>(gemm, next, copier, factors, false);
    const int token = thread_index() / 32 * 8, lane = thread_index() % 32;
    if (token < token_count(gemm)) {
      const SeatTiles taken(gemm, done, lane / 16);
      store<4>(gemm, done.part, first_token(gemm) + token + lane % 4,
               (done.first_tile + taken.first) * kTileRows + lane / 4, taken.count, totals);
    }
    if (!next.tiles) return;
  }
}

template <Format F, int kOctets>
void launch_gemm(Gemm gemm, int sms, Stream stream) {
  using Shape = FloatShape<F, kOctets>;
  std::fill_n(gemm.sizes, gemm.weight.segment_count, Sizes{Shape::kSlabs, stage_bytes(F)});
  const dim3 grid = share_out<Shape>(gemm, sms, /*unit=*/1);
  const auto kernel = float_gemm_kernel<Shape>;
  const size_t bytes = Shape::weights_offset(kChains, 0);
  const int target = prepare_launch(reinterpret_cast<const void*>(kernel), bytes);
  gemm.pass_tiles = Shape::pass_tiles(target);
  launch(kernel, grid, Shape::kThreads, bytes, stream, gemm,
         boxes_of(gemm.x, gemm.tokens, gemm.weight.inputs, 8 * kOctets, target));
}

template <Format F>
void launch_for_tokens(const Gemm& gemm, int sms, Stream stream) {
  const int tokens = block_tokens(gemm.tokens, kWideGroupTokens);
  if constexpr (F == Format::kNvfp4) {
    if (tokens <= 32) return launch_gemm<F, 4>(gemm, sms, stream);
  }
  if (tokens <= 48) return launch_gemm<F, 6>(gemm, sms, stream);
  launch_gemm<F, 8>(gemm, sms, stream);
}

}  // namespace
}  // namespace capy::wide

namespace capy {

void wide_float_gemm(const Weight& weight, Rows<const bf16> x, int tokens, Rows<void> out,
                     Epilogue epilogue, int parts, int sms, Stream stream) {
  const wide::Gemm gemm{weight, false, x, tokens, out, epilogue, parts};
  if (weight.segments[0].format == Format::kFp8)
    return wide::launch_for_tokens<Format::kFp8>(gemm, sms, stream);
  wide::launch_for_tokens<Format::kNvfp4>(gemm, sms, stream);
}

}  // namespace capy
