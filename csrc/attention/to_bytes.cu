// Turns a quantised cache's pages into `BytePage`s, once for all the blocks that attend to them.
#include "attention/byte_page.cuh"
#include "common/launch.cuh"

namespace capy {
namespace {

// The pair times `factor`, rounded, in the low byte of each half: FP16 counts by ones around 1536.
__device__ __forceinline__ u32 round_pair(__half2 pair, __half2 factor) {
  return bits_as<u32>(__hfma2(pair, factor, bits_as<__half2>(0x66006600)));
}

// One piece of two tokens.
template <int kHeadDim>
struct Piece {
  using Page = BytePage<kHeadDim>;

  const u32 row = threadIdx.x / Page::kPieces, index = threadIdx.x % Page::kPieces;
  u32 pairs[2][2][4];  // [token][chunk]
  float scale;         // of the token `index % 2`

  __device__ __forceinline__ Piece(Codec codec, const u8* plane) {
    with_codec<true>(codec, [&]<Codec kCodec>() {
      constexpr Plane kStored{kCodec, kHeadDim};
      constexpr float kStretch = 127.f / kStored.top_code();
#pragma unroll
      for (int token = 0; token < 2; ++token) {
        const u32 stored_row = (2 * row + token) % kTileTokens;
        const auto run = CodeRun<kCodec, 2>::at(plane, 2 * (stored_row * Page::kPieces + index));
        const auto& stored = RowScales<kCodec, kHeadDim>::of(plane, stored_row);
        const float widest = float(stored.widest()) + 1e-12f;
        const float own = stored.of_chunk(2 * index);
        const __half2 factor = __float2half2_rn(__fdividef(own * kStretch, widest));
        if (token == 0 || index % 2) scale = widest * (1 / kStretch);
#pragma unroll
        for (int i = 0; i < 8; ++i)
          pairs[token][i / 4][i % 4] =
              round_pair(code_pair<kCodec>(run.codes[i / 4], i % 4), factor);
      }
    });
  }

  __device__ __forceinline__ void store(u8* codes, bool alternating) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto word = [&](int i) {
        return alternating ? __byte_perm(pairs[0][half][i], pairs[1][half][i], 0x6240)
                           : __byte_perm(pairs[half][0][i], pairs[half][1][i], 0x6420);
      };
      u8* place = codes + swizzled(row, half * Page::kPieces + index, Page::kRowBytes);
      *reinterpret_cast<uint4*>(place) = {word(0), word(1), word(2), word(3)};
    }
  }
};

// Grid: KV heads, pages. A thread takes a piece of the keys, and the same piece of the values.
template <int kHeadDim>
__global__ void to_bytes_kernel(const __grid_constant__ Attend op, BytePages pages) {
  using Page = BytePage<kHeadDim>;
  await_previous_kernel();
  release_next_kernel();
  const Span span = op.batch.spans[0];
  const int head = blockIdx.x, page = pages.first + blockIdx.y;
  if (page * kPageTokens >= span.start + span.count) return;
  const int slot = page * kPageTokens + threadIdx.x / Page::kPieces * 2;
  const u8* tile = tile_holding(op.cache, span.seq_id, head, slot);
  const Piece<kHeadDim> key(op.cache.key, tile), value(op.cache.value, tile + op.cache.key_bytes);
  Page& out = Page::of(op, pages, page, head);
  key.store(out.keys.codes, false), value.store(out.values.codes, true);
  if (key.index >= 2) return;
  const int token = 2 * key.row + key.index;
  out.keys.scales[token] = key.scale;
  out.keys.value_logs[token] = __log2f(value.scale);
  out.keys.value_inverses[token] = __fdividef(1, value.scale);
}

}  // namespace

void pages_to_bytes(const Attend& op, const BytePages& pages, Stream stream) {
  with_cache_shape(op.cache, [&]<int kHeadDim, bool>() {
    using Page = BytePage<kHeadDim>;
    static_assert(sizeof(Page) == byte_page_bytes(kHeadDim));
    launch(to_bytes_kernel<kHeadDim>, dim3(op.cache.heads, pages.stop - pages.first),
           Page::kRows * Page::kPieces, 0, stream, op, pages);
  });
}

}  // namespace capy
