// Overloads of the plain formats' ops, so it must follow their bindings.
#pragma once

#include "casters.h"
#include "gguf/gguf.h"

namespace capy {

inline void bind_gguf(py::module_& m) {
  py::class_<gguf::Weight>(m, "GgufWeight").def(py::init<Weight, bool>());
  m.def("gemm", &gguf::gemm);
  m.def("expand", &gguf::expand);
  m.def("expand_fp8", &gguf::expand_fp8);
  m.def("embed", &gguf::embed);
}

}  // namespace capy
