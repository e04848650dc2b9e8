// The cache's number formats; `formats/kv_cache.py` gives the maths.
//
// A plane is one tile's keys or values: 32 rows of codes, then 32 rows of scales. BF16 rows are
// stored swizzled, ready for the tensor cores. Integer codes are stored biased. Eight 4-bit codes
// share a word, even ones in its low half, so that a shift and a mask give a pair.
#pragma once

#include <cuda_fp8.h>

#include "attention/attention.h"
#include "attention/head.cuh"

namespace capy {

constexpr int kTileTokens = kPageTokens / 2;

struct Plane {
  Codec codec;
  int head_dim;

  __host__ __device__ constexpr int bits() const {
    return codec == Codec::kBf16 ? 16 : codec <= Codec::kFp8 ? 8 : 4;
  }
  __host__ __device__ constexpr int group() const {
    return codec == Codec::kFp8    ? head_dim
           : codec == Codec::kInt4 ? 32
           : codec == Codec::kFp4  ? 16
                                   : 64;
  }
  __host__ __device__ constexpr int top_code() const {
    return codec == Codec::kFp8 ? 448 : codec == Codec::kInt4 ? 7 : codec == Codec::kFp4 ? 6 : 127;
  }
  __host__ __device__ constexpr int code_bytes() const {
    return kTileTokens * head_dim * bits() / 8;
  }
  __host__ __device__ constexpr int scale_bytes() const {
    return codec == Codec::kBf16 ? 0 : codec == Codec::kFp4 ? 1 : 2;
  }
};

__device__ inline int page_of(const KvCache& cache, int seq_id, int tile) {
  return cache.table.data ? cache.table[seq_id][tile / 2] : tile / 2 % cache.ring_pages;
}

__device__ inline u8* tile_address(const KvCache& cache, int seq_id, int page, int head, int tile) {
  const int bytes = cache.tile_bytes;
  u8* start = cache.table.data ? cache.memory[page]
                               : cache.memory[seq_id] + size_t(page) * cache.heads * 2 * bytes;
  return start + (2 * head + tile % 2) * bytes;
}

// The tile that holds a sequence's token number `slot`.
__device__ inline u8* tile_holding(const KvCache& cache, int seq_id, int head, int slot) {
  const int tile = slot / kTileTokens;
  return tile_address(cache, seq_id, page_of(cache, seq_id, tile), head, tile);
}

// The Lloyd-Max levels, as bytes.
constexpr u32 kLloydLow = 6 | 18 << 8 | 31 << 16 | 44 << 24,
              kLloydHigh = 58 | 75 << 8 | 96 << 16 | 127 << 24;

// Writes one row; every lane of the head calls it.
__device__ inline void encode_row(const Plane plane, const HeadLanes& lanes, const Eight& x,
                                  u8* tile, int row) {
  const Codec codec = plane.codec;
  if (codec == Codec::kBf16) {
    *reinterpret_cast<uint4*>(tile + swizzled(row, lanes.index, 2 * plane.head_dim)) = x.pack();
    return;
  }
  const int group = plane.group(), chunk = row * lanes.count + lanes.index;
  float peak = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) peak = fmaxf(peak, fabsf(x[i]));
  peak = lanes.max(peak, group);

