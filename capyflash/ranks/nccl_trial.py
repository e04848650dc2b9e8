"""Tries NCCL in processes that can be killed: on consumer cards its first collective may hang."""

import os
import time
from collections.abc import Callable
from pathlib import Path

import torch

from capyflash.comm.nccl import NcclGroup
from capyflash.comm.probe import probe
from capyflash.errors import EngineError
from capyflash.ranks.spawn import spawn

NCCL_START_SECONDS = 45.0
_PROBE_WIDTH = 4096


def nccl_works(
    devices: list[torch.device],
    rendezvous: Path,
    peer_access: bool,
    check: Callable[[], None] = lambda: None,
) -> bool:
    """`check` is called while the trial runs, and ends it by raising."""
    indices = [device.index for device in devices]
    trials = [spawn(_trial, rank, indices, rendezvous, peer_access) for rank in range(2)]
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
        for trial in trials:
            trial.kill()
            trial.join()


def _trial(rank: int, indices: list[int], rendezvous: Path, peer_access: bool) -> None:
    torch.cuda.set_device(indices[rank])
    try:
        group = NcclGroup(rank, rendezvous, indices[0] == indices[1], peer_access)
        probe(group, rank, _PROBE_WIDTH, (1, 1024))
    except EngineError:
        os._exit(1)
    # A rank that left at once could take the other's last message with it.
    time.sleep(0.2)
    os._exit(0)
