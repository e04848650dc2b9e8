// The ops that carry data between two ranks.
#pragma once

#include "binding/tensor.h"
#include "comm/bulk.h"
#include "comm/mailbox.h"
#include "rounding/rounding.h"
#include "sampling/sampling.h"

namespace capy::binding {

inline void bind_mailbox(py::module_& m) {
  m.attr("MAILBOX_COUNTERS") = kMailboxCounters;
  bind(m, "mailbox_bytes", mailbox_bytes, "width");

  bind_class(
      m, "Mailbox",
      [](uintptr_t outbox, uintptr_t inbox, bool inbox_on_host, uintptr_t gave_up, Tensor uses,
         int rank, int width, u64 patience_ns) {
        const Ptr<u32> counters = uses.ptr<u32>({kMailboxCounters});
        return Mailbox{outbox, inbox, inbox_on_host, gave_up, counters, rank, width, patience_ns};
      },
      "outbox", "inbox", "inbox_on_host", "gave_up", "uses", "rank", "width", "patience_ns");

  bind(
      m, "exchange_add_norm",
      [](const Mailbox& mailbox, Tensor parts, OptionalTensor residual, Tensor gain, float eps,
         Tensor total, Tensor normed, Stream stream) {
        const Parts terms = parts.parts(kAny, mailbox.width);
        const Shape shape = {terms.tokens, terms.width};
        exchange_add_norm(mailbox, terms, residual.ptr<const float>(shape),
                          gain.ptr<const float>({terms.width}), eps, total.ptr<float>(shape),
                          normed.activations<bf16>(terms.tokens, terms.width), stream);
      },
      "mailbox", "parts", "residual", "gain", "eps", "total", "normed", "stream");

  bind(
      m, "gather_candidates",
      [](const Mailbox& mailbox, Tensor candidates, Tensor out, Stream stream) {
        const i64 rows = candidates.elements() / kCandidates;
        gather_candidates(mailbox, candidates.flat<const i64>(rows * kCandidates), rows,
                          out.flat<i64>(2 * rows * kCandidates), stream);
      },
      "mailbox", "candidates", "out", "stream");
}

inline void bind_bulk(py::module_& m) {
  m.attr("BULK_SIGNALS") = BulkExchange::kSignals;
  bind(m, "create_shareable", create_shareable, "size");
  bind(m, "map_shareable", map_shareable, "descriptor", "size");
  bind(m, "unmap_shareable", unmap_shareable, "address", "size");

  const auto start = [](BulkExchange& exchange, Tensor own, uintptr_t outbox, uintptr_t inbox,
                        OptionalTensor other, int pieces, Stream stream) {
    const size_t bytes = own.bytes();
    if (other) other.check(other.bytes() == bytes, "must be as large as own");
    const void* from = own.flat<const void>(kAny);
    void* to = other.flat<void>(kAny);
    // If the stream's queue is full this blocks, and another thread must be able to end the wait.
    const py::gil_scoped_release unlocked;
    exchange.start(static_cast<const u8*>(from), reinterpret_cast<u8*>(outbox),
                   reinterpret_cast<const u8*>(inbox), static_cast<u8*>(to), bytes, pieces, stream);
  };
  bind_class(
      m, "BulkExchange",
      [](uintptr_t own_signals, uintptr_t peer_signals, Stream sending, Stream receiving) {
        return new BulkExchange(own_signals, peer_signals, sending, receiving);
      },
      "own_signals", "peer_signals", "sending", "receiving")
      .def("start",
           with_names("start", +start, "self", "own", "outbox", "inbox", "other", "pieces",
                      "stream"),
           py::arg("own"), py::arg("outbox"), py::arg("inbox"), py::arg("other"), py::arg("pieces"),
           py::arg("stream"))
      .def("finish", &BulkExchange::finish, py::arg("stream"));
}

inline void bind_payloads(py::module_& m) {
  bind(
      m, "pack_payload",
      [](Tensor x, Tensor out, Stream stream) {
        const int groups = x.elements() / 16;
        pack_payload(x.flat<const bf16>(16 * i64(groups)), groups,
                     out.ptr<u8>({payload_bytes(groups)}), stream);
      },
      "x", "out", "stream");

  bind(
      m, "add_payloads",
      [](Tensor first, Tensor second, Tensor out, Stream stream) {
        const int groups = out.elements() / 16;
        const Shape shape = {payload_bytes(groups)};
        add_payloads(first.ptr<const u8>(shape), second.ptr<const u8>(shape), groups,
                     out.flat<bf16>(16 * i64(groups)), stream);
      },
      "first", "second", "out", "stream");
}

}  // namespace capy::binding
