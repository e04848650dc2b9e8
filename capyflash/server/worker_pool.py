"""The request workers' processes: each is watched by a thread, which replaces it when it dies."""

import logging
import multiprocessing
import os
import pickle
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from capyflash.errors import EngineError, RequestError
from capyflash.ranks.spawn import spawn
from capyflash.server.body import Body
from capyflash.server.failures import BugError
from capyflash.server.worker_main import (
    FREE_RESULT_BYTES,
    GRAMMAR_CPU_SECONDS,
    Order,
    Phase,
    too_complex,
    work,
)

log = logging.getLogger(__name__)

PROCESS_NAME = "capyflash-parse"
_RESTART_SECONDS = 2.0
_FROZEN_SECONDS = 2.0
_OUT_OF_STACK_OR_MEMORY = (-signal.SIGSEGV, -signal.SIGABRT)


class NoRoomError(Exception):
    """The result was dropped, since the server had no room for its `size` bytes."""

    def __init__(self, size: int) -> None:
        self.size = size


class _WorkerDiedError(Exception):
    pass


class _Worker:
    def __init__(self) -> None:
        self._pipe, theirs = multiprocessing.Pipe()
        with theirs:
            self.process = spawn(work, theirs, name=PROCESS_NAME)
        self.phase: Phase | None = None
        """None until the worker has acknowledged the latest order."""

    def set_up(self, setup: tuple[Any, ...]) -> None:
        """Returns once the worker can take requests."""
        with self._watching_for_death():
            self._pipe.send(setup)
            self._pipe.recv()

    def call(self, order: Order, body: Body, reserve: Callable[[int], bool]) -> Any:
        self.phase = None
        with self._watching_for_death():
            self._pipe.send(order)
            for chunk in body.chunks:
                self._pipe.send_bytes(chunk)
            self._pipe.send_bytes(b"")
            while isinstance(message := self._pipe.recv(), Phase):
                self.phase = message
            if message > FREE_RESULT_BYTES:
                self._pipe.send(has_room := reserve(message))
                if not has_room:
                    raise NoRoomError(message)
            # Unlike `recv`, this reads pixels into place without holding the interpreter lock.
            with open(self._pipe.fileno(), "rb", closefd=False) as stream:
                return pickle.load(stream)

    def wait_for_end(self) -> None:
        """Kills a worker that stays stopped while the server runs. Ctrl-Z stops both together."""
        peek = os.WEXITED | os.WSTOPPED | os.WNOWAIT
        with suppress(ChildProcessError):  # Another thread has collected its exit code.
            while event := os.waitid(os.P_PID, self.process.pid, peek):
                if event.si_code != os.CLD_STOPPED:
                    break
                time.sleep(_FROZEN_SECONDS)
                if os.waitid(os.P_PID, self.process.pid, peek | os.WNOHANG):
                    self.process.kill()
        self.process.join()

    def exceeded_limit(self) -> RequestError | None:
        """The request's error, if the dead worker met one of the limits that we set on requests."""
        exit_code = self.process.exitcode
        if exit_code == -signal.SIGPROF:
            problem = f"took over {GRAMMAR_CPU_SECONDS} s to compile; simplify it"
            return RequestError(f"the schema or grammar {problem}", "grammar_too_large")
        return too_complex() if exit_code == -signal.SIGVTALRM else None

    def grammar_overflowed(self) -> bool:
        """The grammar compiler recurses in native code, so too deep a grammar crashes it."""
        return self.phase is Phase.GRAMMAR and self.process.exitcode in _OUT_OF_STACK_OR_MEMORY

    def fate(self) -> str:
        code = self.process.exitcode or 0
        return f"died of signal {-code}" if code < 0 else f"exited with code {code}"

    @contextmanager
    def _watching_for_death(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, OSError, pickle.UnpicklingError):
            self.process.join(_FROZEN_SECONDS)  # Its pipe closes before it has an exit code.
            self.process.kill()
            self.process.join()
            raise _WorkerDiedError from None