  u32 codes[8];
  __half scale;
  __nv_fp8_e4m3 small_scale;
  if (codec == Codec::kFp8) {
    scale = fminf(fmaxf(peak / 448, 0x1p-24f), 65504);
#pragma unroll
    for (int i = 0; i < 8; ++i) codes[i] = __nv_fp8_e4m3(x[i] / float(scale)).__x;
  } else if (codec == Codec::kFp4) {
    small_scale = __nv_fp8_e4m3(fmaxf(peak / 6, 0x1p-9f));
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float size = fminf(fabsf(x[i] / float(small_scale)), 6);
      const float code = size < 2 ? 2 * size : size < 4 ? size + 2 : size / 2 + 4;
      codes[i] = __float2int_rn(code) | (x[i] < 0) << 3;
    }
  } else if (codec == Codec::kLloyd4) {
    constexpr float kEdges[7] = {0.25825f, 0.52245f, 0.79960f, 1.09930f,
                                 1.43715f, 1.84355f, 2.40080f};
    const float rms = sqrtf(lanes.sum(x.dot(x), group) / group);
    float fit = 0, squares = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      int level = 0;
#pragma unroll
      for (float edge : kEdges) level += fabsf(x[i]) >= rms * edge;
      const float size = __byte_perm(kLloydLow, kLloydHigh, level) & 0xff;
      fit += fabsf(x[i]) * size, squares += size * size;
      codes[i] = level | (x[i] < 0) << 3;
    }
    scale = lanes.sum(fit, group) / lanes.sum(squares, group);
  } else {
    const int top = plane.top_code();
    scale = peak / top;
    const float inverse = float(scale) ? 1 / float(scale) : 0;
#pragma unroll
    for (int i = 0; i < 8; ++i)
      codes[i] = max(-top, min(top, __float2int_rn(x[i] * inverse))) + top + 1;
  }

  u32 bytes[2] = {}, nibbles = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    bytes[i / 4] |= codes[i] << 8 * (i % 4);
    nibbles |= codes[i] << (16 * (i % 2) + 4 * (i / 2));
  }
  if (plane.bits() == 8) {
    reinterpret_cast<uint2*>(tile)[chunk] = {bytes[0], bytes[1]};
  } else {
    reinterpret_cast<u32*>(tile)[chunk] = nibbles;
  }
  if (8 * chunk % group) return;
  if (codec == Codec::kFp4) {
    tile[plane.code_bytes() + 8 * chunk / group] = small_scale.__x;
  } else {
    reinterpret_cast<__half*>(tile + plane.code_bytes())[8 * chunk / group] = scale;
  }
}

// A chunk is eight consecutive values of a row. Its codes are one integer, and so take one load.
template <Codec kCodec>
using ChunkCodes = std::conditional_t<Plane{kCodec}.bits() == 8, u64, u32>;

// The codes of kCount chunks, from a multiple of that many on. Rows start in the same bank of
// shared memory, so narrower loads would each meet the same conflicts.
template <Codec kCodec, int kCount>
struct alignas(kCount * sizeof(ChunkCodes<kCodec>)) CodeRun {
  ChunkCodes<kCodec> codes[kCount];

  __device__ static CodeRun at(const u8* tile, int chunk) {
    return *reinterpret_cast<const CodeRun*>(tile + chunk * sizeof(ChunkCodes<kCodec>));
  }
};

// Pair i of a chunk's codes, without their scale.
template <Codec kCodec>
__device__ __forceinline__ __half2 code_pair(ChunkCodes<kCodec> codes, int i) {
  constexpr u32 kBoth = 0x00010001, k1024 = 0x6400 * kBoth;  // FP16 counts by ones from 1024.
  const auto minus = [](u32 a, u32 b) { return __hsub2(bits_as<__half2>(a), bits_as<__half2>(b)); };
  if constexpr (Plane{kCodec}.bits() == 8) {
    const u32 word = codes >> i / 2 * 32;
    if constexpr (kCodec == Codec::kFp8) return e4m3_pair(word >> 16 * (i % 2));
    return minus(__byte_perm(word, k1024, i % 2 ? 0x5352 : 0x5150), k1024 + 128 * kBoth);
  } else {
    const u32 word = codes;
    const u32 nibbles = word >> 4 * i, shifted_signs = word << (12 - 4 * i);
    if constexpr (kCodec == Codec::kInt4) {
      return minus(mask_or(nibbles, 0xf * kBoth, k1024), k1024 + 8 * kBoth);
    } else if constexpr (kCodec == Codec::kFp4) {
      const u32 tiny = mask_or(shifted_signs, 0x8000 * kBoth, nibbles << 9 & 0x0e00 * kBoth);
      return __hmul2(bits_as<__half2>(tiny), bits_as<__half2>(0x7400 * kBoth));  // 2^14
    } else {
      const u32 even = __byte_perm(kLloydLow, kLloydHigh, word & 0x7777);
      const u32 odd = __byte_perm(kLloydLow, kLloydHigh, word >> 16 & 0x7777);
      const u32 sizes = mask_or(__byte_perm(even, odd, 0x0400 + 0x0101 * i), 0xff * kBoth, k1024);
      return bits_as<__half2>(
          mask_or(shifted_signs, 0x8000 * kBoth, bits_as<u32>(minus(sizes, k1024))));
    }
  }
}

