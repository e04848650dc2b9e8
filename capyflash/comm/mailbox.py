"""Two GPUs without peer access, joined by host memory that both have pinned.

Small exchanges are one kernel that writes its share and polls the other's; see
`csrc/comm/mailbox.cu`. Large ones go by the copy engines, on streams of their own.
"""

import functools
import mmap
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from capyflash.comm.group import Group, Reduction
from capyflash.device.extension import native, stream
from capyflash.errors import EngineError
from capyflash.ops.batch import MAX_ROUND_TOKENS
from capyflash.ops.norm import Norm, add_norm, norm_outputs
from capyflash.ops.sampling import CANDIDATES
from capyflash.sizes import round_up

PATIENCE_SECONDS = 30.0

# With two exchanges under way, the other rank's share of exchange n - 2 proves that it has read
# ours of n - 4. So four buffers need no acknowledgements.
_BULK_BUFFERS = 4


class HostMemory:
    """A file that both ranks map and pin: for each rank, a kernel area and bulk buffers."""

    def __init__(self, path: str, width: int, bulk_bytes: int):
        self.width = width
        self.kernel_bytes = _whole_pages(native.mailbox_bytes(width=width))
        self.bulk_bytes = _whole_pages(bulk_bytes)
        size = 2 * (self.kernel_bytes + _BULK_BUFFERS * self.bulk_bytes)
        with open(path, "r+b") as file:
            file.truncate(size)
            self._map = mmap.mmap(file.fileno(), size)
        self.bytes = torch.frombuffer(self._map, dtype=torch.uint8).view(2, -1)
        try:
            self.device_address = native.pin(host=self.bytes.data_ptr(), size=size)
        except RuntimeError as error:
            raise EngineError(f"cannot pin {size >> 20} MiB of host memory: {error}") from error

    def close(self) -> None:
        native.unpin(host=self.bytes.data_ptr())


class MailboxGroup(Group):
    transport = "mailbox"
    ranks = 2
    overlaps = True

    def __init__(self, rank: int, memory: HostMemory, looped_back: bool = False):
        """`looped_back` reads the rank's own share as the other's, to check its kernels."""
        peer = rank if looped_back else 1 - rank
        self._rank = rank
        self._memory = memory
        self._uses = torch.zeros(native.MAILBOX_COUNTERS, dtype=torch.int32, device="cuda")
        self._areas = [memory.device_address + r * memory.bytes.stride(0) for r in (rank, peer)]
        self._gave_up = memory.bytes[:, :4].view(torch.int32).numpy()
        bulk = memory.bytes[:, memory.kernel_bytes :].unflatten(1, (_BULK_BUFFERS, -1))
        sending, receiving = (torch.cuda.Stream(priority=-1).cuda_stream for _ in range(2))
        self._bulk = [
            native.BulkExchange(outbox=outbox, inbox=inbox, sending=sending, receiving=receiving)
            for outbox, inbox in zip(bulk[rank], bulk[peer], strict=True)
        ]
        self._bulk_exchanges = 0
        self.set_patience(PATIENCE_SECONDS)

    def set_patience(self, seconds: float) -> None:
        """How long kernels launched from now on wait for the other rank."""
        own, peer = self._areas
        self._handle = native.Mailbox(
            own=own,
            peer=peer,
            uses=self._uses,
            rank=self._rank,
            width=self._memory.width,
            patience_ns=int(seconds * 1e9),
        )

    def all_reduce(self, parts: Tensor) -> Reduction:
        if parts.shape[1] <= MAX_ROUND_TOKENS:
            return functools.partial(self._fused, parts)
        receive = self.swap(parts)
        return lambda residual, norm: add_norm(parts, residual, norm, peer=receive())

    def gather(self, x: Tensor) -> Tensor:
        if x.dtype == torch.int64:
            out = x.new_empty(2, *x.shape)
            native.gather_candidates(mailbox=self._handle, candidates=x, out=out, stream=stream())
            return out
        pieces = x.flatten().split(self._memory.bulk_bytes // x.itemsize)
        other = torch.cat([self.swap(piece)() for piece in pieces]).view_as(x)
        return torch.stack((other, x) if self._rank else (x, other))

    def _broadcast(self, x: Tensor) -> Tensor:
        if len(x) > MAX_ROUND_TOKENS:
            return super()._broadcast(x)
        # The copy engines cannot serve a graph, so each value travels as a candidate's logit would.
        words = x.view(torch.int32).flatten().long() << 32
        first = self.gather(F.pad(words, (0, -len(words) % CANDIDATES)))[0]
        return (first[: len(words)] >> 32).int().view(x.dtype).view(x.shape)

    def check(self) -> None:
        if self._gave_up.any():
            raise EngineError(
                "the other rank stopped answering in the mailbox; try --no-tp-mailbox"
            )

    def abort(self) -> None:
        self._gave_up[:] = 1

    def close(self) -> None:
        self._memory.close()

    def _fused(self, parts: Tensor, residual: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
        total, normed = norm_outputs(parts)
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

    def swap(self, x: Tensor) -> Callable[[], Tensor]:
        self._bulk_exchanges += 1
        number = self._bulk_exchanges % 2**32
        exchange, other = self._bulk[number % _BULK_BUFFERS], torch.empty_like(x)
        exchange.start(mailbox=self._handle, number=number, own=x, other=other, stream=stream())

        def receive(in_flight: Tensor = x) -> Tensor:
            exchange.finish(stream=stream())
            return other

        return receive


def _whole_pages(size: int) -> int:
    return round_up(size, mmap.PAGESIZE)
