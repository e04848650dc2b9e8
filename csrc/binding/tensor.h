// Torch tensors as the launchers' views, checked, without linking torch.
#pragma once

#include <pybind11/pybind11.h>

#include <functional>
#include <string>
#include <type_traits>

#include "common/views.h"

namespace capy {

namespace py = pybind11;

// In a shape, stands for any size.
constexpr i64 kAny = -1;
using Shape = std::initializer_list<i64>;

template <class T>
constexpr const char* dtype_name() {
  using Plain = std::remove_const_t<T>;
  if constexpr (std::is_same_v<Plain, bf16>) return "bfloat16";
  if constexpr (std::is_same_v<Plain, float>) return "float32";
  if constexpr (std::is_same_v<Plain, u8>) return "uint8";
  if constexpr (std::is_same_v<Plain, i64>) return "int64";
  return "int32";
}

// A tensor that a function was given. Each view of it checks dtype, shape and strides, and an error
// names the function and the argument. A view of `void` takes any dtype.
class Tensor {
 public:
  Tensor() = default;
  explicit Tensor(py::handle object) : object_(object) {}

  // Reads what the checks need. `bind` calls it before the function runs.
  void adopt(const char* function, const char* name) {
    function_ = function, name_ = name;
    if (!*this) return;
    static const py::handle tensor_type = torch("Tensor");
    if (!py::isinstance(object_, tensor_type)) throw py::type_error(complaint("must be a tensor"));
    if (!object_.attr("is_cuda").cast<bool>() && !object_.attr("is_pinned")().cast<bool>())
      throw py::type_error(complaint("is in memory that the GPU cannot reach"));
    data_ = reinterpret_cast<void*>(object_.attr("data_ptr")().cast<uintptr_t>());
    shape_ = object_.attr("shape"), strides_ = object_.attr("stride")();
  }

  explicit operator bool() const { return object_ && !object_.is_none(); }
  int axes() const { return PyTuple_GET_SIZE(shape_.ptr()); }

  i64 size(int axis) const {
    check(axis < axes(), "has too few axes");
    return item(shape_, axis);
  }

  i64 elements() const {
    i64 count = 1;
    for (int axis = 0; axis < axes(); ++axis) count *= size(axis);
    return count;
  }

  i64 bytes() const { return object_.attr("nbytes").cast<i64>(); }

  template <class T>
  bool holds() const {
    static const py::handle dtype = torch(dtype_name<T>());
    return dtype.is(py::object(object_.attr("dtype")));
  }

  template <class T>
  Ptr<T> ptr(Shape shape) const {
    if (*this) require_shape(shape);
    return flat<T>(kAny);
  }

  // Of any shape with this many elements.
  template <class T>
  Ptr<T> flat(i64 count) const {
    if (!*this) return {};
    if (count != kAny && count != elements()) refuse_size(std::to_string(count) + " elements");
    return {data<T>(0)};
  }

  template <class T>
  Rows<T> rows(Shape shape) const {
    if (!*this) return {};
    require_shape(shape);
    return {data<T>(1), item(strides_, 0)};
  }

  template <class T>
  Activations<T> activations(i64 tokens, i64 columns) const {
    if (!*this) return {};
    if (axes() != 3) return {rows<T>({tokens, columns}).data, item(strides_, 0)};
    require_shape({tokens, columns / kRunColumns, kRunColumns});
    const int run_stride = 8 * ceil_div(size(0), 8) * kRunColumns;
    check(columns % kRunColumns == 0 && size(0) <= kMostTiledTokens &&
              item(strides_, 0) == kRunColumns && item(strides_, 1) == run_stride,
          "must be in plain rows, or tiled");
    return {data<T>(2), kRunColumns, run_stride};
  }

  Parts parts(i64 tokens = kAny, i64 width = kAny) const {
    const bool is_float = holds<float>();
    const void* data =
        is_float ? ptr<void>({kAny, tokens, width}).data : ptr<bf16>({1, tokens, width});
    return {data, is_float, int(size(0)), int(size(1)), int(size(2))};
  }

