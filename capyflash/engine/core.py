"""The engine: ranks, a scheduler and the thread that drives them. Any thread may call it."""

import ctypes
import logging
import math
import os
import queue
import threading
import time
import weakref
from array import array
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self, TypeVar

import numpy as np

from capyflash.engine.allocator import Allocator
from capyflash.engine.cache.chats import SlotInfo, Transfer
from capyflash.engine.cache.files import Files
from capyflash.engine.cache.slot_file import delete_drafts
from capyflash.engine.jobs import Job
from capyflash.engine.monitor import Monitor
from capyflash.engine.request import FinishReason, Request
from capyflash.engine.scheduler import Scheduler
from capyflash.engine.sequence import Sequence
from capyflash.errors import CapyflashError, EngineError, RequestError
from capyflash.ranks.leader import Ranks
from capyflash.runtime.paths import with_absolute_paths
from capyflash.runtime.settings import Settings

log = logging.getLogger(__name__)

_DISK_GRACE_SECONDS = 2.5
_STEP_GRACE_SECONDS = 1.0
_JOB_POLL_SECONDS = 0.002

_Result = TypeVar("_Result")

_engines: "weakref.WeakSet[Core]" = weakref.WeakSet()


def _leak_engines() -> None:
    """A forked child must never free its copies of the engines, not even as it exits.

    Their destructors would wait for threads that the child lacks, and shut the parent's sockets.
    """
    for engine in _engines:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(engine))


os.register_at_fork(after_in_child=_leak_engines)


@dataclass(frozen=True)
class PrefillProgress:
    done: int
    """Includes the tokens that came from the cache."""
    total: int
    tok_s: float


@dataclass(frozen=True)
class Load:
    running: int
    waiting: int
    kv_usage: float
    prefill: PrefillProgress | None = None
    """Of the prompt that is being read, if one is."""


def _prefill_progress(sequence: Sequence) -> PrefillProgress:
    done, seconds = sequence.consumed, sequence.outcome.prefill_seconds
    computed = done - sequence.outcome.cached_tokens
    return PrefillProgress(done, sequence.prompt_length, computed / seconds if seconds else 0.0)


def _are_ids(values: Iterable[int], count: int) -> bool:
    """On a long prompt, `min` and `max` would take milliseconds."""
    try:
        return bool((np.frombuffer(array("I", values), np.uint32) < count).all())
    except OverflowError:
        return False


