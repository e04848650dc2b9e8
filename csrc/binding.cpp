// capyflash._C. Only `capyflash.ops` and `capyflash.comm` call it; they keep every tensor alive.
#include <pybind11/stl.h>

#include "attention/attention.h"
#include "casters.h"
#include "comm/mailbox.h"
#include "common/device.h"
#include "delta_net/delta_net.h"
#include "experts/experts.h"
#include "gguf/gguf.h"
#include "linear/linear.h"
#include "norm/norm.h"
#include "rounding/rounding.h"
#include "sampling/sampling.h"

namespace capy {
namespace {

Weight make_weight(const std::vector<std::tuple<int, int, Ptr<const u8>>>& segments,
                   Ptr<const float> factors, int outputs, int inputs) {
  require(segments.size() <= Weight::kMostSegments, "a weight has too many segments");
  Weight weight{{}, 0, factors, outputs, inputs};
  int first_tile = 0;
  for (const auto& [format, tiles, data] : segments) {
    weight.segments[weight.segment_count++] = {Format(format), first_tile, tiles, data};
    first_tile += tiles;
  }
  return weight;
}

KvCache make_cache(Rows<u8> memory, Rows<const int> table, int ring_pages, int heads, int head_dim,
                   int key, int value, bool rotate_values, int key_bytes, int tile_bytes) {
  return {memory,     table,        ring_pages,    heads,     head_dim,
          Codec(key), Codec(value), rotate_values, key_bytes, tile_bytes};
}

}  // namespace

PYBIND11_MODULE(_C, m) {
  using Floats = Ptr<const float>;
  py::class_<Weight>(m, "Weight").def(py::init(&make_weight));
  py::class_<gguf::Weight>(m, "GgufWeight").def(py::init<Weight, bool>());
  py::class_<KvCache>(m, "KvCache").def(py::init(&make_cache));
  py::class_<DeltaRule>(m, "DeltaRule")
      .def(py::init<int, int, int, Ptr<const bf16>, Floats, Floats, Floats, Floats, float>());
  py::class_<DeltaState>(m, "DeltaState")
      .def(py::init<Rows<u8>, bool, Rows<bf16>, int, Rows<float>>());
  py::class_<Draws>(m, "Draws")
      .def(py::init<Rows<const float>, Rows<const int>, Ptr<const Span>, int, Rows<int>, int,
                    int>());
  py::class_<Routing>(m, "Routing")
      .def(py::init<int, int, int, int, int, Ptr<int>, Ptr<float>, Ptr<int>, Ptr<int>>());
  py::class_<Fp4Rows>(m, "Fp4Rows").def(py::init<Ptr<u8>, Ptr<u8>, Ptr<float>, int, int>());
  py::class_<Mailbox>(m, "Mailbox").def(py::init<uintptr_t, uintptr_t, Ptr<u32>, int, int, u64>());
  py::class_<BulkExchange>(m, "BulkExchange")
      .def(py::init<Ptr<u8>, Ptr<const u8>, size_t, Stream, Stream>())
      .def("start", &BulkExchange::start)
      .def("finish", &BulkExchange::finish);
  m.attr("MAILBOX_COUNTERS") = kMailboxCounters;

  m.def("bind_device", &bind_device);
  m.def("set_device_flags", &set_device_flags);
  m.def("pin", &pin);
  m.def("unpin", &unpin);
  m.def("allocate_pinned", &allocate_pinned, py::call_guard<py::gil_scoped_release>());
  m.def("free_pinned", &free_pinned);
  m.def("read_all", &read_all);

  m.def("gemm", &gemm).def("gemm", &gguf::gemm);
  m.def("expand", &expand).def("expand", &gguf::expand);
  m.def("expand_fp8", &expand_fp8).def("expand_fp8", &gguf::expand_fp8);
  m.def("quantise_rows", &quantise_rows);
  m.def("quantise_fp4", &quantise_fp4);
  m.def("repack_fp4", &repack_fp4);
  m.def("apply_factors", &apply_factors);
  m.def("embed", &embed).def("embed", &gguf::embed);
  m.def("swiglu", &swiglu);
  m.def("route", &route);
  m.def("experts_swiglu", &experts_swiglu);
  m.def("experts_down", &experts_down);
  m.def("add_norm", &add_norm);
  m.def("sum_parts", &sum_parts);
  m.def("block_convolution", &block_convolution);
  m.def("join_normed", &join_normed);
  m.def("last_rows", &last_rows);
  m.def("to_slots", &to_slots);
  m.def("store_kv", &store_kv);
  m.def("attend", &attend);
  m.def("delta_round", &delta_round);
  m.def("delta_prefill_bytes", &delta_prefill_bytes);
  m.def("delta_prefill", &delta_prefill);
  m.def("count_outputs", &count_outputs);
  m.def("top_candidates", &top_candidates);
  m.def("pick", &pick);
  m.def("select_drafts", &select_drafts);

  m.def("pack_payload", &pack_payload);
  m.def("add_payloads", &add_payloads);
  m.def("mailbox_bytes", &mailbox_bytes);
  m.def("exchange_add_norm", &exchange_add_norm);
  m.def("gather_candidates", &gather_candidates);
}

}  // namespace capy
