"""Two GPUs that each write to an outbox, which is the other's inbox; `routes.py` places the boxes.

A small exchange is one kernel that writes its share and polls for the other's; see
`csrc/comm/mailbox.cu`. A large one goes by the copy engines; see `bulk.py`.
"""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from capyflash.comm.bulk import BulkChannel
from capyflash.comm.group import Group, Reduction
from capyflash.comm.routes import HostMemory as HostMemory
from capyflash.comm.routes import Route
from capyflash.device.extension import native, stream
from capyflash.errors import EngineError
from capyflash.ops.batch import MAX_ROUND_TOKENS
from capyflash.ops.norm import Norm, add_norm
from capyflash.ops.sampling import CANDIDATES
from capyflash.ops.tiles import new_activations

PATIENCE_SECONDS = 30.0


class MailboxGroup(Group):
    ranks = 2
    overlaps = True

    def __init__(self, rank: int, route: Route, looped_back: bool = False):
        """`looped_back` reads the rank's own share as the other's, to check its kernels."""
        self.transport = route.transport
        self._rank, self._peer, self._route = rank, rank if looped_back else 1 - rank, route
        self._uses = torch.zeros(native.MAILBOX_COUNTERS, dtype=torch.int32, device="cuda")
        # A rank's page of signals is pairs of words. The first pair is for its kernels, and the
        # others for the copy engines. The second word of a pair ends the waits for it.
        pages = route.host.view(torch.int32).view(2, -1, 2)
        self._gave_up = pages[:, : 1 + BulkChannel.signals(), 1].numpy()
        # These are read between two rounds, where even a call to NumPy would show.
        self._kernels_gave_up = self._gave_up[:, 0].data
        self._bulk = BulkChannel(route, rank, self._peer)
        self.set_patience(PATIENCE_SECONDS)

    def set_patience(self, seconds: float) -> None:
        """How long kernels launched from now on wait. Only `abort` ends a copy engine's wait."""
        self._handle = native.Mailbox(
            outbox=self._route.box(self._rank),
            inbox=self._route.box(self._peer),
            inbox_on_host=self._route.inbox is None,
            gave_up=self._route.signals(self._rank) + 4,
            uses=self._uses,
            rank=self._rank,
            width=self._route.width,
            patience_ns=int(seconds * 1e9),
        )

    def all_reduce(self, parts: Tensor) -> Reduction:
        if parts.shape[1] <= MAX_ROUND_TOKENS:
            return functools.partial(self._fused, parts)
        receive = self.swap(parts)
        return lambda residual, norm: add_norm(parts, residual, norm, peer=receive())

    def gather(self, x: Tensor) -> Tensor:
        out = x.new_empty(2, *x.shape)
        if x.dtype == torch.int64:
            native.gather_candidates(mailbox=self._handle, candidates=x, out=out, stream=stream())
            return out
        out[self._rank] = x
        size = self._route.bulk_bytes // x.itemsize
        own, other = (out[rank].view(-1).split(size) for rank in (self._rank, 1 - self._rank))
        for sent, received in zip(own, other, strict=True):
            received.copy_(self.swap(sent)())
        return out

    def swap(self, x: Tensor) -> Callable[[], Tensor]:
        return self._bulk.swap(x)

    def _broadcast(self, x: Tensor) -> Tensor:
        # The copy engines cannot serve a graph, so each value travels as a candidate's logit would.
        words = x.view(torch.int32).flatten().long() << 32
        first = self.gather(F.pad(words, (0, -len(words) % CANDIDATES)))[0]
        return (first[: len(words)] >> 32).int().view(x.dtype).view(x.shape)

    def check(self) -> None:
        if any(self._kernels_gave_up):
            flag = "--no-tp-mailbox" if self._route.inbox is None else "--no-tp-peer-access"
            raise EngineError(f"the other rank stopped answering in the mailbox; try {flag}")

    def abort(self) -> None:
        # `check` reads the first column, which must be set before any wait ends.
        self._gave_up[:, 0] = 1
        self._gave_up[:] = 1

    def close(self) -> None:
        self.abort()
        torch.cuda.current_stream().synchronize()
        self._bulk.synchronize()
        self._route.close()

    def _fused(self, parts: Tensor, residual: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
        _, tokens, width = parts.shape
        total = parts.new_empty((tokens, width), dtype=torch.float32)
        normed = new_activations(parts, tokens, width, norm.tiled)
        native.exchange_add_norm(
            mailbox=self._handle,
            parts=parts,
            residual=residual,
            gain=norm.gain,
            eps=norm.eps,
            total=total,
            normed=normed,
            stream=stream(),
        )
        return total, normed
