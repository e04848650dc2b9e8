// Prefill's lossy options. Contracts are in `ops/nvfp4.py` and `ops/payload.py`.
#pragma once

#include "linear/linear.h"

namespace capy {

constexpr int kScaleRows = 128;

// An operand of the vendor's NVFP4 GEMM. Its scales are padded to a multiple of kScaleRows rows.
struct Fp4Rows {
  Ptr<u8> codes, scales;
  Ptr<float> factors;
  int rows, columns;
};

void quantise_fp4(Rows<const bf16> x, const Fp4Rows& out, Stream stream);
void repack_fp4(const Weight& weight, const Fp4Rows& out, Stream stream);
void apply_factors(Ptr<bf16> product, const Fp4Rows& tokens, const Fp4Rows& weight, Stream stream);

// Sixteen codes and a scale for each group, padded so that a second payload stays aligned.
inline i64 payload_bytes(int groups) { return (18 * i64(groups) + 15) / 16 * 16; }

void pack_payload(Ptr<const bf16> x, int groups, Ptr<u8> out, Stream stream);
void add_payloads(Ptr<const u8> a, Ptr<const u8> b, int groups, Ptr<bf16> out, Stream stream);

}  // namespace capy
