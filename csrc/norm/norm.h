// Contracts are in `ops/norm.py`, `ops/mtp_rows.py` and `ops/block_draft.py`.
#pragma once

#include "rounding/rounding.h"

namespace capy {

// With `rounded`, `normed` may be null.
void add_norm(Parts parts, Ptr<const bf16> peer, Ptr<const float> residual, Ptr<const float> gain,
              float eps, Ptr<float> total, Activations<bf16> normed, const Rounded* rounded,
              Stream stream);

void sum_parts(Parts parts, Ptr<bf16> out, Stream stream);
void block_convolution(Parts z, Parts offsets, Ptr<const float> base, int lags, int side, int width,
                       Ptr<bf16> out, Stream stream);

void join_normed(Ptr<const bf16> left, Rows<const bf16> hidden, Ptr<const Span> spans,
                 int sequences, int width, int size, Ptr<const float> gain, float eps,
                 Ptr<float> scratch, Ptr<bf16> out, Stream stream);
void last_rows(Ptr<const bf16> x, Ptr<const Span> spans, int sequences, int width, int size,
               Ptr<bf16> out, Stream stream);
void save_rows(Ptr<const bf16> x, Ptr<const Span> spans, int sequences, int width, int size,
               Rows<bf16> states, Stream stream);

}  // namespace capy
