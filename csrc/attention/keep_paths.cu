// Moves the rows that a round kept of its tree to their positions, without decoding them.
#include <algorithm>

#include "attention/codecs.cuh"
#include "common/launch.cuh"
#include "common/tree.cuh"

namespace capy {
namespace {

constexpr int kMostCaches = 48, kMostChunks = 256 / 8;

struct Caches {
  KvCache caches[kMostCaches];
};

// Eight values of a row, and their group's scale, as they are stored.
struct StoredChunk {
  uint4 codes;
  u8 scale[2];

  // Calls `copy(own, stored)` for each of its pieces.
  template <class Copy>
  __device__ __forceinline__ void each_piece(Plane plane, u8* tile, int row, int chunk, Copy copy) {
    if (plane.codec == Codec::kBf16)
      return copy(codes,
                  *reinterpret_cast<uint4*>(tile + swizzled(row, chunk, 2 * plane.head_dim)));
    const int index = row * plane.head_dim / 8 + chunk;
    u32* words = reinterpret_cast<u32*>(tile) + index * plane.bits() / 4;
    copy(codes.x, words[0]);
    if (plane.bits() == 8) copy(codes.y, words[1]);
    if (8 * index % plane.group()) return;
    u8* bytes = tile + plane.code_bytes() + 8 * index / plane.group() * plane.scale_bytes();
    copy(scale[0], bytes[0]);
    if (plane.scale_bytes() == 2) copy(scale[1], bytes[1]);
  }
};

// Grid: KV heads, caches, spans. Block: a row's chunks, depths.
__global__ void __launch_bounds__(kMostChunks* kMostTreeColumns)
    keep_paths_kernel(const Span* spans, const __grid_constant__ Caches all) {
  release_and_await();
  const KvCache& cache = all.caches[blockIdx.y];
  const Span span = spans[blockIdx.z];
  const int head = blockIdx.x, chunk = threadIdx.x, depth = threadIdx.y;
  if (!span.skipped || head >= cache.heads) return;

  const int column = column_at(depth, span.skipped);
  const bool moves = depth < span.commit && column != depth && 8 * chunk < cache.head_dim;
  StoredChunk key, value;
  const auto visit = [&](int offset, auto copy) {
    const int slot = span.start - span.commit + offset, row = slot % kTileTokens;
    u8* tile = tile_holding(cache, span.seq_id, head, slot);
    key.each_piece({cache.key, cache.head_dim}, tile, row, chunk, copy);
    value.each_piece({cache.value, cache.head_dim}, tile + cache.key_bytes, row, chunk, copy);
  };
  if (moves) visit(column, [](auto& own, auto& stored) { own = stored; });
  __syncthreads();  // One row's new place may be another's old one.
  if (moves) visit(depth, [](auto& own, auto& stored) { stored = own; });
}

}  // namespace

void keep_paths(Ptr<const Span> spans, int sequences, const std::vector<KvCache>& caches,
                Stream stream) {
  for (size_t first = 0; first < caches.size(); first += kMostCaches) {
    const int count = std::min<size_t>(kMostCaches, caches.size() - first);
    Caches some{};
    int heads = 0;
    for (int i = 0; i < count; ++i) {
      some.caches[i] = caches[first + i];
      heads = std::max(heads, some.caches[i].heads);
    }
    launch(keep_paths_kernel, dim3(heads, count, sequences), dim3(kMostChunks, kMostTreeColumns), 0,
           stream, spans.data, some);
  }
}

}  // namespace capy
