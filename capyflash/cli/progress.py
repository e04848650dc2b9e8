"""How far a long job has come: a bar on a terminal, and elsewhere a log line for each tenth."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress

log = logging.getLogger(__name__)


@contextmanager
def progress(what: str, total: int) -> Iterator[Callable[[int], None]]:
    """Gives a function that hears each amount done. Any one thread may call it."""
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
