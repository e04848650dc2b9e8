"""Processes that parse, render and tokenise requests, and fetch and decode their media.

In the server's own process that work would hold the interpreter lock, which the engine's thread
needs for every step. A process can also be given hard limits, and be replaced when it meets one.
"""

import asyncio
import multiprocessing
import os
import pickle
import resource
import signal
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from queue import LifoQueue
from typing import Any, Concatenate, ParamSpec, TypeVar

from capyflash.errors import CapyflashError, EngineError, RequestError
from capyflash.frontend.fields import Fields, invalid
from capyflash.frontend.files import TextFiles
from capyflash.frontend.options import Policy
from capyflash.frontend.prepare import Frontend
from capyflash.ranks.spawn import spawn
from capyflash.server.body import Body, parse_body
from capyflash.server.failures import BugError
from capyflash.server.settings import ServerSettings

P = ParamSpec("P")
T = TypeVar("T")

WORKERS = 3
GRAMMAR_CPU_SECONDS = 5
REQUEST_CPU_SECONDS = 30
MEDIA_CPU_SECONDS = 180
_WORKING_BYTES = 2 * 2**30
_LARGE_BODY_BYTES = 64 * 1024


class _Killed(EngineError):
    pass


class _NotSmall(EngineError):
    """A small body holds media, which may keep its worker for as long as a large one."""


class Workers:
    def __init__(self, files: TextFiles, policy: Policy, settings: ServerSettings) -> None:
        self._all = [_Worker(files, policy, settings) for _ in range(WORKERS)]
        # The worker that was used last still has the chat's pictures.
        self._idle: LifoQueue[_Worker] = LifoQueue()
        for worker in self._all:
            self._idle.put(worker)
        self._threads = ThreadPoolExecutor(WORKERS, "capyflash-request")
        self._large_turns = asyncio.Semaphore(WORKERS - 1)  # One is kept for small requests.

    async def run(
        self,
        job: Callable[Concatenate[Frontend, Fields, P], T],
        body: Body,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> T:
        """Returns or raises what `job` does, given the frontend and the parsed body."""

        async def attempt(large: bool) -> T:
            order = (job, args, kwargs, large)
            loop = asyncio.get_running_loop()
            return await loop.run_in_executor(self._threads, self._call, order, body)

        if body.size <= _LARGE_BODY_BYTES:
            with suppress(_NotSmall):
                return await attempt(large=False)
        async with self._large_turns:
            return await attempt(large=True)

    def close(self) -> None:
        for worker in self._all:
            worker.close()

    def _call(self, order: tuple[Any, ...], body: Body) -> Any:
        worker = self._idle.get()
        try:
            # A worker that was killed while idle may look alive until it is spoken to.
            with suppress(_Killed):
                return worker.call(order, body)
            return worker.call(order, body)
        finally:
            self._idle.put(worker)


class _Worker:
    def __init__(self, *setup: Any) -> None:
        self._setup = setup
        self._closed = False
        self._start()

    def _start(self) -> None:
        self._pipe, theirs = multiprocessing.Pipe()
        with theirs:
            self._process = spawn(_work, theirs)
        with suppress(OSError):  # If it has died already, the first call says so.
            self._pipe.send(self._setup)

    def call(self, order: tuple[Any, ...], body: Body) -> Any:
        if not (self._closed or self._process.is_alive()):
            self._pipe.close()
            self._start()
        try:
            self._pipe.send((*order, body.compressed))
            for chunk in body.chunks:
                self._pipe.send_bytes(chunk)
            self._pipe.send_bytes(b"")
            # Unlike `recv`, this reads pixels into place without holding the interpreter lock.
            with open(self._pipe.fileno(), "rb", closefd=False) as stream:
                result = pickle.load(stream)
        except (EOFError, OSError, pickle.UnpicklingError):
            self._process.join()
            raise _cause_of_death(self._process.exitcode or 0) from None
        if isinstance(result, Exception):
            raise result
        return result

    def close(self) -> None:
        self._closed = True
        self._process.kill()


def _cause_of_death(exit_code: int) -> CapyflashError:
    if exit_code == -signal.SIGKILL:
        return _Killed("the request's worker was stopped; try again")
    if exit_code == -signal.SIGPROF:
        problem = f"took over {GRAMMAR_CPU_SECONDS} s to compile; simplify it"
        return RequestError(f"the schema or grammar {problem}", "grammar_too_large")
    return _too_complex()


def _too_complex() -> RequestError:
    return invalid("body", "takes too much time or memory to read", "request_too_complex")


class _Turn:
    """The request that a worker has in hand."""

    large = False

    def media_deadline(self) -> AbstractContextManager[None]:
        if not self.large:
            raise _NotSmall
        return _cpu_limit(signal.ITIMER_VIRTUAL, MEDIA_CPU_SECONDS)


def _work(pipe: Connection) -> None:
    os.nice(5)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    with suppress(EOFError, OSError):  # The server has gone.
        files, policy, settings = pipe.recv()
        deadline = partial(_cpu_limit, signal.ITIMER_PROF, GRAMMAR_CPU_SECONDS)
        turn = _Turn()
        frontend = Frontend(files, policy, deadline, turn.media_deadline)
        sys.setrecursionlimit(sys.getrecursionlimit() + 3 * settings.max_request_json_depth)
        _limit_memory(_WORKING_BYTES + 10 * settings.max_request_bytes)
        while True:
            with open(pipe.fileno(), "wb", closefd=False) as stream:
                pickle.dump(_answer_one(pipe, frontend, settings, turn), stream)


def _answer_one(
    pipe: Connection, frontend: Frontend, settings: ServerSettings, turn: _Turn
) -> object:
    job, args, kwargs, turn.large, compressed = pipe.recv()
    data = b"".join(iter(pipe.recv_bytes, b""))
    try:
        with _cpu_limit(signal.ITIMER_VIRTUAL, REQUEST_CPU_SECONDS):
            return job(frontend, parse_body(data, compressed, settings), *args, **kwargs)
    except CapyflashError as error:
        return error.with_traceback(None)
    except RecursionError:
        return invalid("body", "nests too deeply", "request_json_too_deep")
    except MemoryError:
        return _too_complex()
    except Exception as error:
        return BugError.of(error)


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
