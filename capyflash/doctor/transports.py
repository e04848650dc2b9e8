"""Checks and times one transport between two processes, with the 27B's width."""

import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Literal, NamedTuple

import torch

from capyflash.comm.connect import open_mailbox
from capyflash.comm.gloo import GlooGroup
from capyflash.comm.group import Group
from capyflash.comm.nccl import NcclGroup
from capyflash.comm.probe import probe
from capyflash.device.devices import Device
from capyflash.device.extension import activation_dtype
from capyflash.device.host_memory import shared_file
from capyflash.doctor.finding import Verdict
from capyflash.errors import EngineError
from capyflash.ops.batch import MAX_ROUND_TOKENS
from capyflash.ops.norm import Norm
from capyflash.ranks.spawn import spawn

_WIDTH = 5120
_CHUNK_TOKENS = 512
_EXCHANGES_A_STEP = 128
_CHUNKS = 8
_LEAVING_SECONDS = 10

Transport = Literal["peer-access", "mailbox", "nccl", "gloo"]


class _Meeting(NamedTuple):
    kind: Transport
    devices: list[torch.device]
    peer_access: bool
    folder: Path
    mailbox: str

    def join(self, rank: int) -> Group:
        if self.kind == "gloo":
            return GlooGroup(rank, self.folder)
        if self.kind == "nccl":
            same_device = self.devices[0] == self.devices[1]
            return NcclGroup(rank, self.folder / "nccl", same_device, self.peer_access)
        return open_mailbox(self.kind, self.mailbox, self.folder, rank, _WIDTH, _CHUNK_TOKENS)


def transport(kind: Transport, devices: list[torch.device], peer_access: bool = True) -> Verdict:
    """This process is rank 0. `peer_access` says whether NCCL may use it."""
    ours, theirs = multiprocessing.Pipe()
    with tempfile.TemporaryDirectory(prefix="capyflash-") as folder, shared_file() as mailbox:
        meeting = _Meeting(kind, devices, peer_access, Path(folder), mailbox)
        peer = spawn(_second_rank, theirs, meeting, name="capyflash-check")
        theirs.close()
        try:
            step, chunk = _measure(0, ours, meeting)
        except (EOFError, ConnectionError):
            raise EngineError("rank 1 died") from None
        finally:
            ours.close()  # Rank 1 may be waiting to meet this one.
            peer.end(_LEAVING_SECONDS)
            peer.join()
    speed = _CHUNK_TOKENS * _WIDTH * activation_dtype(devices[0]).itemsize / chunk / 1e9
    detail = f"right sums; {step * 1e6:.1f} µs for one token, {speed:.3g} GB/s in bulk"
    if devices[0].type == "cuda" and devices[0] == devices[1]:
        side_by_side = "CUDA_MPS_PIPE_DIRECTORY" in os.environ
        detail += "; on one card" if side_by_side else "; slow, as the ranks take turns on one card"
    return Verdict("ok", detail)


def _second_rank(first: Connection, meeting: _Meeting) -> None:
    try:
        _measure(1, first, meeting)
    except Exception as error:
        with suppress(ConnectionError):  # Rank 0 has failed too.
            first.send(f"rank 1: {error}")
    os._exit(0)  # The interpreter's teardown is slow.


def _measure(rank: int, other: Connection, meeting: _Meeting) -> tuple[float, float]:
    """Seconds an exchange, of one token and of a chunk."""

    def meet() -> None:
        other.send(None)
        if (failure := other.recv()) is not None:
            raise EngineError(failure)

    device = Device(meeting.devices[rank], len(meeting.devices), "spin")
    with device.bound():
        meet()
        with closing(meeting.join(rank)) as group:
            meet()
            sizes = (1, MAX_ROUND_TOKENS, _CHUNK_TOKENS)
            probe(group, rank, _WIDTH, sizes, device.torch)
            seconds = _seconds_an_exchange(group, device)
            probe(group, rank, _WIDTH, sizes, device.torch)  # This reports a wait that timed out.
            meet()
    return seconds


def _seconds_an_exchange(group: Group, device: Device) -> tuple[float, float]:
    step = _exchanges(group, device, 1, _EXCHANGES_A_STEP)
    replay = partial(device.replayer(graphs=True), "step", step)
    return (
        _time(replay, device) / _EXCHANGES_A_STEP,
        _time(_exchanges(group, device, _CHUNK_TOKENS, _CHUNKS), device) / _CHUNKS,
    )


def _exchanges(group: Group, device: Device, tokens: int, count: int) -> Callable[[], None]:
    norm = Norm(torch.ones(_WIDTH, device=device.torch), 1e-6)
    share = torch.ones(1, tokens, _WIDTH, dtype=activation_dtype(device.torch), device=device.torch)

    def run() -> None:
        for _ in range(count):
            group.all_reduce(share)(None, norm)

    return run


def _time(work: Callable[[], None], device: Device) -> float:
    """The second run's seconds; the first captures, and brings the ranks into step."""
    for _ in range(2):
        started = time.perf_counter()
        work()
        device.synchronize()
    return time.perf_counter() - started
