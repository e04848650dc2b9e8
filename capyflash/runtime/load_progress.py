"""How far the weights have been read: as log lines, or to whoever draws a progress bar."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

log = logging.getLogger(__name__)

Reporter = Callable[[float], None]
"""Hears the fraction of the weights that has been read. The last call is with 1."""

_LOG_SECONDS = 3.0
_redirected: ContextVar[Reporter | None] = ContextVar("load_progress", default=None)


@contextmanager
def reporting_loads_to(reporter: Reporter) -> Iterator[None]:
    """Applies, like a redirected stream, to every engine that this thread starts in the block."""
    token = _redirected.set(reporter)
    try:
        yield
    finally:
        _redirected.reset(token)


def load_reporter() -> Reporter:
    """For one load. Unless it has been redirected, it logs a line every few seconds."""
    due = time.monotonic() + _LOG_SECONDS

    def log_line(done: float) -> None:
        nonlocal due
        if time.monotonic() > due:
            log.info("read %.0f%% of the weights", 100 * done)
            due = time.monotonic() + _LOG_SECONDS

    return _redirected.get() or log_line