class WorkerPool:
    """Any thread may call it."""

    def __init__(self, count: int, *setup: Any) -> None:
        self.crashes = 0
        """Workers that died for a reason other than a request's limits."""
        self._count, self._setup = count, setup
        self._changed = threading.Condition()
        self._living: set[_Worker] = set()
        self._idle: list[_Worker] = []
        self._start_failures: dict[int, str] = {}
        self._closed = False
        for index in range(count):
            threading.Thread(
                target=self._supervise, args=(index,), name="capyflash-workers", daemon=True
            ).start()

    @property
    def failure(self) -> str | None:
        """Why no request can be read: the latest start of every worker has failed."""
        with self._changed:
            return self._start_failures[0] if len(self._start_failures) == self._count else None

    def wait_until_ready(self) -> None:
        """Raises `EngineError` if no worker can start."""
        with self._changed:
            self._changed.wait_for(lambda: self._idle or self.failure or self._closed)
            if self._closed or not self._idle:
                raise EngineError(self.failure or "the server is stopping")

    def call(self, order: Order, body: Body, reserve: Callable[[int], bool]) -> Any:
        """Returns the job's result or its error. `reserve` is asked for a large result's memory.

        A worker may die for reasons that have nothing to do with its request, so another one
        tries again. Even a second death is our fault, unless the request met one of its limits.
        """
        dead: list[_Worker] = []
        # Those that were already dying when they were sent the order do not count as attempts.
        while sum(bool(worker.phase) for worker in dead) < 2 and len(dead) < self._count + 2:
            worker = self._take()
            try:
                result = worker.call(order, body, reserve)
            except _WorkerDiedError:
                if error := worker.exceeded_limit():
                    return error
                dead.append(worker)
                self._forget_dead()
            except NoRoomError:
                self._give_back(worker)
                raise
            except BaseException:
                worker.process.kill()  # Its pipe may hold half a message.
                raise
            else:
                self._give_back(worker)
                return result
        if sum(worker.grammar_overflowed() for worker in dead) == 2:
            return too_complex()
        return BugError(f"{len(dead)} workers died on this request; the last {worker.fate()}")

    def close(self) -> None:
        with self._changed:
            self._closed = True
            for worker in self._living:
                worker.process.kill()
            self._changed.notify_all()

    def _take(self) -> _Worker:
        with self._changed:
            self.wait_until_ready()
            return self._idle.pop()  # The one that was used last still has the chat's pictures.

    def _give_back(self, worker: _Worker) -> None:
        with self._changed:
            if worker in self._living:
                self._idle.append(worker)
                self._changed.notify_all()

    def _forget_dead(self) -> None:
        with self._changed:
            self._idle = [worker for worker in self._idle if worker.process.is_alive()]

    def _supervise(self, index: int) -> None:
        while not self._closed:
            if (worker := self._start(index)) is None:
                time.sleep(_RESTART_SECONDS)
                continue
            worker.wait_for_end()
            with self._changed:
                self._living.remove(worker)
                self._forget_dead()
                if not (self._closed or worker.exceeded_limit() or worker.grammar_overflowed()):
                    self.crashes += 1
                    log.warning("A request worker %s; starting another", worker.fate())

    def _start(self, index: int) -> _Worker | None:
        try:
            worker = _Worker()
        except OSError as error:
            self._note_start_failure(index, str(error))
            return None
        with self._changed:
            self._living.add(worker)
            if self._closed:
                worker.process.kill()
        try:
            worker.set_up(self._setup)
        except _WorkerDiedError:
            with self._changed:
                self._living.remove(worker)
            self._note_start_failure(index, f"it {worker.fate()}")
            return None
        with self._changed:
            self._start_failures.pop(index, None)
            self._idle.insert(0, worker)
            self._changed.notify_all()
        return worker

    def _note_start_failure(self, index: int, cause: str) -> None:
        problem = f"a request worker cannot start ({cause}); see the log"
        with self._changed:
            if not (self._start_failures or self._closed):
                log.error("A request worker cannot start (%s); trying again", cause)
            self._start_failures[index] = problem
            self._changed.notify_all()
