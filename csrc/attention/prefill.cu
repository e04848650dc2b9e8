// Attention for a prefill, with 16-bit products.
#include "attention/prefill.cuh"
#include "attention/tile_queue.cuh"
#include "common/launch.cuh"

namespace capy {
namespace {

// Decodes each turn's packed tile to what a BF16 cache stores: swizzled 16-bit keys, and then
// values. They go into one of two buffers, which the queue's stages follow.
//
// All warps decode a tile together. The earlier half of them do their share a turn ahead, so that
// one half multiplies while the other decodes.
template <int kHeadDim>
struct DecodedTiles {
  static constexpr int kPlaneBytes = kTileTokens * kHeadDim * 2, kBufferBytes = 4 * kPlaneBytes;

  const Attend& op;
  TileQueue& queue;
  u8* const shared;
  const int turns;

  __device__ __forceinline__ void prime() {
    if (!leads() || !turns) return;
    decode(0);
    meet_block();
  }

  __device__ __forceinline__ void acquire(int turn) {
    if (turn + leads() < turns) decode(turn + leads());
    if (!leads()) meet_block();
    queue.recycle(op, shared + kBufferBytes, turn);
  }

  __device__ __forceinline__ void release(int turn) {
    if (leads() && turn + 1 < turns) meet_block();
  }

 private:
  __device__ static bool leads() { return thread_index() < kPrefillThreads / 2; }

  __device__ __forceinline__ void decode(u32 turn) {
    const u8* packed = queue.await(op, shared + kBufferBytes, turn);
    u8* out = shared + turn % 2 * 2 * kPlaneBytes;
    decode_plane(op.cache.key, packed, out);
    decode_plane(op.cache.value, packed + op.cache.key_bytes, out + kPlaneBytes);
  }

  __device__ __forceinline__ static void decode_plane(Codec codec, const u8* packed, u8* out) {
    constexpr u32 kChunks = kHeadDim / 8, kRowsAtOnce = kPrefillThreads / kChunks;
    constexpr int kEach = kTileTokens / kRowsAtOnce;
    const u32 thread = thread_index(), row = thread / kChunks, chunk = thread % kChunks;
    // All loads come before any store, which the compiler must assume could change them.
    uint4 values[kEach];
    with_codec<true>(codec, [&]<Codec kCodec>() {
#pragma unroll
      for (int i = 0; i < kEach; ++i)
        values[i] = decode_chunk<kCodec, kHeadDim>(packed, row + i * kRowsAtOnce, chunk);
    });
    uint4* place = reinterpret_cast<uint4*>(out + swizzled(row, chunk, 2 * kHeadDim));
#pragma unroll
    for (int i = 0; i < kEach; ++i) place[i * kRowsAtOnce * kChunks] = values[i];
  }
};

// A BF16 cache needs no decoding, so the products read the queue's stages.
struct StoredTiles {
  static constexpr int kBufferBytes = 0;

  const Attend& op;
  TileQueue& queue;
  u8* const shared;
  const int turns;

  __device__ void prime() {}
  __device__ __forceinline__ void acquire(int turn) { queue.await(op, shared, turn); }

  __device__ __forceinline__ void release(int turn) {
    meet_block();
    queue.recycle(op, shared, turn);
  }
};

template <int kHeadDim, bool kPacked>
using Tiles = std::conditional_t<kPacked, DecodedTiles<kHeadDim>, StoredTiles>;

template <int kHeadDim, bool kPacked>
__global__ void __launch_bounds__(kPrefillThreads, 1)
    attend_prefill_kernel(const __grid_constant__ Attend op) {
  using Element = ElementOf<kPacked>;
  constexpr int kRowBytes = 2 * kHeadDim, kOutChunks = kHeadDim / 8;
  extern __shared__ __align__(128) u8 shared[];
  __shared__ TileQueue queue;
  __shared__ Row rows[kPrefillRows];

  const Share share(op, kPrefillRows);
  if (share.idle()) return;
  share.describe(op, rows, kPrefillRows);
  Tiles<kHeadDim, kPacked> tiles{op, queue, shared, share.turns()};
  queue.start(op, share, shared + tiles.kBufferBytes);
  tiles.prime();

  u32 q[kHeadDim / 16][4];
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const bool real = rows[own_row(r)].result >= 0;
    const uint4* source =
        reinterpret_cast<const uint4*>(share.query(op, own_row(r))) + threadIdx.x % 4;
#pragma unroll
    for (int i = 0; i < kHeadDim / 32; ++i) {
      const uint4 pairs = real ? source[4 * i] : uint4{};
      q[2 * i][r] = pairs.x, q[2 * i][2 + r] = pairs.y, q[2 * i + 1][r] = pairs.z,
            q[2 * i + 1][2 + r] = pairs.w;
    }
  }

