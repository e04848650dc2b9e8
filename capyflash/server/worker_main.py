"""What runs inside a request worker, under limits on its processor time and memory.

For each request the server sends an `Order` and the body's chunks. The worker answers with one or
more `Phase`s, then the size of its result, and then the result: at once if it is small, and else if
the server says that it has room.
"""

import io
import os
import pickle
import resource
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from enum import Enum, auto
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from capyflash.errors import CapyflashError, EngineError, RequestError
from capyflash.frontend.fields import invalid
from capyflash.frontend.prepare import Frontend
from capyflash.frontend.task import Task
from capyflash.server.body import parse_body
from capyflash.server.failures import BugError
from capyflash.server.memory_budget import TRIM_AFTER_BYTES, trim_heap

FREE_RESULT_BYTES = 64 * 1024
"""A result up to this size is charged to no budget."""
GRAMMAR_CPU_SECONDS = 5
REQUEST_CPU_SECONDS = 30
MEDIA_CPU_SECONDS = 180
_WORKING_BYTES = 2 * 2**30
_BYTES_PER_TOKEN = 16
"""Besides its pickle, a prompt is held by its task, sequence, cache key and n-gram search."""


class Phase(Enum):
    """What the worker is doing, so that the server can tell what a crash means."""

    GENERAL = auto()
    GRAMMAR = auto()


@dataclass(frozen=True)
class Order:
    job: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    compressed: bool
    may_decode_media: bool


class HoldsMediaError(EngineError):
    """A small body holds media, which may occupy its worker for as long as a large body would."""


def too_complex() -> RequestError:
    return invalid("body", "takes too much time or memory to read", "request_too_complex")


def work(pipe: Connection) -> None:
    os.nice(5)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    with suppress(EOFError, ConnectionError):  # The server has gone.
        worker = _Worker(pipe)
        while True:
            worker.answer_one()


class _Worker:
    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe
        files, policy, self._settings = pipe.recv()
        self._frontend = Frontend(files, policy, self._grammar_deadline, self._media_deadline)
        self._may_decode_media = False
        sys.setrecursionlimit(sys.getrecursionlimit() + 3 * self._settings.max_request_json_depth)
        _limit_memory(_WORKING_BYTES + 10 * self._settings.max_request_bytes)
        pipe.send(Phase.GENERAL)

    def answer_one(self) -> None:
        order = self._pipe.recv()
        self._pipe.send(Phase.GENERAL)
        result, size = self._run(order, b"".join(iter(self._pipe.recv_bytes, b"")))
        self._pipe.send(size)
        if size <= FREE_RESULT_BYTES or self._pipe.recv():
            with open(self._pipe.fileno(), "wb", closefd=False) as stream:
                pickle.dump(result, stream)
        del result
        if size > TRIM_AFTER_BYTES:
            trim_heap()

    def _run(self, order: Order, data: bytes) -> tuple[object, int]:
        """The job's result or its error, and the memory that the server will need for it."""
        self._may_decode_media = order.may_decode_media
        try:
            with _cpu_limit(signal.ITIMER_VIRTUAL, REQUEST_CPU_SECONDS):
                body = parse_body(data, order.compressed, self._settings)
                result = order.job(self._frontend, body, *order.args, **order.kwargs)
                return result, _Measurer().size_of(result)
        except CapyflashError as error:
            return error.with_traceback(None), 0
        except RecursionError:
            return invalid("body", "nests too deeply", "request_json_too_deep"), 0
        except MemoryError:
            return too_complex(), 0
        except Exception as error:
            return BugError.of(error), 0

    @contextmanager
    def _grammar_deadline(self) -> Iterator[None]:
        self._pipe.send(Phase.GRAMMAR)
        try:
            with _cpu_limit(signal.ITIMER_PROF, GRAMMAR_CPU_SECONDS):
                yield
        finally:
            self._pipe.send(Phase.GENERAL)

    def _media_deadline(self) -> AbstractContextManager[None]:
        if not self._may_decode_media:
            raise HoldsMediaError
        return _cpu_limit(signal.ITIMER_VIRTUAL, MEDIA_CPU_SECONDS)


class _ByteCounter(io.RawIOBase):
    count = 0

    def write(self, data: Any) -> int:
        self.count += (size := memoryview(data).nbytes)
        return size


class _Measurer(pickle.Pickler):
    """Pixels and text take their pickled size in memory. Tokens take far more, and are counted."""

    def __init__(self) -> None:
        self._counter = _ByteCounter()
        super().__init__(self._counter)

    def size_of(self, result: object) -> int:
        self.dump(result)
        return self._counter.count

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Task):
            self._counter.count += _BYTES_PER_TOKEN * len(value.prompt)
        return NotImplemented


@contextmanager
def _cpu_limit(timer: int, seconds: float) -> Iterator[None]:
    """The timer's signal ends the process, which stops native code as surely as Python."""
    outer_seconds, _ = signal.setitimer(timer, seconds)
    try:
        yield
    finally:
        signal.setitimer(timer, outer_seconds)


def _limit_memory(more_bytes: int) -> None:
    data_pages = int(Path("/proc/self/statm").read_text().split()[5])
    limit = data_pages * resource.getpagesize() + more_bytes
    _, hard = resource.getrlimit(resource.RLIMIT_DATA)
    if hard == resource.RLIM_INFINITY or limit < hard:
        resource.setrlimit(resource.RLIMIT_DATA, (limit, hard))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A core file would hold the prompt.
