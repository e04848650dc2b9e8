// Prefill's lossy options. Contracts are in `ops/rounded.py`, `ops/nvfp4.py` and `ops/payload.py`.
#pragma once

#include "linear/linear.h"
#include "rounding/factors.h"

namespace capy {

enum class Rounding { kInt8, kFp8, kNvfp4 };

// NVFP4's group scales are padded to a multiple of so many rows.
constexpr int kScaleRows = 128;
// One block rounds a token, and holds all of it in registers.
constexpr int kMostRoundedColumns = 32768;

// Tokens or weights as an operand of a product in 8 or 4 bits.
struct Rounded {
  Rounding rounding;
  Ptr<u8> codes, group_scales;
  Ptr<float> factors;  // one for each row
  int rows, columns;

  __host__ __device__ int slabs() const { return ceil_div(columns, kSlabColumns); }

  int padded_rows() const {
    return rounding == Rounding::kNvfp4 ? ceil_div(rows, kScaleRows) * kScaleRows : rows;
  }

  // For a kernel that makes a token with one block, so many pieces of eight values to a thread.
  int block_threads(int pieces) const {
    require(columns <= 8192, "a token is too wide to be rounded where it is made");
    return 32 * ceil_div(columns, 32 * 8 * pieces);
  }

  // Int8 codes lie as [slab][row][4 chunks of 16], so that a tile of the product is one piece of
  // memory. The order of a row's chunks spares `load_matrices` any bank conflict.
  __device__ u8* int8_chunk(int slab, int row, int chunk) const {
    return codes + (size_t(slab) * rows + row) * kSlabColumns + (chunk ^ row / 4 % 4) * 16;
  }

  // Group scales lie in tiles of 128 rows by 4 groups, as cuBLASLt takes them.
  __device__ u8& group_scale(int row, int group) const {
    const size_t tile = row / kScaleRows * slabs() + group / 4;
    return group_scales[tile * 512 + scale_place(row % kScaleRows, group % 4)];
  }
  __device__ static int scale_place(int row, int group) {
    return row % 32 * 16 + row / 32 * 4 + group;
  }
};

void round_tokens(Rows<const bf16> x, const Rounded& out, Stream stream);
// `gate_up` alternates 16 gate columns with 16 up columns.
void round_swiglu(Rows<const bf16> gate_up, Factors factors, const Rounded& out, Stream stream);

void repack_fp4(const Weight& weight, const Rounded& out, Stream stream);
void apply_factors(Ptr<bf16> product, Factors factors, Stream stream);

// Sixteen codes and a scale for each group, padded so that a second payload stays aligned.
inline i64 payload_bytes(int groups) { return (18 * i64(groups) + 15) / 16 * 16; }

void pack_payload(Ptr<const bf16> x, int groups, Ptr<u8> out, Stream stream);
void add_payloads(Ptr<const u8> a, Ptr<const u8> b, int groups, Ptr<bf16> out, Stream stream);

}  // namespace capy