// A packed row's scales, as they are stored.
template <Codec kCodec, int kHeadDim>
struct RowScales {
  static constexpr Plane kPlane{kCodec, kHeadDim};
  static constexpr int kCount = kHeadDim / kPlane.group();
  using Bits = std::conditional_t<kPlane.scale_bytes() == 1, u8, uint16_t>;

  alignas(kCount * sizeof(Bits)) Bits bits[kCount];

  __device__ static const RowScales& of(const u8* tile, int row) {
    constexpr int kCodeBytes = kPlane.code_bytes();
    return reinterpret_cast<const RowScales*>(tile + kCodeBytes)[row];
  }

  __device__ __half of_chunk(u32 chunk) const {
    return value_of(bits[chunk / (kHeadDim / kCount / 8)]);
  }

  __device__ __half widest() const {
    if constexpr (kCount == 1) {
      return value_of(bits[0]);
    } else {
      using Pair = std::conditional_t<sizeof(Bits) == 1, uint16_t, u32>;
      struct alignas(RowScales) Pairs {
        Pair at[kCount / 2];
      };
      const Pairs pairs = *reinterpret_cast<const Pairs*>(this);
      __half2 top;
#pragma unroll
      for (int i = 0; i < kCount / 2; ++i) {
        const __half2 pair =
            sizeof(Bits) == 1 ? e4m3_pair(pairs.at[i]) : bits_as<__half2>(u32(pairs.at[i]));
        top = i ? __hmax2(top, pair) : pair;
      }
      return __hmax(top.x, top.y);
    }
  }

  __device__ static __half value_of(Bits bits) {
    if constexpr (sizeof bits == 1) {
      return __low2half(e4m3_pair(bits));
    } else {
      return bits_as<__half>(bits);
    }
  }
};

// kCount chunks of a plane's row, from a multiple of that many on: in FP16 if the plane is packed,
// else in BF16.
template <Codec kCodec, int kHeadDim, int kCount>
__device__ __forceinline__ void decode_chunks(const u8* tile, int row, int first, uint4* chunks) {
  if constexpr (kCodec == Codec::kBf16) {
#pragma unroll
    for (int c = 0; c < kCount; ++c)
      chunks[c] = *reinterpret_cast<const uint4*>(tile + swizzled(row, first + c, 2 * kHeadDim));
  } else {
    const auto run = CodeRun<kCodec, kCount>::at(tile, row * (kHeadDim / 8) + first);
    static_assert(8 * kCount <= Plane{kCodec, kHeadDim}.group(), "the chunks share a scale");
    const __half2 scale = __half2half2(RowScales<kCodec, kHeadDim>::of(tile, row).of_chunk(first));
#pragma unroll
    for (int c = 0; c < kCount; ++c) {
      const auto pair = [&](int i) {
        return bits_as<u32>(__hmul2(code_pair<kCodec>(run.codes[c], i), scale));
      };
      chunks[c] = {pair(0), pair(1), pair(2), pair(3)};
    }
  }
}

template <Codec kCodec, int kHeadDim>
__device__ __forceinline__ uint4 decode_chunk(const u8* tile, int row, int chunk) {
  uint4 values;
  decode_chunks<kCodec, kHeadDim, 1>(tile, row, chunk, &values);
  return values;
}

// Calls `body` with the codec as a compile-time constant.
template <bool kPacked, class Body>
__device__ __forceinline__ void with_codec(Codec codec, Body body) {
  if constexpr (!kPacked) {
    body.template operator()<Codec::kBf16>();
  } else if (codec < Codec::kInt4) {
    if (codec == Codec::kInt8) return body.template operator()<Codec::kInt8>();
    body.template operator()<Codec::kFp8>();
  } else if (codec < Codec::kLloyd4) {
    if (codec == Codec::kInt4) return body.template operator()<Codec::kInt4>();
    body.template operator()<Codec::kFp4>();
  } else {
    body.template operator()<Codec::kLloyd4>();
  }
}

}  // namespace capy
