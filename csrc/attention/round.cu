// Attention for the few rows of a round, at the speed of reading the cache.
//
// A warp owns 64 columns of the head, and decodes just those from the packed tile into registers.
// Keys and values are the MMA's A operand, and rows come eight at a time as its columns. The warps'
// partial scores meet in shared memory, where eight threads take each row's softmax.
#include "attention/tile_queue.cuh"
#include "common/launch.cuh"

namespace capy {
namespace {

constexpr int kWarpColumns = 64, kRowLanes = 8;

template <int kHeadDim, bool kPacked, int kOctets>
struct Round {
  using Element = ElementOf<kPacked>;
  static constexpr int kWarps = kHeadDim / kWarpColumns, kRows = 8 * kOctets;
  static constexpr int kRowsAtOnce = 32 * kWarps / kRowLanes,
                       kPasses = ceil_div(kRows, kRowsAtOnce);

  static constexpr bool kTakesSeveralSplits = kRows > 24;

  struct Shared {
    float4 scores[kWarps][kRows][kRowLanes];  // swizzled
    alignas(16) uint2 weights[kRows][kRowLanes];
    alignas(8) float factors[kRows];
    Row rows[kRows];
    TileQueue queue;
  };

  const Attend& op;
  Shared& shared;
  const int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  // Row 8o + g, at the lane's two chunks of a key: [o][pair of values].
  uint2 queries[kOctets][4];
  // Rows 8o + 2t and the next, at columns 8g + 2i and the next: [o][i], as `mma` lays out C.
  float out[kOctets][4][4];
  Softmax softmax[kPasses];

  __device__ __forceinline__ void load_queries(const Share& share) {
#pragma unroll
    for (int o = 0; o < kOctets; ++o) {
      const Row row = shared.rows[8 * o + g];
      const uint2* source = reinterpret_cast<const uint2*>(share.query(op, 8 * o + g)) + 16 * warp +
                            t / 2 * 8 + t % 2;
#pragma unroll
      for (int pair = 0; pair < 4; ++pair)
        queries[o][pair] = row.last_key >= 0 ? source[2 * pair] : uint2{};
    }
  }

  __device__ __forceinline__ void begin() {
#pragma unroll
    for (int i = 0; i < 16 * kOctets; ++i) out[i / 16][i / 4 % 4][i % 4] = 0;
#pragma unroll
    for (Softmax& state : softmax) state = {};
  }

  // The lane holds two chunks each of keys 4g .. 4g + 3.
  __device__ __forceinline__ void score(const u8* plane) {
    uint4 keys[4][2];
    with_codec<kPacked>(op.cache.key, [&]<Codec kCodec>() {
#pragma unroll
      for (int i = 0; i < 4; ++i)
        decode_chunks<kCodec, kHeadDim, 2>(plane, 4 * g + i, 8 * warp + 2 * t, keys[i]);
    });
#pragma unroll
    for (int o = 0; o < kOctets; ++o) {
      const uint2* q = queries[o];
      float sums[2][4] = {};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int m = i % 2, c = i / 2;
        const uint4 a = keys[2 * m][c], b = keys[2 * m + 1][c];
        mma<Element>(sums[m], {a.x, b.x, a.y, b.y}, c ? q[0].y : q[0].x, c ? q[1].y : q[1].x);
        mma<Element>(sums[m], {a.z, b.z, a.w, b.w}, c ? q[2].y : q[2].x, c ? q[3].y : q[3].x);
      }
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        shared.scores[warp][8 * o + 2 * t + r][g ^ 2 * t] = {sums[0][r], sums[0][2 + r], sums[1][r],
                                                             sums[1][2 + r]};
      }
    }
  }

  // The lane holds chunk g of keys 8t .. 8t + 7.
  __device__ __forceinline__ void load_values(const u8* plane, uint4 (&values)[8]) const {
    with_codec<kPacked>(op.cache.value, [&]<Codec kCodec>() {
#pragma unroll
      for (int i = 0; i < 8; ++i)
        values[i] = decode_chunk<kCodec, kHeadDim>(plane, 8 * t + i, 8 * warp + g);
    });
  }

