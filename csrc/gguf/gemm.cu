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

constexpr int kMostTeams = 2, kTeamThreads = 32 * kWarps;
constexpr int kStaticSharedBytes = 1024;

// Copies of a table's entries spare bank conflicts. Only Hopper is short of time for those, and has
// the shared memory for copies.
constexpr int copy_bits(const Layout& layout, int target) {
  constexpr u32 kRoom = 16 * 1024;
  if (target != 90 || layout.table_bytes() == 0) return 0;
  return std::countr_zero(kRoom / layout.table_bytes());
}

// Where each team's table starts in shared memory, and the size of both.
struct Tables {
  int offsets[kMostTeams], bytes;
};

template <int kNumber>
struct Decoder {
  static constexpr Layout kLayout = kLayouts[kNumber];
  static constexpr int kCopyBits = copy_bits(kLayout, kTarget);
  using Slab = gguf::Slab<kNumber, kCopyBits>;
  static constexpr int kSlabs = kStageSlabs, kStageBytes = Slab::kStageBytes;
  static constexpr int kLaneColumns = Slab::kLaneColumns;

  Table table;

  __device__ void fetch_table(const Segment& segment, u8* to) const {
    const u8* entries = segment.data - (Slab::kTableBytes >> kCopyBits);
#pragma unroll
    for (int done = 0; done < Slab::kTableBytes; done += 16 * kTeamThreads) {
      const int at = done + 16 * threadIdx.x;
      if constexpr (kCopyBits == 0) {
        if (at < Slab::kTableBytes) start_chunk_copy(to + at, entries + at);
      } else {
        constexpr int kEntryBytes = kLayout.entry_bytes();
        using Entry = std::conditional_t<kEntryBytes == 8, u64, u32>;
        const u64 entry =
            reinterpret_cast<const Entry*>(entries)[u32(at) / kEntryBytes >> kCopyBits];
        const u32 low = entry, high = kEntryBytes == 8 ? entry >> 32 : entry;
        *reinterpret_cast<uint4*>(to + at) = {low, high, low, high};
      }
    }
  }

  // A team with no table must still meet the other.
  __device__ void await_tables() const {
    if constexpr (Slab::kTableBytes > 0) await_all_copies();
    if (Slab::kTableBytes > 0 || blockDim.y > 1) meet_block();
  }

  __device__ Slab slab(const u8* stage, int index, int lane) const {
    return {stage, index, table, lane};
  }
};

// Shared memory is the teams' tables, and then each warp's ring. The grid is that of the plain
// GEMM.
template <class Block>
__global__ void __maxnreg__(Block::kRows > kTileRows ? CAPY_BY_TARGET(255, 168, 248)
                                                     : CAPY_BY_TARGET(128, 96, 128))
    gguf_gemm_kernel(const __grid_constant__ Gemm gemm, const __grid_constant__ Tables tables) {
  constexpr int kTiles = Block::kRows / kTileRows;
  extern __shared__ __align__(128) u8 shared[];
  __shared__ CopyRing<kDepth> copies[kMostTeams][kWarps];
  __shared__ float factors[kMostTeams][Block::kRows];
  static_assert(sizeof copies + sizeof factors <= kStaticSharedBytes);

  int team = uniform(threadIdx.y);
  const auto out_tile = [&] { return (blockIdx.z * blockDim.y + team) * kTiles; };
  const auto rings = [&] { return shared + tables.bytes + team * kWarps * gemm.ring_bytes; };
  if (threadIdx.x < Block::kRows) {
    start_word_copy(&factors[team][threadIdx.x],
                    gemm.weight.factors + out_tile() * kTileRows + threadIdx.x);
  }

  Block block{gemm};
  block.first_tile += team * gemm.weight.segments[0].tiles;
  const Segment& segment = segment_of(gemm.weight, block.first_tile);
  with_layout(layout_of(segment), [&]<int kNumber>() {
    const Decoder<kNumber> decoder{{shared, u32(tables.offsets[team])}};
    decoder.fetch_table(segment, shared + tables.offsets[team]);
    block.multiply(decoder, segment, rings() + block.warp * gemm.ring_bytes,
                   copies[team][block.warp]);
  });

  team = uniform(threadIdx.y);  // Kept through the loop, it would spill.
  // Interleaved rows come from the teams in turn, 16 at a time.
  const int own = threadIdx.x % Block::kRows, row = team * Block::kRows + own;
  const int teams_away = row / 16 % 2 - team, rows_away = row / 32 * 16 + row % 16 - own;
  const int elsewhere = teams_away * kWarps * (gemm.ring_bytes / 4) + rows_away;
  block.first_tile = out_tile();
  block.finish(rings(), factors[team], blockDim.y > 1 ? elsewhere : 0);
}

