"""Two ranks on the CPU."""

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from capyflash.comm.group import Group, Reduction
from capyflash.errors import EngineError
from capyflash.ops.norm import add_norm

# In effect no timeout, which would also fire for a slow or paused rank. The heartbeat finds stalls.
_TIMEOUT = timedelta(days=20)


def _stop_preempting() -> None:
    """Gloo's socket thread inherits this. If it can displace a rank, decoding is far slower."""
    with suppress(OSError):  # Some sandboxes have one policy, which costs only speed.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


class GlooGroup(Group):
    """Holds its own process group, so the caller's use of `torch.distributed` is untouched."""

    transport = "gloo"
    ranks = 2

    def __init__(self, rank: int, folder: Path):
        backend: Any = dist.ProcessGroupGloo  # its stubs are incomplete
        options = backend._Options()
        with ThreadPoolExecutor(1, initializer=_stop_preempting) as starter:
            device = starter.submit(backend.create_device, hostname="127.0.0.1")
        options._devices = [device.result()]
        options._timeout = _TIMEOUT
        store = dist.FileStore(str(folder / "gloo"), 2)
        self._group = backend(store, rank, 2, options)
        self._rank = rank

    def all_reduce(self, parts: Tensor) -> Reduction:
        return functools.partial(add_norm, self.gather(parts).flatten(0, 1))

    def gather(self, x: Tensor) -> Tensor:
        other = self.swap(x)()
        return torch.stack((other, x) if self._rank else (x, other))

    def swap(self, x: Tensor) -> Callable[[], Tensor]:
        # One message each way, on this thread: a collective costs several and a thread hop.
        x, peer = x.contiguous(), 1 - self._rank
        other = torch.empty_like(x)
        try:
            for work in (self._group.recv([other], peer, 0), self._group.send([x], peer, 0)):
                work.wait()
        except RuntimeError as error:
            raise EngineError(f"rank {peer} stopped answering") from error
        return lambda: other

    def close(self) -> None:
        del self._group