  template <class Body>
  __device__ __forceinline__ void each_row(Body body) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int row = pass * kRowsAtOnce + threadIdx.x / kRowLanes;
      if ((pass + 1) * kRowsAtOnce <= kRows || row < kRows)
        body(row, threadIdx.x % kRowLanes, softmax[pass]);
    }
  }

  __device__ __forceinline__ void weigh(int first_key) {
    each_row([&](int row, int part, Softmax& state) {
      float scores[4] = {};
#pragma unroll
      for (int w = 0; w < kWarps; ++w) {
        const float4 s = shared.scores[w][row][part ^ row % 8 / 2 * 2];
        scores[0] += s.x, scores[1] += s.y, scores[2] += s.z, scores[3] += s.w;
      }
      const Row visible = shared.rows[row];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int key = first_key + 4 * part + i;
        if (key < visible.first_key || key > visible.last_key) scores[i] = -INFINITY;
      }
      const float fade = state.advance<kRowLanes>(score_scale<kHeadDim>(),
                                                  [&](int i) -> float& { return scores[i]; });
      shared.weights[row][part] = {pack_pair<Element>(scores[0], scores[1]),
                                   pack_pair<Element>(scores[2], scores[3])};
      if (part == 0) shared.factors[row] = fade;
    });
  }

  __device__ __forceinline__ void accumulate(const uint4 (&values)[8]) {
    u32 columns[2][4][4];  // [step of 16 keys][i], each an A operand
#pragma unroll
    for (int j = 0; j < 32; ++j) {
      const int keys = j / 8, i = j / 2 % 4;
      const auto pair = [&](const uint4& v) {
        return i == 0 ? v.x : i == 1 ? v.y : i == 2 ? v.z : v.w;
      };
      columns[keys / 2][i][keys % 2 * 2 + j % 2] =
          __byte_perm(pair(values[2 * keys]), pair(values[2 * keys + 1]), j % 2 ? 0x7632 : 0x5410);
    }
#pragma unroll
    for (int o = 0; o < kOctets; ++o) {
      const uint4 weights = reinterpret_cast<const uint4*>(shared.weights[8 * o + g])[t];
      const float2 fade = reinterpret_cast<const float2*>(shared.factors)[4 * o + t];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
#pragma unroll
        for (int j = 0; j < 4; ++j) out[o][i][j] *= j % 2 ? fade.y : fade.x;
        mma<Element>(out[o][i], columns[0][i], weights.x, weights.y);
        mma<Element>(out[o][i], columns[1][i], weights.z, weights.w);
      }
    }
  }

  // `split` counts from the block's first.
  __device__ __forceinline__ void finish(int split) {
    __syncthreads();
    each_row([&](int row, int part, Softmax& state) {
      const float total = lane_sum(state.sum, kRowLanes);
      if (part) return;
      shared.factors[row] = total ? __fdividef(1, total) : 0;
      const int result = shared.rows[row].result;
      if (result >= 0) op.splits.log_sums[result + split] = state.log_of(total);
    });
    __syncthreads();
#pragma unroll
    for (int i = 0; i < 2 * kOctets; ++i) {
      const int o = i / 2, r = i % 2, row = 8 * o + 2 * t + r;
      const float inverse = shared.factors[row];
      if (!inverse) continue;
      const Eight mean = Eight::of([&](int c) { return out[o][c / 2][c % 2 * 2 + r] * inverse; });
      bf16* partial = op.splits.partials + size_t(shared.rows[row].result + split) * kHeadDim;
      reinterpret_cast<uint4*>(partial + kWarpColumns * warp)[g] = mean.pack<Element>();
    }
  }
};

// Unless it is told that one block is enough, ptxas spills on sm_8x to make room for a fifth.
template <class Round>
__global__ void __launch_bounds__(32 * Round::kWarps, CAPY_BY_TARGET(1, 0, 0))
    attend_round_kernel(const __grid_constant__ Attend op) {
  extern __shared__ __align__(128) u8 stages[];
  __shared__ typename Round::Shared shared;
  const Share share(op, Round::kRows);
  if (share.idle()) return;
  share.describe(op, shared.rows, Round::kRows);
  shared.queue.start(op, share, stages);

  Round round{op, shared};
  round.load_queries(share);
  int turn = 0;
  const auto take_split = [&](const BlockTiles& tiles, int offset) {
    round.begin();
    for (int own = offset; own < tiles.count; own += tiles.splits, ++turn) {
      const u8* tile = shared.queue.await(op, stages, turn);
      uint4 values[8];
      round.score(tile);
      round.load_values(tile + op.cache.key_bytes, values);
      __syncthreads();
      shared.queue.recycle(op, stages, turn);
      round.weigh((tiles.earliest + own) * kTileTokens);
      __syncthreads();
      round.accumulate(values);
    }
  };
  if constexpr (Round::kTakesSeveralSplits) {
    const BlockTiles& tiles = shared.queue.tiles();  // These blocks have no registers to spare.
    for (int offset = tiles.first; tiles.has_split(offset); offset += tiles.step) {
      take_split(tiles, offset);
      round.finish(tiles.split(offset) - tiles.split(tiles.first));
    }
  } else {
    take_split(share.tiles, share.tiles.first);
    round.finish(0);
  }
}

template <class Round>
void launch_round(const Attend& op, Stream stream) {
  require(Round::kTakesSeveralSplits || op.splits.blocks == op.splits.count,
          "attend: a narrow round needs a block for each split");
  launch(attend_round_kernel<Round>, op.grid(Round::kRows), 32 * Round::kWarps,
         2 * op.cache.tile_bytes, stream, op);
}

}  // namespace

void attend_round(const Attend& op, Stream stream) {
  const int rows = op.batch.width * op.group;
  with_cache_shape(op.cache, [&]<int kHeadDim, bool kPacked>() {
    if (rows <= 8) return launch_round<Round<kHeadDim, kPacked, 1>>(op, stream);
    if constexpr (kHeadDim == 256) {  // the 27B's rounds of four and of eight tokens
      if (rows <= 24) return launch_round<Round<kHeadDim, kPacked, 3>>(op, stream);
      launch_round<Round<kHeadDim, kPacked, 6>>(op, stream);
    } else {
      launch_round<Round<kHeadDim, kPacked, 4>>(op, stream);
    }
  });
}

}  // namespace capy
