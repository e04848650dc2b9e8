"""Long jobs: how far they have come, and how they are stopped."""

import logging
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress

log = logging.getLogger(__name__)


@contextmanager
def progress(what: str, total: int) -> Iterator[Callable[[int], None]]:
    """A bar on a terminal, else a log line for each tenth. Call it with each amount done."""
    if sys.stderr.isatty() and log.isEnabledFor(logging.INFO):
        with Progress(console=Console(stderr=True), transient=True) as bar:
            task = bar.add_task(what, total=total)
            yield lambda amount: bar.advance(task, amount)
        return
    done = 0

    def advance(amount: int) -> None:
        nonlocal done
        done += amount
        if 10 * done // total > 10 * (done - amount) // total:
            log.info("%s: %d%%", what, 100 * done // total)

    yield advance


@contextmanager
def stopping_cleanly() -> Iterator[None]:
    """SIGTERM and SIGHUP unwind the job as Ctrl-C does, so that it can clear up after itself."""
    heeded = [s for s in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(s) == signal.SIG_DFL]
    for number in heeded:
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        for number in heeded:
            signal.signal(number, signal.SIG_DFL)
