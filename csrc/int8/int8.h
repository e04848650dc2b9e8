// Products in int8, for weights in any format. Contracts are in `ops/int8.py`.
#pragma once

#include "gguf/gguf.h"
#include "rounding/rounding.h"

namespace capy::int8 {

constexpr int kGroupVisits = 64;

// Raises `peaks[row]` to the size of that row's largest rotated value.
void find_peaks(const gguf::Weight& weight, Ptr<float> peaks, Stream stream);
// No rotated value of a row may exceed its peak.
void expand(const gguf::Weight& weight, Ptr<const bf16> peaks, const Rounded& out, Stream stream);
// `out` has half as many columns after SwiGLU. A tile is 128 tokens by 128 rows, or 256 if `wide`.
void gemm(const Rounded& x, const Rounded& weight, Ptr<bf16> out, bool swiglu, bool wide,
          Stream stream);

// As in `experts/experts.h`, for groups of kGroupVisits.
void experts_swiglu(const gguf::Weight& bank, Ptr<const bf16> peaks, const Routing& routing,
                    const Rounded& x, Ptr<bf16> out, Stream stream);
void experts_down(const gguf::Weight& bank, Ptr<const bf16> peaks, const Routing& routing,
                  const Rounded& x, Ptr<float> out, Stream stream);

}  // namespace capy::int8
