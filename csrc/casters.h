// Torch tensors as the launchers' views, checked, without linking torch.
#pragma once

#include <pybind11/pybind11.h>

#include <string>
#include <type_traits>
#include <vector>

#include "common/views.h"

namespace capy {

namespace py = pybind11;

// The dtype that a view of T must have; null for any.
template <class T>
constexpr const char* dtype_name() {
  using Plain = std::remove_const_t<T>;
  if constexpr (std::is_same_v<Plain, bf16>) return "torch.bfloat16";
  if constexpr (std::is_same_v<Plain, float>) return "torch.float32";
  if constexpr (std::is_same_v<Plain, u8>) return "torch.uint8";
  if constexpr (std::is_same_v<Plain, i64>) return "torch.int64";
  return std::is_void_v<Plain> ? nullptr : "torch.int32";
}

struct TensorFacts {
  void* data;
  std::string dtype;
  py::tuple shape, strides;

  // Axes from `dense_from` on must be contiguous.
  TensorFacts(py::handle tensor, const char* wanted_dtype, int dense_from)
      : data(reinterpret_cast<void*>(tensor.attr("data_ptr")().cast<uintptr_t>())),
        dtype(py::str(tensor.attr("dtype"))),
        shape(tensor.attr("shape")),
        strides(tensor.attr("stride")()) {
    if (!tensor.attr("is_cuda").cast<bool>() && !tensor.attr("is_pinned")().cast<bool>()) {
      throw py::type_error("a kernel was given a tensor that the GPU cannot reach");
    }
    if (wanted_dtype && dtype != wanted_dtype)
      throw py::type_error("a kernel needs " + std::string(wanted_dtype) + ", not " + dtype);
    i64 dense = 1;
    for (int axis = shape.size() - 1; axis >= dense_from && data; dense *= size(axis--)) {
      if (size(axis) > 1 && stride(axis) != dense)
        throw py::type_error("a kernel was given a strided tensor");
    }
  }

  i64 size(int axis) const { return shape[axis].cast<i64>(); }
  i64 stride(int axis) const { return strides[axis].cast<i64>(); }
};

}  // namespace capy

namespace pybind11::detail {

template <class T>
struct type_caster<capy::Ptr<T>> {
  PYBIND11_TYPE_CASTER(capy::Ptr<T>, const_name("Tensor | None"));
  bool load(handle source, bool) {
    value = {source.is_none()
                 ? nullptr
                 : static_cast<T*>(capy::TensorFacts(source, capy::dtype_name<T>(), 0).data)};
    return true;
  }
};

template <class T>
struct type_caster<capy::Rows<T>> {
  PYBIND11_TYPE_CASTER(capy::Rows<T>, const_name("Tensor | None"));
  bool load(handle source, bool) {
    value = {};
    if (source.is_none()) return true;
    const capy::TensorFacts facts(source, capy::dtype_name<T>(), 1);
    value = {static_cast<T*>(facts.data), facts.stride(0)};
    return true;
  }
};

template <>
struct type_caster<capy::Parts> {
  PYBIND11_TYPE_CASTER(capy::Parts, const_name("Tensor"));
  bool load(handle source, bool) {
    const capy::TensorFacts facts(source, nullptr, 0);
    const bool is_float = facts.dtype == capy::dtype_name<float>();
    const bool is_bf16 = facts.dtype == capy::dtype_name<capy::bf16>();
    if (facts.shape.size() != 3 || !(is_float || (is_bf16 && facts.size(0) == 1)))
      throw type_error("parts are float32 matrices, or one in BF16");
    value = {facts.data, is_float, int(facts.size(0)), int(facts.size(1)), int(facts.size(2))};
    return true;
  }
};

template <>
struct type_caster<capy::Stream> {
  PYBIND11_TYPE_CASTER(capy::Stream, const_name("int"));
  bool load(handle source, bool) {
    value = {reinterpret_cast<cudaStream_t>(source.cast<uintptr_t>())};
    return true;
  }
};

}  // namespace pybind11::detail
