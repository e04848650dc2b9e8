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
    """The value is also the exit code with which rank 1 reports the stall."""

    SILENCE = 3
    """The other rank has not run."""
    HANG = 4
    """Both run, but something that they do together has not ended."""


@dataclass
class _TimeLimit:
    seconds: float


class Heartbeat:
    """One rank's end of a socket pair, on which both beat at least once a second.

    Time is counted in this rank's own beats, not read from a clock. So a pause of both ranks,
    from Ctrl-Z or a suspended machine, counts as one beat however long it lasts.
    """

    def __init__(self, beats: socket.socket, other_pid: int, timeout: float):
        beats.setblocking(False)
        self._socket, self._timeout = beats, timeout
        self._stat = Path(f"/proc/{other_pid}/stat")
        self._counters: list[bytes] = []
        self._time_limit: _TimeLimit | None = None

    def watch(self, sentinel: int | None = None) -> Stall | None:
        """Beats until there is a stall, or until the other's `sentinel` says that it has ended."""
        most_missed = max(_FEWEST_BEATS, math.ceil(self._timeout))
        period, missed = self._timeout / most_missed, 0
        sentinels = [] if sentinel is None else [sentinel]
        while not multiprocessing.connection.wait(sentinels, period):
            heard, worked = self._exchange_beats(), self._other_has_worked()
            missed = 0 if heard or worked else missed + 1
            if missed == most_missed:
                return Stall.SILENCE
            if limit := self._time_limit:
                limit.seconds -= period
                # One period is added, since the block began partway through one. If beats are
                # being missed as well, the stall is left to be reported as silence.
                if limit.seconds < -period and not missed:
                    return Stall.HANG
        return None

    @contextmanager
    def limit(self, seconds: float) -> Iterator[None]:
        """Reports a stall if the `with` block lasts longer than `seconds`."""
        self._time_limit = _TimeLimit(seconds)
        try:
            yield
        finally:
            self._time_limit = None

    def _exchange_beats(self) -> bool:
        with suppress(OSError):  # The other is not reading, or has just ended.
            self._socket.send(b".", socket.MSG_NOSIGNAL)
        try:
            return bool(self._socket.recv(4096))
        except OSError:
            return False

    def _other_has_worked(self) -> bool:
        """A rank cannot beat while it starts, or while a long call holds its interpreter lock."""
        try:
            state, *fields = self._stat.read_bytes().rpartition(b")")[2].split()
        except (OSError, ValueError):
            return False
        before, self._counters = self._counters, fields[6:12]  # page faults and CPU time
        return state == b"R" or self._counters != before
