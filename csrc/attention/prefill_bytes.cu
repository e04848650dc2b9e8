// Attention for a prefill on the 8-bit tensor cores; `ops/attention_bytes.py` gives the maths.
//
// Each query, key and value becomes int8 with one scale, so that a product needs no scaling until
// it is whole. A tile's weights, times their values' scales, become uint8 with one scale a row.
#include "attention/prefill.cuh"
#include "common/launch.cuh"

namespace capy {
namespace {

// A tile in bytes. Each row holds two neighbouring keys, or two values, in swizzled chunks.
template <int kHeadDim>
struct ByteTile {
  static constexpr int kRows = kTileTokens / 2, kRowBytes = 2 * kHeadDim;
  // A thread converts one piece, which is 16 columns, of both tokens. That gives a chunk for each
  // half of the row.
  static constexpr int kPieces = kHeadDim / 16;

  // For keys, each half is one token, in the order of the queries. For values the tokens alternate
  // byte by byte, so that a transposing load gives an MMA lane four tokens of one column; the
  // halves hold the first and the last eight columns of each piece.
  alignas(128) u8 planes[2][kRows * kRowBytes];
  // The values' scales come as their base-2 logarithms, and as their inverses.
  float key_scales[kTileTokens], value_logs[kTileTokens], value_inverses[kTileTokens];
};

// The pair times `factor`, rounded, in the low byte of each half: FP16 counts by ones around 1536.
__device__ __forceinline__ u32 round_pair(__half2 pair, __half2 factor) {
  return bits_as<u32>(__hfma2(pair, factor, bits_as<__half2>(0x66006600)));
}

template <int kHeadDim>
struct ByteDecoder {
  using Tile = ByteTile<kHeadDim>;
  static constexpr int kBytes = sizeof(Tile), kPlaneThreads = Tile::kRows * Tile::kPieces;

  __device__ __forceinline__ static void decode(const KvCache& cache, const u8* packed, u8* out) {
    Tile& tile = *reinterpret_cast<Tile*>(out);
    // Where a plane needs at most half of the threads, keys and values get a half each.
    const u32 thread = thread_index(), key_thread = thread;
    const u32 value_thread = (thread + kPrefillThreads / 2 * (kHeadDim < 256)) % kPrefillThreads;
    if (kPlaneThreads == kPrefillThreads || key_thread < kPlaneThreads)
      convert<0>(cache.key, packed, tile, key_thread);
    if (kPlaneThreads == kPrefillThreads || value_thread < kPlaneThreads)
      convert<1>(cache.value, packed + cache.key_bytes, tile, value_thread);
  }

  template <int kPlane>
  __device__ __forceinline__ static void convert(Codec codec, const u8* packed, Tile& tile,
                                                 u32 thread) {
    const u32 row = thread / Tile::kPieces, piece = thread % Tile::kPieces;
    u32 pairs[2][2][4];  // [token][chunk]
    float scale;         // of the token `piece % 2`
    with_codec<true>(codec, [&]<Codec kCodec>() {
      constexpr Plane kStored{kCodec, kHeadDim};
      constexpr float kStretch = 127.f / kStored.top_code();
      using Codes = std::conditional_t<kStored.bits() == 8, uint4, uint2>;
#pragma unroll
      for (int token = 0; token < 2; ++token) {
        const Codes codes =
            reinterpret_cast<const Codes*>(packed)[(2 * row + token) * Tile::kPieces + piece];
        const auto& stored = RowScales<kCodec, kHeadDim>::of(packed, 2 * row + token);
        const float widest = float(stored.widest()) + 1e-12f;
        const float own = stored.of_chunk(2 * piece);
        const __half2 factor = __float2half2_rn(__fdividef(own * kStretch, widest));
        if (token == 0 || piece % 2) scale = widest * (1 / kStretch);
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          const u8* bytes = reinterpret_cast<const u8*>(&codes);
          pairs[token][i / 4][i % 4] = round_pair(code_pair<kCodec>(bytes, i / 4, i % 4), factor);
        }
      }
    });
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto word = [&](int i) {
        return kPlane ? __byte_perm(pairs[0][half][i], pairs[1][half][i], 0x6240)
                      : __byte_perm(pairs[half][0][i], pairs[half][1][i], 0x6420);
      };
      u8* place =
          tile.planes[kPlane] + swizzled(row, half * Tile::kPieces + piece, Tile::kRowBytes);
      *reinterpret_cast<uint4*>(place) = {word(0), word(1), word(2), word(3)};
    }
    if (piece >= 2) return;
    const int token = 2 * row + piece;
    if constexpr (kPlane == 0) {
      tile.key_scales[token] = scale;
    } else {
      tile.value_logs[token] = __log2f(scale), tile.value_inverses[token] = __fdividef(1, scale);
    }
  }
};

