"""All the ranks, as the engine sees them from rank 0."""

import gc
import hashlib
import logging
import os
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import msgspec
import torch

from capyflash.device.host_memory import free_host_bytes, shared_file
from capyflash.errors import EngineError, SettingsError
from capyflash.executor.assembly import open_model
from capyflash.executor.transports import NAMES, SWITCHES, mailbox_transports
from capyflash.executor.warm_up import warm_up_steps
from capyflash.executor.worker import Worker
from capyflash.planning.memory import describe, make_plan
from capyflash.ranks.nccl_trial import NCCL_START_SECONDS, nccl_works
from capyflash.ranks.peer import Peer
from capyflash.ranks.selection import choose_devices
from capyflash.runtime import messages as m
from capyflash.runtime.load_progress import load_reporter
from capyflash.runtime.settings import Settings
from capyflash.runtime.speculation import choose_speculation
from capyflash.weights.checkpoint import Checkpoint
from capyflash.weights.vocabulary import read_vocabulary

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.05
# A broken link shows a moment before the death that broke it.
_CAUSE_SECONDS = 1.0


class Ranks:
    """Starting them loads the model. One thread at a time uses them, inside `bound`."""

    def __init__(self, settings: Settings, on_death: Callable[[], None] = lambda: None):
        self._settings, self._on_death = settings, on_death
        self._may_use_mailbox, self._closed = settings.tp_mailbox, False
        checkpoint, self.config = open_model(settings)
        self.speculation = choose_speculation(settings, set(checkpoint.configs))
        self.vocabulary = read_vocabulary(checkpoint, self.config.vocab_size)
        self.devices = choose_devices(settings)
        while failure := self._try_start(checkpoint):
            log.warning("%s; starting again without it", failure)
        self.transport = self.worker.group.transport
        self.is_asynchronous = self.worker.device.is_asynchronous
        self.pids = [os.getpid(), self._peer.pid] if self._peer else [os.getpid()]

    def bound(self) -> AbstractContextManager[None]:
        return self.worker.device.bound()

    def run(self, step: m.Step) -> None:
        """Starts a step on every rank. `finish` must follow a `Draw`."""
        if self._peer:
            self._peer.send(step)
        self._in_step(self.worker.runner.run, step)

    def finish(self) -> list[m.Columns]:
        """Waits for a `Draw`, or for the drafts of a `Round` that shows them."""
        self._wait()
        return self.worker.runner.columns()

    def logits(self, step: m.GatherLogits | m.ScoreRows) -> torch.Tensor:
        self.run(step)
        self._wait()
        return self.worker.runner.gathered_logits

    def request(self, query: m.Connect | m.Export | m.Import | m.Flush) -> m.Refused | None:
        """None if every rank has done it."""
        return next((reply for reply in self._ask(query) if isinstance(reply, m.Refused)), None)

    def peak_mib(self) -> list[float]:
        replies = self._ask(m.MeasureMemory())
        return [reply.mib for reply in replies if isinstance(reply, m.PeakMemory)]

    def check(self) -> None:
        """Raises the cause if rank 1 has died."""
        while self._peer and self._peer.dead.is_set():
            self._peer.receive()

    def drain(self) -> None:
        """Waits until no rank has work under way, as one may after a reply's snapshot.

        Closing aborts the exchanges, and gives rank 1 only a moment to leave.
        """
        if self._peer and self.is_asynchronous:
            self._in_step(self.worker.finish)
            self._ask(m.MeasureMemory())  # Rank 1 answers only after it has run every step.

    def interrupt(self) -> None:
        """Ends a step that waits for rank 1. Any thread may call it."""
        if self._peer and not self._closed:
            self.worker.group.abort()
            self._peer.end()

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        if self._peer:
            self.worker.group.abort()  # Rank 1 may be waiting for this one.
            self._peer.close()
        with self.bound():
            self.worker.close()
        device = self.worker.device
        del self.worker
        gc.collect()  # the loader and the weights refer to each other
        device.trim()

    def _wait(self) -> None:
        self._in_step(self.worker.runner.wait)
        self.check()

    def _try_start(self, checkpoint: Checkpoint) -> str | None:
        """If a route passes its probe but fails in real steps, rules it out and says why."""
        started = time.monotonic()
        self.worker = Worker(checkpoint, self._settings, 0, self.devices)
        self._peer: Peer | None = None
        self._closed, on_trial = False, ""
        try:
            with self.bound():
                self._load(checkpoint.name)
                on_trial = self.worker.group.transport
                self._warm_up()
        except BaseException as error:
            self.close()
            if not (on_trial in SWITCHES and isinstance(error, EngineError)):
                raise
            self._settings = msgspec.structs.replace(self._settings, **{SWITCHES[on_trial]: False})
            return f"the first steps failed over {NAMES[on_trial]} ({str(error).partition(';')[0]})"
        seconds = time.monotonic() - started
        log.info("ready in %.1f s with a context of %d tokens", seconds, self.plan.max_context)
        return None

    def _load(self, name: str) -> None:
        settings = self._settings
        if settings.tp == 2:
            self._peer = Peer(settings, self.devices, self._died)
        replies = self._ask(m.Survey(self.vocabulary.count))
        self.budgets = [reply for reply in replies if isinstance(reply, m.Budget)]
        positions = self.config.max_position_embeddings
        self.plan = make_plan(settings, positions, self.budgets, self.devices, free_host_bytes())
        log.debug("memory plan:\n%s", describe(settings, self.plan, self.budgets))
        if self._peer:
            meeting = tempfile.TemporaryDirectory(prefix="capyflash-", ignore_cleanup_errors=True)
            with meeting as folder:
                self._connect(self._peer, Path(folder))
            log.info("ranks joined by %s", self.worker.group.transport)
        if self.plan.mixed:
            kinds = " and ".join(f"({budget.arithmetic})" for budget in self.budgets)
            log.info("the ranks differ, %s, so rank 0 makes every choice for both", kinds)
        shares = zip(self.budgets, self.devices, strict=True)
        where = ", ".join(f"{budget.weights >> 20} MiB on {device}" for budget, device in shares)
        log.info("loading %s: %s", name, where)
        self.worker.progress = self._progress_logger()
        loaded = [reply for reply in self._ask(self.plan) if isinstance(reply, m.Loaded)]
        self.precisions = [sorted(reply.precisions) for reply in loaded]
        self.fingerprint = hashlib.sha256(b"".join(r.fingerprint for r in loaded)).digest()
        earlier = b"".join(reply.earlier_fingerprint for reply in loaded)
        self.earlier_fingerprint = hashlib.sha256(earlier).digest()

    def _warm_up(self) -> None:
        if self.worker.device.needs_warm_up:
            for step in warm_up_steps(self._settings, self.worker.assembly, self.plan):
                self.run(step)
                if isinstance(step, m.Draw):
                    self._in_step(self.worker.finish)
                    self.finish()

    def _connect(self, peer: Peer, folder: Path) -> None:
        if "gloo" in self.worker.device.transports:
            self._meet(peer, m.Connect("gloo", str(folder)))
            return
        for transport in mailbox_transports(self._settings, self.devices):
            with shared_file() as address:
                if not (refusal := self.request(m.Connect(transport, address, folder=str(folder)))):
                    return
            log.warning("%s does not work here (%s)", NAMES[transport], refusal.reason)
        for peer_access in (True, False) if self._settings.tp_peer_access else (False,):
            if nccl_works(self.devices, folder / f"trial-{peer_access}", peer_access, self.check):
                seconds = NCCL_START_SECONDS + self._settings.stall_timeout_seconds
                with peer.heartbeat.limit(seconds):
                    self._meet(peer, m.Connect("nccl", str(folder / "nccl"), peer_access))
                return
            log.warning("NCCL does not work %s peer access", "with" if peer_access else "without")
        cure = "use --tp 1" if self._may_use_mailbox else "drop --no-tp-mailbox"
        raise SettingsError(f"the two GPUs cannot exchange data; {cure}")

    def _meet(self, peer: Peer, query: m.Connect) -> None:
        """Gloo and NCCL cannot be told to stop waiting for a rank; so a spare thread waits."""
        worker, answer = self.worker, Future[m.Reply]()

        def connect() -> None:
            try:
                with worker.device.bound():
                    answer.set_result(worker.answer(query))
            except Exception as error:
                answer.set_exception(error)

        peer.send(query)
        threading.Thread(target=connect, name="capyflash-connect", daemon=True).start()
        while wait([answer], _POLL_SECONDS).not_done:
            self.check()
        if answer.exception() and peer.dead.wait(_CAUSE_SECONDS):
            self.check()
        for reply in (answer.result(), peer.receive()):
            if isinstance(reply, m.Refused):
                raise EngineError(reply.reason)

    def _in_step(self, work: Callable[..., None], *args: m.Step) -> None:
        peer = self._peer
        seconds = self.worker.device.step_limit(self._settings.stall_timeout_seconds)
        try:
            with peer.heartbeat.limit(seconds) if peer else nullcontext():
                work(*args)
        except EngineError:
            if peer and peer.dead.wait(_CAUSE_SECONDS):
                self.check()
            raise

    def _ask(self, query: m.Query) -> list[m.Reply]:
        if not self._peer:
            return [self.worker.answer(query)]
        self._peer.send(query)
        return [self.worker.answer(query), self._peer.receive()]

    def _died(self) -> None:
        if not self._closed:
            self.worker.group.abort()
            self._on_death()

    def _progress_logger(self) -> Callable[[float], None]:
        report = load_reporter()

        def progress(done: float) -> None:
            self.check()
            report(done)

        return progress
