"""Standard streams that cannot stop the program, whether they are closed or nobody reads them."""

import atexit
import io
import os
import select
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TextIO

BACKLOG_BYTES = 2**20
_WRITE_SECONDS = 0.05
_EXIT_SECONDS = 0.5


def open_missing_streams() -> None:
    """Points each closed standard stream at /dev/null.

    Otherwise the next socket or file to be opened would take its number, and receive the log.
    """
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode, errors="backslashreplace"))  # noqa: SIM115


class BackgroundStream(io.RawIOBase):
    """Writes to a descriptor from a thread of its own.

    A write normally returns when its bytes are out, so that a crash loses none. Once the reader
    falls behind, writes return at once. Past `BACKLOG_BYTES` they are dropped, and `gap_notice`,
    with the number of lines for its `%d`, marks the place. `on_error` hears why a write failed.
    """

    def __init__(
        self,
        descriptor: int,
        gap_notice: bytes,
        on_error: Callable[[OSError], None] = lambda error: None,
    ) -> None:
        self._descriptor, self._gap_notice, self._on_error = descriptor, gap_notice, on_error
        self._backlog = bytearray()
        self._dropped_lines = 0
        self._changed = threading.Condition()
        threading.Thread(target=self._write_out, name="capyflash-log", daemon=True).start()

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def isatty(self) -> bool:
        return os.isatty(self._descriptor)

    def write(self, data: Any) -> int:
        with self._changed:
            behind = bool(self._backlog)
            if self._dropped_lines or len(self._backlog) > BACKLOG_BYTES:
                self._dropped_lines += bytes(data).count(b"\n")
            else:
                self._backlog += data
                self._changed.notify_all()
            if not behind:
                self.drain(_WRITE_SECONDS)
        return len(data)

    def drain(self, seconds: float = _EXIT_SECONDS) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._backlog, seconds)

    def _write_out(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._backlog)
                data = bytes(self._backlog)
            written = self._write_some(data)
            with self._changed:
                del self._backlog[:written]
                if self._dropped_lines and not self._backlog:
                    self._backlog += self._gap_notice % self._dropped_lines
                    self._dropped_lines = 0
                self._changed.notify_all()

    def _write_some(self, data: bytes) -> int:
        try:
            return os.write(self._descriptor, data)
        except BlockingIOError:  # Whoever shares the descriptor has made it non-blocking.
            poller = select.poll()
            poller.register(self._descriptor, select.POLLOUT)
            poller.poll()
            return 0
        except OSError as error:
            self._on_error(error)
            return len(data)


def unblock_stderr() -> TextIO:
    """Replaces `sys.stderr` with a stream that never blocks for long, and returns it."""
    raw = BackgroundStream(2, b"(%d lines of the log were dropped, since nothing was reading it)\n")
    atexit.register(raw.drain)
    sys.stderr = io.TextIOWrapper(raw, sys.stderr.encoding, "backslashreplace", line_buffering=True)
    return sys.stderr


def drain_stderr() -> None:
    """Call this before `os._exit`, which skips the exit handlers."""
    with suppress(OSError):
        sys.stderr.flush()
    if isinstance(raw := getattr(sys.stderr, "buffer", None), BackgroundStream):
        raw.drain()