// Four values times `factor`, rounded to bytes: float32 counts by ones around 1.5 * 2^23.
__device__ __forceinline__ u32 round_four(float4 values, float factor) {
  const auto round = [&](float x) { return bits_as<u32>(fmaf(x, factor, 0x1.8p23f)); };
  return __byte_perm(__byte_perm(round(values.x), round(values.y), 0x0040),
                     __byte_perm(round(values.z), round(values.w), 0x0040), 0x5410);
}

// A warp's 16 rows. A lane's score [j][i] is of row i / 2 and of the key `key_of(j, i % 2)`.
template <int kHeadDim>
struct ByteRows {
  using Tile = ByteTile<kHeadDim>;
  static constexpr int kSteps = kHeadDim / 32, kChunks = kHeadDim / 8;

  u32 queries[kSteps][4];
  float query_scales[2];

  // A row's sums count in the unit of its latest tile's weights, 2^unit, so they are rescaled on
  // every turn. That costs nothing: `out` and `offsets` are scaled by 2^-149, at which a
  // non-negative integer is its own float32, and so one FMA both rescales and adds a product.
  float peaks[2] = {-1e30f, -1e30f}, units[2] = {-1e30f, -1e30f};
  float totals[2] = {}, out[kChunks][4] = {}, offsets[2] = {};

  __device__ static int key_of(int j, int i) {
    return j / 2 * 16 + thread_index() % 4 * 4 + 2 * i + j % 2;
  }

  // The scales of the lane's keys, by [j][i].
  __device__ __forceinline__ static void load_scales(const float* all, float (&own)[4][2]) {
#pragma unroll
    for (int j = 0; j < 4; j += 2) {
      const float4 four = *reinterpret_cast<const float4*>(all + key_of(j, 0));
      own[j][0] = four.x, own[j + 1][0] = four.y, own[j][1] = four.z, own[j + 1][1] = four.w;
    }
  }

  __device__ __forceinline__ void load_query(int r, const bf16* query, bool real) {
    Eight values[kSteps];
    float peak = 1e-9f;
#pragma unroll
    for (int i = 0; i < kSteps; ++i) {
      const uint4* source = reinterpret_cast<const uint4*>(query) + 4 * i + threadIdx.x % 4;
      values[i] = unpack<__half>(real ? *source : uint4{});
#pragma unroll
      for (int j = 0; j < 8; ++j) peak = fmaxf(peak, fabsf(values[i][j]));
    }
    peak = lane_max(peak, 4);
    query_scales[r] = peak * (score_scale<kHeadDim>() / 127);
#pragma unroll
    for (int i = 0; i < 2 * kSteps; ++i) {
      const float* v = values[i / 2].v + i % 2 * 4;
      queries[i / 2][i % 2 * 2 + r] = round_four({v[0], v[1], v[2], v[3]}, __fdividef(127, peak));
    }
  }

  __device__ __forceinline__ void score(const Tile& tile, float (&scores)[4][4]) const {
    const int lane = thread_index() % 32;
    const SwizzledRows keys(tile.planes[0], Tile::kRowBytes, lane % 8, lane / 8);
    int sums[4][4] = {};
#pragma unroll
    for (int i = 0; i < kSteps; i += 2) {
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const uint4 k = load_matrices(keys.at(j / 2 * 8, j % 2 * Tile::kPieces + 2 * i));
        mma_bytes(sums[j], queries[i], k.x, k.y);
        mma_bytes(sums[j], queries[i + 1], k.z, k.w);
      }
    }
    float scales[4][2];
    load_scales(tile.key_scales, scales);
#pragma unroll
    for (int i = 0; i < 16; ++i) scores[i / 4][i % 4] = sums[i / 4][i % 4] * scales[i / 4][i % 2];
  }

  // Turns scores into `weights`, an MMA's A operand, and gives the old unit in terms of the new.
  __device__ __forceinline__ void weigh(const Tile& tile, float (&scores)[4][4], u32 (&weights)[4],
                                        float (&ratios)[2]) {
    // A tile this far below the row's peak no longer lowers the unit, which keeps the sums finite.
    constexpr float kLeastLog = -40;
    float logs[4][2], inverses[4][2];
    load_scales(tile.value_logs, logs), load_scales(tile.value_inverses, inverses);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const auto own = [&](int j, int i) -> float& { return scores[j][2 * r + i]; };
      float top = peaks[r] + kLeastLog;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        float& score = own(i / 2, i % 2);
        top = fmaxf(top, score = fmaf(score, query_scales[r], logs[i / 2][i % 2]));
      }
      const float unit = lane_max(top, 4);
      ratios[r] = fast_exp2(units[r] - unit);
      peaks[r] = fmaxf(peaks[r], unit), units[r] = unit, totals[r] *= ratios[r];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        float& weight = own(i / 2, i % 2);
        weight = fast_exp2(weight - unit);
        totals[r] = fmaf(weight, inverses[i / 2][i % 2], totals[r]);
      }
