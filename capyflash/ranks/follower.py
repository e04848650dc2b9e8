"""Rank 1's main. It blocks in `recv` when idle, and ends when it fails or is told to leave."""

import io
import itertools
import os
import signal
import socket
import threading
import traceback
from collections.abc import Iterator
from contextlib import suppress
from typing import NoReturn

import msgspec
import zmq

from capyflash.errors import CapyflashError
from capyflash.ranks.heartbeat import Heartbeat
from capyflash.ranks.shortcut import Shortcut
from capyflash.runtime import messages as m
from capyflash.runtime.settings import Settings
from capyflash.runtime.streams import drain_stderr

FAILURE_REPORT_MS = 200
"""How long the report of a failure may take to reach rank 0."""
_SPIN_SECONDS = 0.002


def follow(
    encoded_settings: bytes,
    devices: list[str],
    address: str,
    shortcut: io.FileIO,
    beats: socket.socket,
) -> None:
    settings = msgspec.msgpack.decode(encoded_settings, type=Settings)
    heartbeat = Heartbeat(beats, os.getppid(), settings.stall_timeout_seconds)
    threading.Thread(target=_watch, args=(heartbeat,), daemon=True).start()
    context = zmq.Context()
    control = context.socket(zmq.PAIR)
    control.linger = FAILURE_REPORT_MS
    control.setsockopt(zmq.IPC_FILTER_UID, os.geteuid())  # An abstract socket has no permissions.
    control.bind(address)
    try:
        _serve(control, Shortcut(shortcut), settings, devices, heartbeat)
    except Exception as error:
        if not isinstance(error, CapyflashError):
            traceback.print_exc()
        reason = str(error).partition("\n")[0]
        control.send(msgspec.msgpack.encode(m.Failed(type(error).__name__, reason)))
        control.close()
        context.term()
        _exit(1)
    _exit(0)


def _serve(
    control: "zmq.Socket[bytes]",
    shortcut: Shortcut,
    settings: Settings,
    devices: list[str],
    heartbeat: Heartbeat,
) -> None:
    # These imports take seconds, during which the heartbeat must already be running.
    import torch

    from capyflash.executor.assembly import open_model
    from capyflash.executor.worker import Worker

    messages = incoming(control, shortcut, spins=settings.cuda_sync == "spin")
    message = next(messages)
    checkpoint, _ = open_model(settings)
    worker = Worker(checkpoint, settings, 1, [torch.device(name) for name in devices])
    step_seconds = worker.device.step_limit(settings.stall_timeout_seconds)
    with worker.device.bound():
        try:
            while not isinstance(message, m.Leave):
                if isinstance(message, m.Query):
                    control.send(msgspec.msgpack.encode(worker.answer(message)))
                else:
                    with heartbeat.limit(step_seconds):
                        worker.runner.run(message)
                        if not isinstance(message, m.Prefill | m.Round):  # Their `Draw` follows.
                            worker.runner.wait()
                message = next(messages)
        finally:
            # Where processes share a card, one that exits in a kernel can fault the others.
            with suppress(RuntimeError):  # After a fault every call fails.
                worker.stop()


def incoming(
    control: "zmq.Socket[bytes]", shortcut: Shortcut, spins: bool
) -> Iterator[m.Step | m.Query | m.Leave]:
    """After a `Draw` the cards may wait for the next message, which usually comes in a moment."""
    decoder = msgspec.msgpack.Decoder(m.Step | m.Query | m.Leave)
    message = None
    for number in itertools.count(1):
        is_urgent = spins and isinstance(message, m.Draw)
        copy = shortcut.watch(number, _SPIN_SECONDS) if is_urgent else None
        yield (message := decoder.decode(copy or control.recv()))
        # The socket repeats it, unless rank 0 was interrupted between the two and is now leaving.
        if copy and (following := control.recv()) != copy:
            yield (message := decoder.decode(following))


def _watch(heartbeat: Heartbeat) -> None:
    _exit(heartbeat.watch() or 1)  # If rank 0 dies, the kernel kills this process.


def _exit(code: int) -> NoReturn:
    """Wakes rank 0 in case it is stopped, since only it can fail the open requests and exit."""
    try:
        drain_stderr()
        os.kill(os.getppid(), signal.SIGCONT)
    finally:
        os._exit(code)