// Returns false, with nothing launched, if a block would not fit in shared memory.
template <class Block>
bool try_launch(Gemm gemm, int teams, int parts, Stream stream) {
  constexpr int kTiles = Block::kRows / kTileRows;
  const auto kernel = gguf_gemm_kernel<Block>;
  const int target = prepare_launch(reinterpret_cast<const void*>(kernel), 0);
  int table_bytes[kMostTeams] = {};
  gemm.ring_bytes = Block::kPartialBytes;
  for (int i = 0; i < gemm.weight.segment_count; ++i) {
    const Layout& layout = kLayouts[layout_of(gemm.weight.segments[i])];
    gemm.ring_bytes = std::max(gemm.ring_bytes, kDepth * kTiles * layout.stage_bytes());
    int& bytes = table_bytes[i % teams];
    bytes = std::max(bytes, layout.table_bytes() << copy_bits(layout, target));
  }
  // Sizes are powers of two, so with the larger first each table starts at a multiple of its size.
  const auto [first, second] = table_bytes;
  const Tables tables{{first < second ? second : 0, first < second ? 0 : first}, first + second};
  const int shared_bytes = tables.bytes + teams * kWarps * gemm.ring_bytes;
  if (shared_bytes + kStaticSharedBytes > kSharedBytesLimit) return false;
  const dim3 grid(ceil_div(gemm.tokens, Block::kTokens), parts,
                  gemm.weight.tiles() / kTiles / teams);
  launch(kernel, grid, dim3(kTeamThreads, teams), shared_bytes, stream, gemm, tables);
  return true;
}

void launch_gemm(const Gemm& gemm, int teams, int parts, Stream stream) {
  const bool paired = gemm.tokens > 8 && tiles_pair_up(gemm.weight);
  if (paired && try_launch<Block<2, 2, 2>>(gemm, teams, parts, stream)) return;
  const auto narrow = gemm.tokens <= 4 ? try_launch<Block<1, 1, 2, 2>> : try_launch<Block<1, 1, 2>>;
  require(narrow(gemm, teams, parts, stream), "gemm: too little shared memory");
}

}  // namespace

void gemm(const Weight& weight, Rows<const bf16> x, int tokens, Rows<void> out, Epilogue epilogue,
          int parts, int sms, Stream stream) {
  require(weight.rows.inputs % 32 == 0 && x.stride % 8 == 0,
          "gemm: gguf blocks need multiples of 32 columns, and rows of x multiples of 8");
  const int bytes_a_row = epilogue == Epilogue::kFloat ? 4 : epilogue == Epilogue::kBf16 ? 2 : 1;
  for_each_part(weight, [&](const Weight& part, int first_row, bool plain) {
    void* columns = static_cast<u8*>(out.data) + first_row * bytes_a_row;
    const Gemm gemm{part.rows, {x.data, x.stride}, tokens, {columns, out.stride}, epilogue};
    if (plain) return capy::gemm(part.rows, gemm.x, tokens, gemm.out, epilogue, parts, sms, stream);
    if (tokens > 16) {
      return wide_gemm(part.rows, part.interleaved, x, tokens, {columns, out.stride}, epilogue,
                       parts, sms, stream);
    }
    launch_gemm(gemm, part.interleaved ? 2 : 1, parts, stream);
  });
}

}  // namespace capy::gguf
