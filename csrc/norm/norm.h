// Contracts are in `ops/norm.py` and `ops/block_draft.py`.
#pragma once

#include "common/views.h"

namespace capy {

void add_norm(Parts parts, Ptr<const bf16> peer, Ptr<const float> residual, Ptr<const float> gain,
              float eps, Ptr<float> total, Ptr<bf16> normed, Stream stream);

void sum_parts(Parts parts, Ptr<bf16> out, Stream stream);
void block_convolution(Parts z, Parts offsets, Ptr<const float> base, int lags, int side, int width,
                       Ptr<bf16> out, Stream stream);

}  // namespace capy
