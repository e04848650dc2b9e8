// capyflash._C, whose types are in `capyflash/_C.pyi`. Callers keep every tensor alive.
//
// Each binding checks its tensors, takes the sizes from them, and calls one launcher.
#include <pybind11/stl.h>

#include "binding/attention.h"
#include "binding/delta_net.h"
#include "binding/link.h"
#include "binding/norms.h"
#include "binding/rounding.h"
#include "binding/sampling.h"
#include "binding/weights.h"
#include "common/device.h"

namespace capy::binding {

void bind_device_calls(py::module_& m) {
  m.attr("TARGETS") = CAPY_TARGETS;
  m.def("load_kernels", load_kernels, py::call_guard<py::gil_scoped_release>());
  bind(m, "bind_device", bind_device, "index");
  bind(m, "set_device_flags", set_device_flags, "flags");
  bind(m, "set_stack_bytes", set_stack_bytes, "size");
  bind(m, "pin", pin, "host", "size");
  bind(m, "unpin", unpin, "host");
  m.def("allocate_pinned", allocate_pinned, py::arg("size"),
        py::call_guard<py::gil_scoped_release>());
  bind(m, "free_pinned", free_pinned, "host");

  bind(
      m, "read_all",
      [](Tensor data, Tensor sink, int blocks, size_t shared_bytes, Stream stream) {
        read_all(data.ptr<const u8>({kAny}), data.size(0), sink.flat<int>(1), blocks, shared_bytes,
                 stream);
      },
      "data", "sink", "blocks", "shared_bytes", "stream");
}

PYBIND11_MODULE(_C, m) {
  bind_device_calls(m);
  bind_products(m);
  bind_experts(m);
  bind_rounding(m);
  bind_int8(m);
  bind_norms(m);
  bind_attention(m);
  bind_delta_net(m);
  bind_sampling(m);
  bind_mailbox(m);
  bind_bulk(m);
  bind_payloads(m);
}

}  // namespace capy::binding
