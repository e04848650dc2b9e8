"""Runs checks in a process that can be thrown away, since a kernel may crash it or hang."""

import multiprocessing
import os
import signal
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection

from capyflash.doctor.finding import Check, Finding
from capyflash.ranks.spawn import spawn

DEADLINE_SECONDS = 180.0
_EXIT_SECONDS = 10
_LEAVING_SECONDS = 2


def isolated(checks: Iterable[Check], deadline: float = DEADLINE_SECONDS) -> Iterator[Finding]:
    """A finding for each, in order. They share a process until one of them spoils it."""
    left = deque(checks)
    while left:
        ours, theirs = multiprocessing.Pipe()
        child = spawn(_obey, theirs, name="capyflash-check")
        theirs.close()
        try:
            usable = True
            while left and usable:
                check, usable = left.popleft(), False
                try:
                    ours.send(check)
                    if ours.poll(deadline):
                        finding, usable = ours.recv()
                    else:
                        finding = check.failed(f"no answer in {deadline:g} s")
                except (EOFError, ConnectionError):
                    child.join(_EXIT_SECONDS)
                    finding = check.failed(f"its process {_fate(child.exitcode)}")
                yield finding
        finally:
            ours.close()
            child.end(min(deadline, _LEAVING_SECONDS))
            child.join(_EXIT_SECONDS)  # One that is stuck in the driver cannot be killed.


def _obey(parent: Connection) -> None:
    os.dup2(2, 1)  # Libraries print, and stdout is the report's.
    with suppress(EOFError, ConnectionError):
        while True:
            finding = parent.recv().run()
            parent.send((finding, _cuda_is_usable()))
    os._exit(0)  # The interpreter's teardown is slow.


def _cuda_is_usable() -> bool:
    """Waits for the card's work. After a kernel's fault, every call in that process fails."""
    torch = sys.modules.get("torch")
    try:
        if torch and torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return False
    return True


def _fate(code: int | None) -> str:
    if code is not None and code < 0:
        return f"died of {signal.Signals(-code).name}"
    return f"exited with status {code}"
