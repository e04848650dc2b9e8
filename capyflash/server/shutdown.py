"""The server's exit, which comes on time even if one of its threads is stuck."""

import logging
import os
import signal
import socket
import threading
import time
from collections.abc import Callable
from typing import NoReturn

from capyflash.runtime.streams import drain_stderr

log = logging.getLogger(__name__)

ENGINE_DIED = 2
_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_ENGINE_FAILED = 0  # No signal has this number.
_GRACE_SECONDS = 3.0
_ERROR_REPLY_SECONDS = 1.0


class Shutdown:
    """A signal raises `KeyboardInterrupt` in the main thread, once. That, or the engine's failure,
    starts a countdown; if it runs out, `on_overdue` is called and the process exits as it is.
    """

    def __init__(self) -> None:
        self.signalled = False
        self.on_overdue: Callable[[], None] = lambda: None
        self._failed = False
        # A Python handler runs only once the main thread leaves native code, but the signal's
        # number reaches this socket at once.
        self._wakeup_reader, self._wakeup_writer = socket.socketpair()
        self._wakeup_writer.setblocking(False)
        signal.set_wakeup_fd(self._wakeup_writer.fileno())
        for number in _SIGNALS:
            signal.signal(number, self._interrupt)
        threading.Thread(target=self._count_down, name="capyflash-shutdown", daemon=True).start()

    def engine_failed(self) -> None:
        """Any thread may call it."""
        self._failed = self._failed or not self.signalled
        self._wakeup_writer.send(bytes([_ENGINE_FAILED]))

    def exit(self) -> NoReturn:
        """Skips the interpreter's teardown, which is slow, and unsafe beside a stuck thread."""
        drain_stderr()
        os._exit(ENGINE_DIED if self._failed else 0)

    def _interrupt(self, *_: object) -> None:
        if not (self.signalled or self._failed):
            self.signalled = True
            raise KeyboardInterrupt

    def _count_down(self) -> None:
        while self._wakeup_reader.recv(1)[0] not in (_ENGINE_FAILED, *_SIGNALS):
            pass
        time.sleep(_GRACE_SECONDS)
        self.on_overdue()
        time.sleep(_ERROR_REPLY_SECONDS)
        if self._failed:
            log.error("A rank has died or stalled; exiting without waiting for the engine")
        self.exit()
