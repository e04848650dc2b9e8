"""Long work with files, cut into slices that the engine's thread runs between its steps.

A job is a generator that yields after each slice. It may use the caches and the ranks, since no
step is sent meanwhile. Whatever could wait for a disk, it hands to a `FileThread`.
"""

import logging
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from enum import Enum, auto
from queue import SimpleQueue
from typing import Any, TypeVar

from capyflash.errors import CapyflashError, EngineError

log = logging.getLogger(__name__)

T = TypeVar("T")

_MOST_CREDIT_SECONDS = 0.05
"""After a long step, a job may still hold up the next one for only this long and one slice."""


class Slice(Enum):
    WORKED = auto()
    WAITING = auto()
    """The job needs another thread to finish first, so running it again at once is no use."""


Job = Generator[Slice, None, T]


def result_of(future: Future[T]) -> Job[T]:
    while not future.done():
        yield Slice.WAITING
    return future.result()


def batches(items: Sequence[T], size: int) -> Iterator[Sequence[T]]:
    return (items[start : start + size] for start in range(0, len(items), size))


class FileThread:
    """Runs calls in order. Unlike an executor, it still works inside an exit handler."""

    def __init__(self) -> None:
        self._calls = SimpleQueue[tuple[Future[Any], Callable[..., Any], tuple[Any, ...]] | None]()
        threading.Thread(target=self._run_calls, name="capyflash-files", daemon=True).start()

    def submit(self, function: Callable[..., T], *args: Any) -> Future[T]:
        future: Future[T] = Future()
        self._calls.put((future, function, args))
        return future

    def run(self, function: Callable[..., T], *args: Any) -> Job[T]:
        return result_of(self.submit(function, *args))

    def close(self) -> None:
        self._calls.put(None)

    def _run_calls(self) -> None:
        while call := self._calls.get():
            future, function, args = call
            try:
                future.set_result(function(*args))
            except Exception as error:
                future.set_exception(error)


@dataclass(eq=False)
class _Running:
    job: Job[Any]
    share: float
    result: Future[Any]
    credit: float = 0.0
    """Seconds that it may still take. A long slice makes this negative."""


class Jobs:
    """The jobs under way. Only the engine's thread may use it."""

    def __init__(self) -> None:
        self._running: list[_Running] = []
        self._threads: list[FileThread] = []

    @property
    def pending(self) -> bool:
        return bool(self._running)

    def new_thread(self) -> FileThread:
        self._threads.append(FileThread())
        return self._threads[-1]

    def start(self, job: Job[T], share: float = 1.0) -> Future[T]:
        """While requests run, the job gets `share` seconds for each second of their steps."""
        self._running.append(_Running(job, share, Future()))
        return self._running[-1].result

    def run_shares(self, step_seconds: float) -> None:
        """Gives each job its share of a step that has just run."""
        for running in [*self._running]:
            earned = running.credit + running.share * step_seconds
            running.credit, worked = min(earned, _MOST_CREDIT_SECONDS), True
            while worked and running.credit > 0 and not running.result.done():
                started = time.perf_counter()
                worked = self._run_slice(running)
                running.credit -= time.perf_counter() - started

    def run_slices(self) -> bool:
        """Runs one slice of each job. Returns False if they were all waiting."""
        worked = [self._run_slice(running) for running in [*self._running]]
        return any(worked)

    def close(self, error: CapyflashError) -> None:
        """Abandons the jobs. Their `finally` clauses run, and so must not use the ranks."""
        while self._running:
            running = self._running.pop()
            running.job.close()
            running.result.set_exception(error)
        for thread in self._threads:
            thread.close()

    def _run_slice(self, running: _Running) -> bool:
        try:
            return next(running.job) is Slice.WORKED
        except StopIteration as end:
            running.result.set_result(end.value)
        except Exception as error:
            running.result.set_exception(error)
            if isinstance(error, EngineError):
                raise
            if not isinstance(error, CapyflashError):
                log.exception("work on a stored chat failed")
        finally:
            if running.result.done():
                self._running.remove(running)
        return True