  Softmax softmax[2];
  float out[kOutChunks][4] = {};
  for (int turn = 0; turn < tiles.turns; ++turn) {
    tiles.acquire(turn);
    // A warp of padding only helps to decode.
    if (__any_sync(kAllLanes, rows[thread_index() / 32 * 16].result < 0)) {
      tiles.release(turn);
      continue;
    }
    const int lane = thread_index() % 32, first_row = u32(turn) % 2 * 2 * kTileTokens;
    const SwizzledRows keys(shared, kRowBytes, first_row + lane % 8, lane / 8);

    float scores[4][4] = {};
#pragma unroll
    for (int i = 0; i < kHeadDim / 32; ++i) {
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const uint4 k = load_matrices(keys.at(8 * j, 4 * i));
        mma<Element>(scores[j], q[2 * i], k.x, k.y);
        mma<Element>(scores[j], q[2 * i + 1], k.z, k.w);
      }
    }

    mask_scores(scores, rows, queue.first_key(turn),
                [&](int j, int i) { return 8 * j + lane % 4 * 2 + i; });
    float fade[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      fade[r] = softmax[r].advance<4>(
          score_scale<kHeadDim>(), [&](int i) -> float& { return scores[i / 2][2 * r + i % 2]; });
    }
    if (__any_sync(kAllLanes, fade[0] != 1 || fade[1] != 1)) {
#pragma unroll
      for (int i = 0; i < 4 * kOutChunks; ++i) out[i / 4][i % 4] *= fade[i % 4 / 2];
    }

    u32 weights[2][4];
#pragma unroll
    for (int i = 0; i < 8; ++i)
      weights[i / 4][i % 4] =
          pack_pair<Element>(scores[i / 2][i % 2 * 2], scores[i / 2][i % 2 * 2 + 1]);
    // Half of the keys at a time, so that no product waits for the one before it.
    const SwizzledRows values(shared, kRowBytes, first_row + kTileTokens + lane % 16, lane / 16);
#pragma unroll
    for (int i = 0; i < kOutChunks; ++i) {
      const int half = 2 * i / kOutChunks, c = 2 * i % kOutChunks;
      const uint4 v = load_matrices_transposed(values.at(16 * half, c));
      mma<Element>(out[c], weights[half], v.x, v.y);
      mma<Element>(out[c + 1], weights[half], v.z, v.w);
    }
    tiles.release(turn);
  }

#pragma unroll
  for (int r = 0; r < 2; ++r) {
    store_result<Element, kHeadDim>(op, rows[own_row(r)], softmax[r], false,
                                    [&](int c, int i) { return out[c][2 * r + i]; });
  }
}

}  // namespace

void attend_prefill(const Attend& op, Stream stream) {
  with_cache_shape(op.cache, [&]<int kHeadDim, bool kPacked>() {
    const size_t bytes = Tiles<kHeadDim, kPacked>::kBufferBytes + 2 * op.cache.tile_bytes;
    launch(attend_prefill_kernel<kHeadDim, kPacked>, op.grid(kPrefillRows), kPrefillThreads, bytes,
           stream, op);
  });
}

}  // namespace capy
