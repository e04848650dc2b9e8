// The ops that carry data between two ranks.
#pragma once

#include "binding/tensor.h"
#include "comm/mailbox.h"
#include "rounding/rounding.h"
#include "sampling/sampling.h"

namespace capy::binding {

inline void bind_mailbox(py::module_& m) {
  m.attr("MAILBOX_COUNTERS") = kMailboxCounters;
  bind(m, "mailbox_bytes", mailbox_bytes, "width");

  bind_class(
      m, "Mailbox",
      [](uintptr_t own, uintptr_t peer, Tensor uses, int rank, int width, u64 patience_ns) {
        return Mailbox{own, peer, uses.ptr<u32>({kMailboxCounters}), rank, width, patience_ns};
      },
      "own", "peer", "uses", "rank", "width", "patience_ns");

  bind(
      m, "exchange_add_norm",
      [](const Mailbox& mailbox, Tensor parts, OptionalTensor residual, Tensor gain, float eps,
         Tensor total, Tensor normed, Stream stream) {
        const Parts terms = parts.parts(kAny, mailbox.width);
        const Shape shape = {terms.tokens, terms.width};
        exchange_add_norm(mailbox, terms, residual.ptr<const float>(shape),
                          gain.ptr<const float>({terms.width}), eps, total.ptr<float>(shape),
                          normed.ptr<bf16>(shape), stream);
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

  const auto start = [](BulkExchange& exchange, const Mailbox& mailbox, u32 number, Tensor own,
                        Tensor other, Stream stream) {
    other.check(other.bytes() == own.bytes(), "must be as large as own");
    exchange.start(mailbox, number, own.flat<const void>(kAny), other.flat<void>(kAny), own.bytes(),
                   stream);
  };
  bind_class(
      m, "BulkExchange",
      [](Tensor outbox, Tensor inbox, Stream sending, Stream receiving) {
        const i64 bytes = outbox.size(0);
        return new BulkExchange(outbox.ptr<u8>({bytes}), inbox.ptr<const u8>({bytes}), bytes,
                                sending, receiving);
      },
      "outbox", "inbox", "sending", "receiving")
      .def("start",
           with_names("start", +start, "self", "mailbox", "number", "own", "other", "stream"),
           py::arg("mailbox"), py::arg("number"), py::arg("own"), py::arg("other"),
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
