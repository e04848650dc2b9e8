// The products in 8 or 4 bits, and what rounds their operands.
#pragma once

#include "binding/factors.h"
#include "binding/weights.h"
#include "int8/int8.h"
#include "rounding/rounding.h"

namespace capy::binding {

// A tensor of any dtype that has one byte to an element.
inline Ptr<u8> bytes_of(const Tensor& tensor, Shape shape) {
  tensor.check(tensor.bytes() == tensor.elements(), "must have elements of one byte");
  return {static_cast<u8*>(tensor.ptr<void>(shape).data)};
}

inline Rounded make_rounded(std::string name, Tensor codes, OptionalTensor group_scales,
                            Tensor factors, int columns) {
  const int rows = codes.size(0);
  Rounded out{Rounding::kFp8, {}, {}, factors.ptr<float>({rows, 1}), rows, columns};
  require(columns % 8 == 0, "Rounded: columns must be a multiple of 8");
  int row_bytes = columns;
  if (name == "int8") {
    out.rounding = Rounding::kInt8, row_bytes = out.slabs() * kSlabColumns;
  } else if (name == "nvfp4") {
    require(columns % kSlabColumns == 0 && group_scales,
            "Rounded: NVFP4 needs group_scales, and columns in multiples of 64");
    out.rounding = Rounding::kNvfp4, row_bytes = columns / 2;
    out.group_scales = bytes_of(group_scales, {i64(out.padded_rows()) * columns / 16});
  } else {
    require(name == "fp8", "Rounded: rounding must be int8, fp8 or nvfp4");
  }
  out.codes = bytes_of(codes, {rows, row_bytes});
  return out;
}

inline void require_operand(const Rounded& operand, Rounding rounding, int rows, int columns) {
  require(operand.rounding == rounding && operand.rows == rows && operand.columns == columns,
          "a rounded operand has the wrong rounding or shape");
}

inline void bind_rounding(py::module_& m) {
  bind_class(m, "Rounded", make_rounded, "rounding", "codes", "group_scales", "factors", "columns");
  bind_class(
      m, "Factors",
      [](Tensor of_tokens, Tensor of_columns) {
        return Factors{of_tokens.ptr<const float>({kAny, 1}),
                       of_columns.ptr<const float>({kAny, 1}), int(of_tokens.size(0)),
                       int(of_columns.size(0))};
      },
      "of_tokens", "of_columns");

  bind(
      m, "round_tokens",
      [](Tensor x, const Rounded& out, Stream stream) {
        round_tokens(x.rows<const bf16>({out.rows, out.columns}), out, stream);
      },
      "x", "out", "stream");

  bind(
      m, "round_swiglu",
      [](Tensor gate_up, const Factors* factors, const Rounded& out, Stream stream) {
        require(out.columns % 16 == 0, "round_swiglu: out must have columns in multiples of 16");
        round_swiglu(gate_up.rows<const bf16>({out.rows, 2 * out.columns}),
                     factors_for(factors, out.rows, 2 * out.columns), out, stream);
      },
      "gate_up", "factors", "out", "stream");

  bind(
      m, "expand_fp8",
      [](const AnyWeight& weight, Tensor scales, Tensor out, Stream stream) {
        const auto divisors = scales.ptr<const float>({weight.rows.outputs});
        const auto codes = bytes_of(out, {weight.rows.outputs, weight.rows.inputs});
        if (has_gguf(weight)) return gguf::expand_fp8(weight, divisors, codes, stream);
        expand_fp8(weight.rows, divisors, codes, stream);
      },
      "weight", "scales", "out", "stream");

  bind(
      m, "repack_fp4",
      [](const AnyWeight& weight, const Rounded& out, Stream stream) {
        require_operand(out, Rounding::kNvfp4, weight.rows.outputs, weight.rows.inputs);
        repack_fp4(weight.rows, out, stream);
      },
      "weight", "out", "stream");

  bind(
      m, "apply_factors",
      [](Tensor product, const Factors& factors, Stream stream) {
        apply_factors(product.ptr<bf16>({factors.tokens, factors.columns}), factors, stream);
      },
      "product", "factors", "stream");
}

inline void bind_int8(py::module_& m) {
  bind(
      m, "find_int8_peaks",
      [](const AnyWeight& weight, Tensor peaks, Stream stream) {
        int8::find_peaks(weight, peaks.ptr<float>({weight.rows.outputs}), stream);
      },
      "weight", "peaks", "stream");

  bind(
      m, "expand_int8",
      [](const AnyWeight& weight, Tensor peaks, const Rounded& out, Stream stream) {
        require_operand(out, Rounding::kInt8, weight.rows.outputs, weight.rows.inputs);
        int8::expand(weight, peaks.ptr<const bf16>({out.rows}), out, stream);
      },
      "weight", "peaks", "out", "stream");

  bind(
      m, "int8_gemm",
      [](const Rounded& x, const Rounded& weight, Tensor out, bool swiglu, bool wide,
         Stream stream) {
        require_operand(x, Rounding::kInt8, x.rows, weight.columns);
        require_operand(weight, Rounding::kInt8, weight.rows, x.columns);
        const auto results = out.ptr<bf16>({x.rows, weight.rows / (swiglu ? 2 : 1)});
        int8::gemm(x, weight, results, swiglu, wide, stream);
      },
      "x", "weight", "out", "swiglu", "wide", "stream");

  bind(
      m, "int8_experts_swiglu",
      [](const AnyWeight& bank, Tensor peaks, const Routing& routing, const Rounded& x, Tensor out,
         Stream stream) {
        const i64 visits = (routing.chosen + 1) * routing.tokens,
                  rows = bank.rows.outputs / (routing.experts + 1);
        require_operand(x, Rounding::kInt8, routing.tokens, bank.rows.inputs);
        int8::experts_swiglu(bank, peaks.ptr<const bf16>({bank.rows.outputs}), routing, x,
                             out.ptr<bf16>({visits, rows / 2}), stream);
      },
      "bank", "peaks", "routing", "x", "out", "stream");

  bind(
      m, "int8_experts_down",
      [](const AnyWeight& bank, Tensor peaks, const Routing& routing, const Rounded& x, Tensor out,
         Stream stream) {
        const i64 places = routing.chosen + 1, rows = bank.rows.outputs / (routing.experts + 1);
        require_operand(x, Rounding::kInt8, places * routing.tokens, bank.rows.inputs);
        int8::experts_down(bank, peaks.ptr<const bf16>({bank.rows.outputs}), routing, x,
                           out.ptr<float>({places, routing.tokens, rows}), stream);
      },
      "bank", "peaks", "routing", "x", "out", "stream");
}

}  // namespace capy::binding
