"""Long jobs: how far they have come, and how they are stopped."""

import logging
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

from rich.console import Console
from rich.progress import Progress

from capyflash.runtime.load_progress import reporting_loads_to

log = logging.getLogger(__name__)


class Bar:
    """A progress bar on stderr that appears with its first update, and leaves nothing behind."""

    def __init__(self, what: str) -> None:
        self._what = what
        self._shown: Progress | None = None

    def update(self, done: float, total: float) -> None:
        if done >= total or not draws_bars():
            self.close()
            return
        if self._shown is None:
            console = Console(stderr=True)
            self._shown = Progress(console=console, transient=True, redirect_stdout=False)
            self._shown.add_task(self._what, total=total, completed=int(done))
            self._shown.start()
        self._shown.update(self._shown.task_ids[0], completed=done)

    def close(self) -> None:
        if self._shown is not None:
            self._shown.stop()
            self._shown = None


def draws_bars() -> bool:
    return sys.stderr.isatty() and log.isEnabledFor(logging.INFO)


@contextmanager
def loading_bar() -> Iterator[None]:
    """On a terminal, engines that start in the block draw a bar instead of logging lines."""
    if not draws_bars():
        yield
        return
    with (
        closing(Bar("Loading the weights")) as bar,
        reporting_loads_to(lambda done: bar.update(done, 1)),
    ):
        yield


@contextmanager
def progress(what: str, total: int) -> Iterator[Callable[[int], None]]:
    """A bar on a terminal, else a log line for each tenth. Call it with each amount done."""
    bar, done = Bar(what), 0

    def advance(amount: int) -> None:
        nonlocal done
        done += amount
        if draws_bars():
            bar.update(done, total)
        elif 10 * done // total > 10 * (done - amount) // total:
            log.info("%s: %d%%", what, 100 * done // total)

    with closing(bar):
        bar.update(0, total)
        yield advance


@contextmanager
def stopping_cleanly() -> Iterator[None]:
    """SIGTERM and SIGHUP unwind the job as Ctrl-C does, so that it can clear up after itself."""
    signals = [s for s in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(s) == signal.SIG_DFL]
    for number in signals:
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        for number in signals:
            signal.signal(number, signal.SIG_DFL)