class Core:
    def __init__(self, settings: Settings, on_failure: Callable[[], None] = lambda: None):
        """`on_failure` is called if the engine fails later: on any thread, and perhaps twice."""
        self.settings = settings = with_absolute_paths(settings)
        self._pid = os.getpid()
        _engines.add(self)
        self.failure: EngineError | None = None
        self.stopped = threading.Event()
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._slot_action = threading.Lock()
        self._unqueued = 0
        """Requests that have been submitted but are still in the inbox."""
        self._closing = False
        self._disk_seconds = _DISK_GRACE_SECONDS
        self._on_failure: Callable[[], None] = lambda: None
        if settings.slot_save_path:
            delete_drafts(Path(settings.slot_save_path))
        self._ranks = ranks = Ranks(settings, self._rank_died)
        self.max_context, self.token_count = ranks.plan.max_context, ranks.vocabulary.count
        self.transport, self.drafter = ranks.transport, ranks.speculation.drafter
        self.budgets, self.rank_pids, self.precisions = ranks.budgets, ranks.pids, ranks.precisions
        self.device_names = [budget.device_name for budget in ranks.budgets]
        files = Files(ranks.fingerprint, ranks.budgets, ranks.request, ranks.earlier_fingerprint)
        try:
            with ranks.bound():
                self._allocator = Allocator(
                    settings, ranks.plan, ranks.vocabulary.turn_token, files, ranks.run
                )
        except BaseException:
            ranks.close()
            raise
        self.monitor = Monitor(settings, ranks.plan, ranks.budgets, self._allocator.pool)
        self._scheduler = Scheduler(
            ranks, settings, ranks.speculation, self._allocator, ranks.plan, self.token_count
        )
        self._on_failure = on_failure
        self._thread = threading.Thread(target=self._drive, name="capyflash-engine", daemon=True)
        self._thread.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def submit(self, request: Request) -> None:
        """Queues a request, or refuses it at once with `RequestError`."""
        self.require_own_process()
        self._validate(request)
        sequence = Sequence(request, self.max_context, self._ranks.speculation.copies)

        def enqueue() -> None:
            with self._lock:
                self._scheduler.waiting.append(sequence)
                self._unqueued -= 1

        with self._lock:
            self._require_alive()
            load, settings = self.load(), self.settings
            if (
                load.running + load.waiting
                >= settings.max_concurrency + settings.max_pending_requests
            ):
                raise RequestError("the request queue is full; try again", "server_overloaded")
            self.monitor.watch(sequence)
            self._unqueued += 1
            self._inbox.put(enqueue)

    def cancel(self, request: Request) -> None:
        def drop() -> None:
            for sequence in (*self._scheduler.running, *self._scheduler.waiting):
                if sequence.request is request:
                    sequence.finish(FinishReason.CANCELLED)

        if os.getpid() == self._pid:
            self._inbox.put(drop)

    def require_own_process(self) -> None:
        """A forked child has a copy of this object, but none of the threads that would answer."""
        if os.getpid() != self._pid:
            problem = f"this engine belongs to process {self._pid}, and cannot be used after a fork"
            raise EngineError(f"{problem}; use threads, or a new engine in a spawned process")

    def load(self) -> Load:
        if self.stopped.is_set():
            return Load(0, 0, 0.0)
        scheduler = self._scheduler
        usage = 1 - self._allocator.pool.available / self._ranks.plan.pages
        running = [*scheduler.running]  # The engine's thread may change the list meanwhile.
        prefill = next((_prefill_progress(s) for s in running if s.prefilling), None)
        return Load(len(running), len(scheduler.waiting) + self._unqueued, usage, prefill)

    def peak_mib(self) -> list[float]:
        """One figure for each rank."""
        return self._between_steps(self._ranks.peak_mib)

    def slots(self) -> list[SlotInfo]:
        return self._between_steps(self._allocator.chats.describe)

    def save_slot(self, id: int, path: Path, if_digest: str | None = None) -> Transfer:
        if folder := self.settings.slot_save_path:
            with suppress(OSError):  # It may have been deleted. The save reports any failure.
                os.makedirs(folder, mode=0o700, exist_ok=True)
        return self._run_job(self._allocator.chats.save(id, path.absolute(), if_digest))

    def restore_slot(self, id: int, path: Path) -> Transfer:
        return self._run_job(self._allocator.chats.restore(id, path.absolute()))

    def erase_slot(self, id: int) -> int:
        return self._run_job(self._allocator.chats.erase(id))

    def close(self, disk_seconds: float = _DISK_GRACE_SECONDS) -> None:
        """Fails the open requests, flushes the disk cache, and frees the ranks and their memory."""
        if os.getpid() != self._pid:
            return
        with self._lock:
            self._closing, self._disk_seconds = True, disk_seconds
        self._inbox.put(lambda: None)
        if threading.current_thread() is not self._thread:
            if not self.stopped.wait(disk_seconds + _STEP_GRACE_SECONDS):
                self._ranks.interrupt()
            self._thread.join()

    def _between_steps(self, work: Callable[[], _Result]) -> _Result:
        """Runs `work` on the engine's thread and waits, so a listener must not call it."""
        self.require_own_process()
        answer: Future[_Result] = Future()

        def run() -> None:
            try:
                self._require_alive()
                answer.set_result(work())
            except Exception as error:
                answer.set_exception(error)
                if isinstance(error, EngineError) and not self._closing:
                    raise

        with self._lock:
            self._require_alive()
            self._inbox.put(run)
        return answer.result()

    def _run_job(self, job: Job[_Result]) -> _Result:
        """Waits for an action on a slot. They run one at a time, in slices between the steps."""
        self.require_own_process()
        with self._slot_action:
            return self._between_steps(lambda: self._allocator.jobs.start(job)).result()

    def _drive(self) -> None:
        try:
            with self._ranks.bound():
                self._ranks.worker.device.take_over()
                self._serve()
        except Exception as error:
            if not self._closing:
                log.error(
                    "the engine stopped: %s", error, exc_info=not isinstance(error, CapyflashError)
                )
                self.failure = EngineError(str(error).partition("\n")[0] or repr(error))
                self._on_failure()
        with self._lock:
            self._closing = True
        try:
            while not self._inbox.empty():
                self._inbox.get()()
            self._allocator.jobs.close(self._cause_of_end())
            self._scheduler.fail_all(self._cause_of_end())
            self._ranks.close()
        finally:
            self.stopped.set()

    def _serve(self) -> None:
        jobs = self._allocator.jobs
        while not self._closing:
            if not self._inbox.empty() or (self._scheduler.idle and not jobs.pending):
                self._inbox.get()()
            else:
                self._step()
        deadline = time.monotonic() + self._disk_seconds
        while jobs.pending and time.monotonic() < deadline:
            if not jobs.run_slices():
                time.sleep(_JOB_POLL_SECONDS)
        self._ranks.drain()

    def _step(self) -> None:
        scheduler, jobs, started = self._scheduler, self._allocator.jobs, time.perf_counter()
        scheduler.step()
        if not jobs.pending:
            return
        if any(not sequence.swapped_pages for sequence in scheduler.running):
            jobs.run_shares(time.perf_counter() - started)
        elif not jobs.run_slices():
            time.sleep(_JOB_POLL_SECONDS)

    def _rank_died(self) -> None:
        self._inbox.put(self._check_ranks)
        if not self._closing:
            self._on_failure()

    def _check_ranks(self) -> None:
        if not self._closing:
            self._ranks.check()

    def _cause_of_end(self) -> EngineError:
        return self.failure or EngineError("the engine has been closed")

    def _require_alive(self) -> None:
        if self._closing:
            raise self._cause_of_end()

    def _validate(self, request: Request) -> None:
        length, limit = len(request.prompt), request.limit(self.max_context)
        if length >= self.max_context:
            most = min(self.max_context, length - 1)
            message = f"prompt is too long: {length} tokens > {most} maximum"
            raise RequestError(message, "context_length_exceeded")
        if not length:
            raise RequestError("the prompt is empty; give at least one token", "invalid_prompt")
        if request.pictures and not self.settings.vision:
            raise RequestError("images and video need --vision", "vision_disabled")
        sampling, thinking = request.sampling, request.thinking
        for what, ids in (("prompt", request.prompt), ("logit_bias", sampling.logit_bias)):
            if not _are_ids(ids, self.token_count):
                message = f"{what} has token ids outside 0 to {self.token_count - 1}; check them"
                raise RequestError(message, "invalid_prompt", what)
        for what, valid in (
            ("max_new", limit >= 0),
            ("top_k", sampling.top_k >= 1),
            ("temperature", 0 <= sampling.temperature < math.inf),
            ("top_p", 0 <= sampling.top_p <= 1),
            ("min_p", 0 <= sampling.min_p <= 1),
            ("repetition_penalty", 0 < sampling.repetition_penalty < math.inf),
        ):
            if not valid:
                raise RequestError(f"{what} is out of range", param=what)
        if thinking and thinking.budget:
            needed = thinking.budget + len(thinking.wrap_up) + 1
            if thinking.budget < limit < needed:
                raise RequestError(
                    f"a thinking budget of {thinking.budget} needs room for {needed} output "
                    f"tokens, not {limit}; lower the budget or raise the limit",
                    "thinking_budget_capacity_insufficient",
                )
