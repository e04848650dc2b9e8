// A page of one KV head as the 8-bit tensor cores take it: each key and value in int8, with one
// scale. `to_bytes.cu` makes these of the cache, and `prefill_bytes.cu` reads them.
#pragma once

#include "attention/attend.cuh"

namespace capy {

template <int kHeadDim>
struct BytePage {
  // Each row holds two neighbouring keys, or two values, in swizzled chunks.
  static constexpr int kRows = kPageTokens / 2, kRowBytes = 2 * kHeadDim;
  // A piece is 16 columns of both tokens, which gives a chunk for each half of the row.
  static constexpr int kPieces = kHeadDim / 16;

  // Each half of a row is one token, in the order of the queries. The values' scales come with the
  // keys, since they go into the weights: as their base-2 logarithms, and as their inverses.
  struct Keys {
    alignas(16) u8 codes[kRows * kRowBytes];
    float scales[kPageTokens], value_logs[kPageTokens], value_inverses[kPageTokens];
  } keys;

  // The tokens alternate byte by byte, so that a transposing load gives an MMA lane four tokens of
  // one column. The halves of a row hold the first and the last eight columns of each piece.
  struct Values {
    alignas(16) u8 codes[kRows * kRowBytes];
  } values;

  __device__ static BytePage& of(const Attend& op, const BytePages& pages, int page, int head) {
    return reinterpret_cast<BytePage*>(pages.memory)[(page - pages.first) * op.cache.heads + head];
  }
};

// `pages.memory` must have room for all of the pages.
void pages_to_bytes(const Attend& op, const BytePages& pages, Stream stream);

}  // namespace capy
