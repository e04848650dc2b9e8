// Attention for a prefill chunk, which has rows enough for a warp to own 16.
//
// All warps decode a packed tile together. The earlier half do their share a turn ahead, into a
// second buffer, so that one half multiplies while the other decodes.
#include "attention/tile_queue.cuh"
#include "common/launch.cuh"

namespace capy {
namespace {

constexpr int kRows = kPrefillRows, kWarps = kRows / 16;

// Puts each turn's tile, as swizzled 16-bit keys and then values, in one of the first two buffers.
template <int kHeadDim, bool kPacked>
struct Tiles {
  static constexpr int kPlaneBytes = kTileTokens * kHeadDim * 2;
  static constexpr int kDecodedBytes = kPacked * 4 * kPlaneBytes;

  const Attend& op;
  TileQueue& queue;
  u8* const shared;
  const int turns;

  __device__ u8* stages() const { return shared + kDecodedBytes; }

  __device__ __forceinline__ void prime() {
    if (!kPacked || !leads() || !turns) return;
    decode(0);
    meet_block();
  }

  __device__ __forceinline__ void acquire(int turn) {
    if constexpr (!kPacked) return void(queue.await(op, stages(), turn));
    if (turn + leads() < turns) decode(turn + leads());
    if (!leads()) meet_block();
    queue.recycle(op, stages(), turn);
  }

  __device__ __forceinline__ void release(int turn) {
    if (!kPacked || (leads() && turn + 1 < turns)) meet_block();
    if (!kPacked) queue.recycle(op, stages(), turn);
  }

  __device__ static bool leads() { return thread_index() < 16 * kWarps; }
  __device__ u8* decoded(u32 turn) const { return shared + turn % 2 * 2 * kPlaneBytes; }

  __device__ __forceinline__ void decode(int turn) {
    const u8* packed = queue.await(op, stages(), turn);
    decode_plane(op.cache.key, packed, decoded(turn));
    decode_plane(op.cache.value, packed + op.cache.key_bytes, decoded(turn) + kPlaneBytes);
  }

  __device__ __forceinline__ static void decode_plane(Codec codec, const u8* packed, u8* out) {
    constexpr u32 kChunks = kHeadDim / 8, kRowsAtOnce = 32 * kWarps / kChunks;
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

template <int kHeadDim, bool kPacked>
__global__ void __launch_bounds__(32 * kWarps, 1)
    attend_prefill_kernel(const __grid_constant__ Attend op) {
  using Element = ElementOf<kPacked>;
  constexpr int kRowBytes = 2 * kHeadDim, kOutChunks = kHeadDim / 8;
  extern __shared__ __align__(128) u8 shared[];
  __shared__ TileQueue queue;
  __shared__ Row rows[kRows];

  const Share share(op, kRows);
  if (share.idle()) return;
  share.describe(op, rows, kRows);
  Tiles<kHeadDim, kPacked> tiles{op, queue, shared, share.turns};
  queue.start(op, share, tiles.stages());
  tiles.prime();

  const auto row_of = [&](int r) {
    return rows[thread_index() / 32 * 16 + 8 * r + thread_index() % 32 / 4];
  };
  u32 q[kHeadDim / 16][4];
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const bool real = row_of(r).last_key >= 0;
    const bf16* query = share.query(op, threadIdx.x / 32 * 16 + 8 * r + threadIdx.x % 32 / 4);
    const uint4* source = reinterpret_cast<const uint4*>(query) + threadIdx.x % 4;
#pragma unroll
    for (int i = 0; i < kHeadDim / 32; ++i) {
      const uint4 pairs = real ? source[4 * i] : uint4{};
      q[2 * i][r] = pairs.x, q[2 * i][2 + r] = pairs.y, q[2 * i + 1][r] = pairs.z,
            q[2 * i + 1][2 + r] = pairs.w;
    }
  }

  Softmax softmax[2];
  float out[kOutChunks][4] = {};
  for (int turn = 0; turn < share.turns; ++turn) {
    tiles.acquire(turn);
    if (rows[thread_index() / 32 * 16].result < 0) {  // A warp of padding only helps to decode.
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

    const int start = queue.first_key(turn);
    const Row both[2] = {row_of(0), row_of(1)};
    if (start < both[1].first_key ||
        start + kTileTokens - 1 > min(both[0].last_key, both[1].last_key)) {
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const int key = start + i / 4 * 8 + lane % 4 * 2 + i % 2, r = i % 4 / 2;
        if (key < both[r].first_key || key > both[r].last_key) scores[i / 4][i % 4] = -INFINITY;
      }
    }
    float fade[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      fade[r] = softmax[r].advance<kHeadDim, 4>(
          [&](int i) -> float& { return scores[i / 2][2 * r + i % 2]; });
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
    const float total = lane_sum(softmax[r].sum, 4);
    const i64 result = row_of(r).result;
    if (result < 0) continue;
    if (threadIdx.x % 4 == 0) op.splits.log_sums[result] = softmax[r].log_of(total);
    if (!total) continue;
    u32* partial = reinterpret_cast<u32*>(op.splits.partials + result * kHeadDim) + threadIdx.x % 4;
    const float inverse = __fdividef(1, total);
#pragma unroll
    for (int c = 0; c < kOutChunks; ++c)
      partial[4 * c] = pack_pair<Element>(out[c][2 * r] * inverse, out[c][2 * r + 1] * inverse);
  }
}

}  // namespace

void attend_prefill(const Attend& op, Stream stream) {
  with_cache_shape(op.cache, [&]<int kHeadDim, bool kPacked>() {
    const size_t bytes = Tiles<kHeadDim, kPacked>::kDecodedBytes + 2 * op.cache.tile_bytes;
    launch(attend_prefill_kernel<kHeadDim, kPacked>, op.grid(kRows), 32 * kWarps, bytes, stream,
           op);
  });
}

}  // namespace capy
