// Norms, and the drafters' moves of rows.
#pragma once

#include "binding/tensor.h"
#include "norm/norm.h"

namespace capy::binding {

inline void bind_norms(py::module_& m) {
  bind(
      m, "add_norm",
      [](Tensor parts, OptionalTensor peer, OptionalTensor residual, Tensor gain, float eps,
         Tensor total, OptionalTensor normed, const Rounded* rounded, Stream stream) {
        const Parts terms = parts.parts();
        normed.check(normed || rounded, "may be None only if the result is rounded");
        require(!rounded || (rounded->rows == terms.tokens && rounded->columns == terms.width),
                "add_norm: rounded must have the shape of a part");
        const Shape shape = {terms.tokens, terms.width};
        add_norm(terms, peer.flat<const bf16>(i64(terms.tokens) * terms.width),
                 residual.ptr<const float>(shape), gain.ptr<const float>({terms.width}), eps,
                 total.ptr<float>(shape), normed.activations<bf16>(terms.tokens, terms.width),
                 rounded, stream);
      },
      "parts", "peer", "residual", "gain", "eps", "total", "normed", "rounded", "stream");

  bind(
      m, "sum_parts",
      [](Tensor parts, Tensor out, Stream stream) {
        const Parts terms = parts.parts();
        sum_parts(terms, out.ptr<bf16>({1, terms.tokens, terms.width}), stream);
      },
      "parts", "out", "stream");

  bind(
      m, "block_convolution",
      [](Tensor z, Tensor offsets, Tensor base, int side, int width, Tensor out, Stream stream) {
        const Parts in = z.parts();
        block_convolution(in, offsets.parts(in.tokens), base.ptr<const float>({2, kAny, in.width}),
                          base.size(1), side, width, out.ptr<bf16>({1, in.tokens, in.width}),
                          stream);
      },
      "z", "offsets", "base", "side", "width", "out", "stream");

  bind(
      m, "join_normed",
      [](Tensor left, Tensor hidden, OptionalTensor spans, Tensor gain, float eps, Tensor scratch,
         Tensor out, Stream stream) {
        const i64 tokens = left.size(0), size = left.size(1), sequences = spans ? spans.size(0) : 1;
        hidden.check(hidden.size(1) >= tokens / sequences, "has too few tokens");
        join_normed(left.ptr<const bf16>({tokens, size}),
                    hidden.rows<const bf16>({kAny, kAny, size}), spans_of(spans), sequences,
                    tokens / sequences, size, gain.ptr<const float>({size}), eps,
                    scratch.ptr<float>({tokens, size}), out.ptr<bf16>({tokens, 2 * size}), stream);
      },
      "left", "hidden", "spans", "gain", "eps", "scratch", "out", "stream");

  bind(
      m, "last_rows",
      [](Tensor x, Tensor spans, int width, Tensor out, Stream stream) {
        const i64 sequences = spans.size(0), size = x.size(1);
        last_rows(x.ptr<const bf16>({sequences * width, size}), spans_of(spans), sequences, width,
                  size, out.ptr<bf16>({sequences, size}), stream);
      },
      "x", "spans", "width", "out", "stream");

  bind(
      m, "save_rows",
      [](Tensor x, Tensor spans, int width, Tensor states, Stream stream) {
        const i64 sequences = spans.size(0), size = x.size(1);
        states.check(states.size(1) >= width, "has too few tokens");
        save_rows(x.ptr<const bf16>({sequences * width, size}), spans_of(spans), sequences, width,
                  size, states.rows<bf16>({kAny, kAny, size}), stream);
      },
      "x", "spans", "width", "states", "stream");
}

}  // namespace capy::binding
