// The decode GEMM of ggml's block types: the plain formats' loop, with a lookup table beside it.
//
// For an interleaved weight a block has two teams of warps. Each multiplies the rows of one
// segment, and then writes half of what both have made.
#include "common/launch.cuh"
#include "gguf/layouts.cuh"
#include "linear/block.cuh"
#include "linear/wide.h"

namespace capy::gguf {
namespace {

using namespace gemm_block;

constexpr int kMostTeams = 2;
constexpr int kStaticSharedBytes = 1024;

template <int kNumber>
struct Decoder {
  static constexpr int kSlabs = kStageSlabs, kStageBytes = Slab<kNumber>::kStageBytes;
  static constexpr int kLaneColumns = 4;

  Table table;
  CopyBarrier* table_barrier;

  __device__ void fetch_table(const Segment& segment, u8* to) const {
    constexpr int kBytes = Slab<kNumber>::kTableBytes;
    if (kBytes == 0 || threadIdx.x >= 32) return;
    table_barrier->fill(threadIdx.x, kBytes,
                        [&](auto copy) { copy(to, segment.data - kBytes, kBytes); });
  }

  __device__ void await_tables() const {
    if constexpr (Slab<kNumber>::kTableBytes > 0) table_barrier->wait(0);
  }

  __device__ Slab<kNumber> slab(const u8* stage, int index, int lane) const {
    return {stage, index, table, lane};
  }
};

// Shared memory is each team's table, and then each warp's ring. The grid is that of the plain
// GEMM.
template <class Block>
__global__ void __maxnreg__(Block::kRows > kTileRows ? CAPY_BY_TARGET(248, 168, 248)
                                                     : CAPY_BY_TARGET(128, 96, 128))
    gguf_gemm_kernel(const __grid_constant__ Gemm gemm, int table_bytes) {
  constexpr int kTiles = Block::kRows / kTileRows;
  extern __shared__ __align__(128) u8 shared[];
  __shared__ CopyRing<kDepth> copies[kMostTeams][kWarps];
  __shared__ CopyBarrier table_barriers[kMostTeams];
  __shared__ float factors[kMostTeams][Block::kRows];
  static_assert(sizeof copies + sizeof table_barriers + sizeof factors <= kStaticSharedBytes);

  const int team = __shfl_sync(kAllLanes, threadIdx.y, 0);
  const int out_tile = (blockIdx.z * blockDim.y + team) * kTiles;
  if (threadIdx.x < Block::kRows) {
    start_word_copy(&factors[team][threadIdx.x],
                    gemm.weight.factors + out_tile * kTileRows + threadIdx.x);
  }
  if (threadIdx.x == 0) table_barriers[team].init();
  __syncthreads();

  u8* rings = shared + blockDim.y * table_bytes + team * kWarps * gemm.ring_bytes;
  Block block{gemm};
  block.first_tile += team * gemm.weight.segments[0].tiles;
  const Segment& segment = segment_of(gemm.weight, block.first_tile);
  with_layout(layout_of(segment), [&]<int kNumber>() {
    const Decoder<kNumber> decoder{{shared, u32(team * table_bytes)}, &table_barriers[team]};
    decoder.fetch_table(segment, shared + team * table_bytes);
    block.multiply(decoder, segment, rings + block.warp * gemm.ring_bytes,
                   copies[team][block.warp]);
  });

  // Interleaved rows come from the teams in turn, 16 at a time.
  const int own = threadIdx.x % Block::kRows, row = team * Block::kRows + own;
  const int teams_away = row / 16 % 2 - team, rows_away = row / 32 * 16 + row % 16 - own;
  const int elsewhere = teams_away * kWarps * (gemm.ring_bytes / 4) + rows_away;
  block.first_tile = out_tile;
  block.finish(rings, factors[team], blockDim.y > 1 ? elsewhere : 0);
}

// Returns false, with nothing launched, if a block would not fit in shared memory.
template <int kTiles, int kOctets, int kSlabsAhead>
bool try_launch(Gemm gemm, int teams, int parts, Stream stream) {
  using Shape = Block<kTiles, kOctets, kSlabsAhead>;
  int table_bytes = 0;
  gemm.ring_bytes = Shape::kPartialBytes;
  for (int i = 0; i < gemm.weight.segment_count; ++i) {
    const Layout& layout = kLayouts[layout_of(gemm.weight.segments[i])];
    gemm.ring_bytes = std::max(gemm.ring_bytes, kDepth * kTiles * layout.stage_bytes());
    table_bytes = std::max(table_bytes, layout.table_bytes());
  }
  const int shared_bytes = teams * (table_bytes + kWarps * gemm.ring_bytes);
  if (shared_bytes + kStaticSharedBytes > kSharedBytesLimit) return false;
  const dim3 grid(ceil_div(gemm.tokens, Shape::kTokens), parts,
                  gemm.weight.tiles() / kTiles / teams);
  launch(gguf_gemm_kernel<Shape>, grid, dim3(kWarps * 32, teams), shared_bytes, stream, gemm,
         table_bytes);
  return true;
}

void launch_gemm(const Gemm& gemm, int teams, int parts, Stream stream) {
  const bool wide = gemm.tokens > 8 && tiles_pair_up(gemm.weight);
  if (wide && try_launch<2, 2, 1>(gemm, teams, parts, stream)) return;
  require(try_launch<1, 1, 2>(gemm, teams, parts, stream), "gemm: too little shared memory");
}

}  // namespace

void gemm(const Weight& weight, Rows<const bf16> x, int tokens, Rows<void> out, Epilogue epilogue,
          int parts, int sms, Stream stream) {
  require(weight.rows.inputs % 32 == 0 && x.stride % 8 == 0,
          "gemm: gguf blocks need multiples of 32 columns, and rows of x multiples of 8");
  const int bytes_a_row = epilogue == Epilogue::kFloat ? 4 : epilogue == Epilogue::kBf16 ? 2 : 1;
  for_each_part(weight, [&](const Weight& part, int first_row, bool plain) {
    const Rows<void> columns{static_cast<u8*>(out.data) + first_row * bytes_a_row, out.stride};
    if (plain) return capy::gemm(part.rows, x, tokens, columns, epilogue, parts, sms, stream);
    if (tokens > 16) {
      return wide_gemm(part.rows, part.interleaved, x, tokens, columns, epilogue, parts, sms,
                       stream);
    }
    launch_gemm({part.rows, x, tokens, columns, epilogue}, part.interleaved ? 2 : 1, parts, stream);
  });
}

}  // namespace capy::gguf
