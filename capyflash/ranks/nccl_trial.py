"""Tries NCCL in processes that can be killed: on consumer cards its first collective may hang."""

import multiprocessing
import os
import threading
import time
from collections.abc import Callable
from contextlib import closing
from multiprocessing.connection import Connection
from pathlib import Path

import torch

from capyflash.comm.nccl import NcclGroup
from capyflash.comm.probe import probe
from capyflash.errors import EngineError
from capyflash.ranks.spawn import spawn

NCCL_START_SECONDS = 45.0
_LEAVING_SECONDS = 1.0
_PROBE_WIDTH = 4096


def nccl_works(
    devices: list[torch.device],
    rendezvous: Path,
    peer_access: bool,
    check: Callable[[], None] = lambda: None,
) -> bool:
    """`check` is called while the trial runs, and ends it by raising."""
    indices = [device.index for device in devices]
    watched, called_off = multiprocessing.Pipe(duplex=False)
    with watched:
        trials = [spawn(_trial, rank, indices, rendezvous, peer_access, watched) for rank in (0, 1)]
    deadline = time.monotonic() + NCCL_START_SECONDS
    try:
        while time.monotonic() < deadline:
            codes = {trial.exitcode for trial in trials}
            if codes - {0, None} or None not in codes:
                return codes == {0}
            check()
            time.sleep(0.02)
        return False
    finally:
        called_off.close()
        for trial in trials:
            trial.end(_LEAVING_SECONDS)
            trial.join()


def _trial(
    rank: int, indices: list[int], rendezvous: Path, peer_access: bool, called_off: Connection
) -> None:
    torch.cuda.set_device(indices[rank])
    try:
        with closing(NcclGroup(rank, rendezvous, indices[0] == indices[1], peer_access)) as group:
            threading.Thread(target=_abort_at, args=(called_off, group), daemon=True).start()
            probe(group, rank, _PROBE_WIDTH, (1, 1024))
            time.sleep(0.2)  # A rank that left at once could take the other's last message with it.
    except EngineError:
        os._exit(1)
    os._exit(0)


def _abort_at(called_off: Connection, group: NcclGroup) -> None:
    """Releases a collective that hangs, so that its process need not be killed in a kernel."""
    called_off.poll(None)
    group.abort()
