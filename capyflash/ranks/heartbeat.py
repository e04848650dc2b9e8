"""How each rank notices that the other has stalled, whatever either is doing."""

import math
import multiprocessing.connection
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path

_FEWEST_BEATS = 4


class Stall(IntEnum):
    """Also the exit code with which rank 1 reports one."""

    SILENCE = 3
    """The other rank has not run."""
    HANG = 4
    """Both run, but something that they do together has not ended."""


@dataclass
class _Allowance:
    seconds: float


class Heartbeat:
    """One rank's end of a socket pair, on which both beat at least once a second.

    Time is counted in this rank's own beats, not read from a clock. So a pause of both ranks,
    from Ctrl-Z or a suspended machine, counts as one beat however long it lasts.
    """

    def __init__(self, line: socket.socket, other_pid: int, timeout: float):
        line.setblocking(False)
        self._line, self._timeout = line, timeout
        self._stat = Path(f"/proc/{other_pid}/stat")
        self._effort: list[bytes] = []
        self._allowance: _Allowance | None = None

    def watch(self, sentinel: int) -> Stall | None:
        """Beats until there is a stall, or until the other's `sentinel` says that it has ended."""
        patience = max(_FEWEST_BEATS, math.ceil(self._timeout))
        period, missed = self._timeout / patience, 0
        while not multiprocessing.connection.wait([sentinel], period):
            heard, worked = self._exchange_beats(), self._other_has_worked()
            missed = 0 if heard or worked else missed + 1
            if missed == patience:
                return Stall.SILENCE
            if allowance := self._allowance:
                allowance.seconds -= period
                # The first beat was only partly the block's. And silence is the better diagnosis.
                if allowance.seconds < -period and not missed:
                    return Stall.HANG
        return None

    @contextmanager
    def limit(self, seconds: float) -> Iterator[None]:
        """Makes it a stall if the block lasts longer."""
        self._allowance = _Allowance(seconds)
        try:
            yield
        finally:
            self._allowance = None

    def _exchange_beats(self) -> bool:
        with suppress(OSError):  # The other is not reading, or has just ended.
            self._line.send(b".", socket.MSG_NOSIGNAL)
        try:
            return bool(self._line.recv(4096))
        except OSError:
            return False

    def _other_has_worked(self) -> bool:
        """A rank cannot beat while it starts, or while a long call holds its interpreter lock."""
        try:
            state, *fields = self._stat.read_bytes().rpartition(b")")[2].split()
        except (OSError, ValueError):
            return False
        before, self._effort = self._effort, fields[6:12]  # page faults and CPU time
        return state == b"R" or self._effort != before
