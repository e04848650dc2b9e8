"""Whether the model is loaded, and who is using it."""

import asyncio
import logging
import threading
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING

from capyflash.errors import CapyflashError, EngineError, RequestError

if TYPE_CHECKING:
    from capyflash.engine.core import Core

log = logging.getLogger(__name__)

_FLUSH_SECONDS = 60


@dataclass(eq=False)
class _Change:
    work: Callable[[], None]
    done: Future[None] = field(default_factory=Future)

    async def wait(self) -> None:
        # Shielded, since others may be waiting for the same change.
        await asyncio.shield(asyncio.wrap_future(self.done))


class ModelManager:
    """Requests ask for changes on the event loop, and the thread in `keep` makes them in turn."""

    def __init__(
        self,
        start: Callable[[Callable[[], None]], "Core"],
        idle_seconds: float | None,
        on_failure: Callable[[], None],
    ):
        """Loads the model. `start` takes a function that its engine must call if it fails."""
        self._start, self._idle_seconds, self._on_failure = start, idle_seconds, on_failure
        self._queue: SimpleQueue[_Change | None] = SimpleQueue()
        self._failed = False
        self.core = start(self._engine_failed)
        """The latest engine. While unloaded it is closed, but still describes the model."""
        self.loaded = True
        """False from the moment that an unload is decided until the next load has finished."""
        self.error: EngineError | None = None
        """Why nothing more will be answered."""
        self.failed_loads = 0
        """Since the last load that succeeded."""
        self._lock = threading.RLock()
        self._changes: list[_Change] = []
        self._users: list[Callable[[EngineError], None]] = []
        self._last_use = time.monotonic()

    @property
    def healthy(self) -> bool:
        return not (self._failed or self.error)

    @asynccontextmanager
    async def using(
        self, on_end: Callable[[EngineError], None] = lambda error: None
    ) -> AsyncIterator["Core"]:
        """Loads the model if need be, and keeps it. `on_end` is called on any thread."""
        with self._lock:
            self._require_open()
            self._users.append(on_end)
            loading = None if self.loaded else self._enqueue(self._load)
        try:
            if loading:
                await loading.wait()
            yield self.core
        finally:
            with self._lock:
                self._users.remove(on_end)
                self._last_use = time.monotonic()

    async def unload(self) -> None:
        with self._lock:
            self._require_open()
            if self._users or any(change.work == self._load for change in self._changes):
                raise RequestError("requests are open; try again when they end", "engine_busy")
            unloading = self._enqueue_unload()
        await unloading.wait()

    def keep(self) -> None:
        """Loads and unloads on this thread, until an engine fails or raises `EngineError`."""
        while True:
            try:
                change = self._queue.get(timeout=self._seconds_to_idle())
            except Empty:
                with self._lock:
                    if self._seconds_to_idle() == 0:
                        self._enqueue_unload()
                continue
            if change is None:
                self.core.stopped.wait()  # The engine first fails its requests with the cause.
                return
            self._apply(change)

    def end(self, error: EngineError | None = None) -> None:
        """Fails the open requests without the engine's help, since it may be stuck in a step."""
        with self._lock:
            cause = "a rank has died or stalled" if self._failed else "the server is stopping"
            self.error = self.error or error or self.core.failure or EngineError(cause)
            for change in [*self._changes]:
                self._settle(change, self.error)
            for on_end in self._users:
                on_end(self.error)

    def close(self) -> None:
        self.end()
        self.core.close()

    def _engine_failed(self) -> None:
        self._failed = True
        self._on_failure()
        self._queue.put(None)

    def _require_open(self) -> None:
        if self.error:
            raise EngineError(str(self.error))

    def _seconds_to_idle(self) -> float | None:
        if not self._idle_seconds or not self.loaded:
            return None
        idle = 0 if self._users else time.monotonic() - self._last_use
        return min(max(0, self._idle_seconds - idle), threading.TIMEOUT_MAX / 2)

    def _enqueue_unload(self) -> _Change:
        self.loaded = False
        return self._enqueue(self._unload)

    def _enqueue(self, work: Callable[[], None]) -> _Change:
        """Requests that ask for the same change share one attempt."""
        if not (self._changes and self._changes[-1].work == work):
            self._changes.append(_Change(work))
            self._queue.put(self._changes[-1])
        return self._changes[-1]

    def _apply(self, change: _Change) -> None:
        from capyflash.device.devices import release_caches  # It imports torch.

        refusal = None
        try:
            change.work()
        except EngineError as error:
            self.end(error)
            self._on_failure()
            raise
        except CapyflashError as error:
            self.failed_loads += 1
            log.error("The model stays unloaded: %s", str(error))
            # A new error, since this one's traceback holds all that had been loaded.
            refusal = RequestError(f"cannot load the model: {error}", "service_unavailable")
        except Exception as error:
            log.exception("Loading or unloading failed")
            raise EngineError(str(error).partition("\n")[0] or repr(error)) from None
        if self.core.stopped.is_set():
            release_caches()
        self._settle(change, refusal)

    def _settle(self, change: _Change, error: CapyflashError | None) -> None:
        with self._lock, suppress(ValueError):  # `end` has settled it.
            self._changes.remove(change)
            if error:
                change.done.set_exception(error)
            else:
                change.done.set_result(None)

    def _load(self) -> None:
        context = self.core.max_context
        self.core = self._start(self._engine_failed)
        self.loaded, self.failed_loads = True, 0
        if self.core.max_context < context:
            log.warning("Less memory is free now: the context is %d", self.core.max_context)

    def _unload(self) -> None:
        if not self.core.stopped.is_set():
            self.core.close(_FLUSH_SECONDS)
            log.info("Unloaded the model; the next request loads it again")
