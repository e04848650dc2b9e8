// The ops that read packed weights: products, expansions, the embedding and the experts.
#pragma once

#include <variant>

#include "binding/tensor.h"
#include "experts/experts.h"
#include "gguf/gguf.h"

namespace capy::binding {

// Python has one class of weight. Those with a segment of ggml's types go to their own kernels.
using AnyWeight = gguf::Weight;

inline bool has_gguf(const AnyWeight& weight) {
  const Segment* first = weight.rows.segments;
  return std::any_of(first, first + weight.rows.segment_count,
                     [](const Segment& segment) { return gguf::layout_of(segment) >= 0; });
}

// Each segment is a plain format or the number of a gguf layout, its count of tiles and its bytes.
using Segments = std::vector<std::tuple<std::variant<Format, int>, int, Tensor>>;

inline AnyWeight make_weight(Segments segments, Tensor factors, int outputs, int inputs,
                             bool interleaved) {
  require(segments.size() <= Weight::kMostSegments, "Weight: segments has too many entries");
  Weight weight{{}, 0, nullptr, outputs, inputs};
  int first_tile = 0;
  for (auto& [kind, tiles, data] : segments) {
    data.adopt("Weight", "a segment");
    const int* layout = std::get_if<int>(&kind);
    const Format format = layout ? Format(kPlainFormats + *layout) : std::get<Format>(kind);
    const i64 bytes =
        layout ? gguf::tile_bytes(*layout, weight.slabs()) : tile_bytes(format, weight.slabs());
    weight.segments[weight.segment_count++] = {format, first_tile, tiles,
                                               data.ptr<const u8>({tiles * bytes})};
    first_tile += tiles;
  }
  require(first_tile == weight.tiles(), "Weight: segments must hold all outputs");
  weight.factors = factors.ptr<const float>({first_tile * kTileRows});
  return {weight, interleaved};
}

inline void bind_products(py::module_& m) {
  py::enum_<Format>(m, "Format", py::module_local())
      .value("DENSE", Format::kDense)
      .value("FP8", Format::kFp8)
      .value("NVFP4", Format::kNvfp4)
      .value("Q4", Format::kQ4)
      .value("Q5", Format::kQ5)
      .value("Q6", Format::kQ6)
      .value("Q8", Format::kQ8)
      .value("FP8_GROUPS", Format::kFp8Groups)
      .value("Q4_ZEROS", Format::kQ4Zeros);
  py::enum_<Epilogue>(m, "Epilogue", py::module_local())
      .value("BF16", Epilogue::kBf16)
      .value("FLOAT", Epilogue::kFloat)
      .value("SWIGLU", Epilogue::kSwiglu);
  bind_class(m, "Weight", make_weight, "segments", "factors", "outputs", "inputs", "interleaved");

  bind(
      m, "gemm",
      [](const AnyWeight& weight, Tensor x, Tensor out, Epilogue epilogue, int parts, int sms,
         Stream stream) {
        const i64 tokens = x.size(0), inputs = weight.rows.inputs,
                  width = weight.rows.outputs / (epilogue == Epilogue::kSwiglu ? 2 : 1);
        out.check(epilogue == Epilogue::kFloat ? out.holds<float>() : out.holds<bf16>(),
                  "must have the dtype that the epilogue writes");
        if (has_gguf(weight)) {
          return gguf::gemm(weight, x.rows<const bf16>({kAny, inputs}), tokens,
                            out.rows<void>({parts * tokens, width}), epilogue, parts, sms, stream);
        }
        gemm(weight.rows, x.activations<const bf16>(kAny, inputs), tokens,
             out.activations<void>(parts * tokens, width), epilogue, parts, sms, stream);
      },
      "weight", "x", "out", "epilogue", "parts", "sms", "stream");

  bind(
      m, "expand",
      [](const AnyWeight& weight, Tensor out, Stream stream) {
        const auto values = out.ptr<bf16>({weight.rows.outputs, weight.rows.inputs});
        has_gguf(weight) ? gguf::expand(weight, values, stream)
                         : expand(weight.rows, values, stream);
      },
      "weight", "out", "stream");

  bind(
      m, "embed",
      [](const AnyWeight& weight, Tensor tokens, int first_id, Tensor out, Stream stream) {
        const auto ids = tokens.rows<const int>({kAny, kAny});
        const int sequences = tokens.size(0), width = tokens.size(1);
        const auto rows = out.ptr<bf16>({1, sequences * width, weight.rows.inputs});
        if (has_gguf(weight))
          return gguf::embed(weight, ids, sequences, width, first_id, rows, stream);
        embed(weight.rows, ids, sequences, width, first_id, rows, stream);
      },
      "weight", "tokens", "first_id", "out", "stream");

  bind(
      m, "swiglu",
      [](Tensor gate_up, Tensor out, Stream stream) {
        const auto both = gate_up.ptr<const bf16>({out.size(0), 2 * out.size(1)});
        swiglu(both, out.ptr<bf16>({kAny, kAny}), out.elements(), stream);
      },
      "gate_up", "out", "stream");
}

inline void bind_experts(py::module_& m) {
  bind_class(
      m, "Routing",
      [](int experts, Tensor visit_experts, Tensor visit_gates, Tensor group_experts,
         Tensor group_visits) {
        const int places = visit_experts.size(0), tokens = visit_experts.size(1);
        const int groups = group_visits.size(0), group_size = group_visits.size(1);
        return Routing{tokens,
                       experts,
                       places - 1,
                       groups,
                       group_size,
                       visit_experts.ptr<int>({places, tokens}),
                       visit_gates.ptr<float>({places, tokens}),
                       group_experts.ptr<int>({groups}),
                       group_visits.ptr<int>({groups, group_size})};
      },
      "experts", "visit_experts", "visit_gates", "group_experts", "group_visits");

  bind(
      m, "route",
      [](Tensor scores, const Routing& routing, Stream stream) {
        route(scores.parts(routing.tokens, routing.experts + 1), routing, stream);
      },
      "scores", "routing", "stream");

  bind(
      m, "experts_swiglu",
      [](const AnyWeight& bank, const Routing& routing, Tensor x, Tensor out, Stream stream) {
        const i64 visits = (routing.chosen + 1) * routing.tokens,
                  rows = bank.rows.outputs / (routing.experts + 1);
        const auto in = x.rows<const bf16>({routing.tokens, bank.rows.inputs});
        const auto products = out.ptr<bf16>({visits, rows / 2});
        if (has_gguf(bank)) return gguf::experts_swiglu(bank, routing, in, products, stream);
        experts_swiglu(bank.rows, routing, in, products, stream);
      },
      "bank", "routing", "x", "out", "stream");

  bind(
      m, "experts_down",
      [](const AnyWeight& bank, const Routing& routing, Tensor x, Tensor out, Stream stream) {
        const i64 places = routing.chosen + 1, rows = bank.rows.outputs / (routing.experts + 1);
        const auto in = x.rows<const bf16>({places * routing.tokens, bank.rows.inputs});
        const auto products = out.ptr<float>({places, routing.tokens, rows});
        if (has_gguf(bank)) return gguf::experts_down(bank, routing, in, products, stream);
        experts_down(bank.rows, routing, in, products, stream);
      },
      "bank", "routing", "x", "out", "stream");
}

}  // namespace capy::binding