#pragma unroll
      for (int j = 0; j < 4; j += 2)
        weights[j + r] = round_four({own(j, 0), own(j + 1, 0), own(j, 1), own(j + 1, 1)}, 255);
    }
  }

  __device__ __forceinline__ void accumulate(const Tile& tile, const u32 (&weights)[4],
                                             const float (&ratios)[2], int head_dim) {
    // No value is below -127, so a sum that starts at 127 times the weights stays non-negative.
    int offset[4] = {};
    mma_bytes<u8>(offset, weights, 0x7f7f7f7f, 0x7f7f7f7f);
#pragma unroll
    for (int r = 0; r < 2; ++r)
      offsets[r] = fmaf(offsets[r], ratios[r], bits_as<float>(offset[2 * r]));

    const int lane = thread_index() % 32;
    const SwizzledRows values(tile.planes[1], Tile::kRowBytes, lane % 16, lane / 16);
    // Runs of chunks go through a pipeline of three steps: load, multiply, add.
    constexpr int kRun = 4, kRuns = kChunks / kRun;
    uint4 loaded[kChunks / 2];
    int sums[kChunks][4];
#pragma unroll
    for (int step = 0; step < kRuns + 2; ++step) {
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        const int load = step * kRun + i, product = load - kRun, add = product - kRun;
        if (load < kChunks && i % 2 == 0)
          loaded[load / 2] = load_matrices_transposed(values.at(0, load));
        if (product >= 0 && product < kChunks) {
          const uint4 v = loaded[product / 2];
#pragma unroll
          for (int j = 0; j < 4; ++j) sums[product][j] = offset[j];
          mma_bytes<u8>(sums[product], weights, i % 2 ? v.z : v.x, i % 2 ? v.w : v.y);
        }
        if (add < 0) continue;
#pragma unroll
        for (int j = 0; j < 4; ++j)
          out[add][j] = fmaf(out[add][j], ratios[j / 2], bits_as<float>(sums[add][j]));
      }
      // This never breaks, but without a branch ptxas starts all products first, and spills.
      if (step > 0 && step % 2 == 0 && step < kRuns && step >= head_dim) break;
    }
  }

  // The lane's value i of row r, in the head's chunk c.
  __device__ __forceinline__ float sum(int r, int c, int i) const {
    return (out[c % 2 * Tile::kPieces + c / 2][2 * r + i] - offsets[r]) * 0x1p75f * (0x1p74f / 255);
  }
};

template <int kHeadDim>
__global__ void __launch_bounds__(kPrefillThreads, 1)
    attend_prefill_bytes_kernel(const __grid_constant__ Attend op) {
  extern __shared__ __align__(128) u8 shared[];
  __shared__ TileQueue queue;
  __shared__ Row rows[kPrefillRows];

  const Share share(op, kPrefillRows);
  if (share.idle()) return;
  share.describe(op, rows, kPrefillRows);
  DecodedTiles<ByteDecoder<kHeadDim>> tiles{op, queue, shared, share.turns()};
  queue.start(op, share, shared + tiles.kBufferBytes);
  tiles.prime();

  ByteRows<kHeadDim> own;
#pragma unroll
  for (int r = 0; r < 2; ++r)
    own.load_query(r, share.query(op, own_row(r)), rows[own_row(r)].result >= 0);

  for (int turn = 0; turn < tiles.turns; ++turn) {
    tiles.acquire(turn);
    const auto& tile = reinterpret_cast<const ByteTile<kHeadDim>*>(shared)[u32(turn) % 2];
    float scores[4][4], ratios[2];
    u32 weights[4];
    own.score(tile, scores);
    mask_scores(scores, rows, queue.first_key(turn),
                [&](int j, int i) { return own.key_of(j, i); });
    own.weigh(tile, scores, weights, ratios);
    own.accumulate(tile, weights, ratios, op.cache.head_dim);
    tiles.release(turn);
  }

#pragma unroll
  for (int r = 0; r < 2; ++r) {
    store_result<__half, kHeadDim>(op, rows[own_row(r)], Softmax{own.units[r], own.totals[r]},
                                   [&](int c, int i) { return own.sum(r, c, i); });
  }
}

}  // namespace

void attend_prefill_bytes(const Attend& op, Stream stream) {
  require(op.cache.packed(), "attend: 8-bit products need a quantised cache");
  with_cache_shape(op.cache, [&]<int kHeadDim, bool>() {
    const size_t bytes =
        DecodedTiles<ByteDecoder<kHeadDim>>::kBufferBytes + 2 * op.cache.tile_bytes;
    launch(attend_prefill_bytes_kernel<kHeadDim>, op.grid(kPrefillRows), kPrefillThreads, bytes,
           stream, op);
  });
}

}  // namespace capy