  void check(bool condition, const char* what) const {
    if (!condition) throw py::value_error(complaint(what));
  }

 private:
  static py::handle torch(const char* name) {
    return py::object(py::module_::import("torch").attr(name)).release();
  }

  static i64 item(const py::object& tuple, int index) {
    return PyLong_AsLongLong(PyTuple_GET_ITEM(tuple.ptr(), index));
  }

  std::string complaint(const std::string& what) const {
    return std::string(function_) + ": " + name_ + " " + what;
  }

  [[noreturn]] void refuse_size(const std::string& needed) const {
    const std::string actual = py::str(py::list(shape_));
    throw py::value_error(complaint("must have " + needed + ", not the shape " + actual));
  }

  void require_shape(Shape shape) const {
    bool fits = axes() == shape.size();
    for (int axis = 0; fits && axis < axes(); ++axis)
      fits = shape.begin()[axis] == kAny || shape.begin()[axis] == size(axis);
    if (fits) return;
    std::string sizes;
    for (const i64 size : shape) sizes += ", " + (size == kAny ? "any" : std::to_string(size));
    refuse_size("the shape [" + sizes.substr(2) + "]");
  }

  // Axes from `dense_from` on must be contiguous.
  template <class T>
  T* data(int dense_from) const {
    if constexpr (!std::is_void_v<T>) {
      if (!holds<T>()) {
        const std::string actual = py::str(object_.attr("dtype"));
        throw py::type_error(complaint("must be torch.") + dtype_name<T>() + ", not " + actual);
      }
    }
    i64 dense = 1;
    for (int axis = axes() - 1; axis >= dense_from && data_; dense *= size(axis--))
      check(size(axis) <= 1 || item(strides_, axis) == dense, "must be contiguous");
    return static_cast<T*>(data_);
  }

  py::handle object_;
  const char *function_, *name_;
  void* data_;
  py::object shape_, strides_;
};

// The views of None are null.
struct OptionalTensor : Tensor {
  using Tensor::Tensor;
};

inline Ptr<const Span> spans_of(const Tensor& spans, i64 sequences = kAny) {
  return spans.ptr<const Span>({sequences, sizeof(Span) / sizeof(int)});
}

// Wraps `function` so that its tensors know their names.
template <class Result, class... Args, class... Names>
auto with_names(const char* owner, Result (*function)(Args...), Names... names) {
  return [=](Args... args) {
    [[maybe_unused]] const auto adopt = [&]<class T>(T& argument, const char* name) {
      if constexpr (std::is_base_of_v<Tensor, T>) argument.adopt(owner, name);
    };
    (adopt(args, names), ...);
    return function(args...);
  };
}

template <class Function, class... Names>
void bind(py::module_& module, const char* name, Function function, Names... names) {
  module.def(name, with_names(name, +function, names...), py::arg(names)...);
}

// A class whose constructor is `make`.
template <class Make, class... Names>
auto bind_class(py::module_& module, const char* name, Make make, Names... names) {
  using Made = typename decltype(std::function(+make))::result_type;
  return py::class_<std::remove_pointer_t<Made>>(module, name, py::module_local())
      .def(py::init(with_names(name, +make, names...)), py::arg(names)...);
}

}  // namespace capy

namespace pybind11::detail {

template <>
struct type_caster<capy::Tensor> {
  PYBIND11_TYPE_CASTER(capy::Tensor, const_name("Tensor"));
  bool load(handle source, bool) {
    value = capy::Tensor(source);
    return !source.is_none();
  }
};

template <>
struct type_caster<capy::OptionalTensor> {
  PYBIND11_TYPE_CASTER(capy::OptionalTensor, const_name("Tensor | None"));
  bool load(handle source, bool) {
    value = capy::OptionalTensor(source);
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
