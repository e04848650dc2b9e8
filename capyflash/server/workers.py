"""Processes that parse, render and tokenise requests, and fetch and decode their media.

In the server's own process that work would hold the interpreter lock, which the engine's thread
needs for every step. A process can also be given hard limits, and be replaced when it meets one.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import Any, Concatenate, ParamSpec, TypeVar

from starlette.requests import ClientDisconnect

from capyflash.errors import RequestError
from capyflash.frontend.files import TextFiles
from capyflash.frontend.options import Policy
from capyflash.frontend.prepare import Frontend
from capyflash.server.body import Body
from capyflash.server.memory_budget import MemoryBudget
from capyflash.server.settings import ServerSettings
from capyflash.server.worker_main import FREE_RESULT_BYTES, HoldsMediaError, Order
from capyflash.server.worker_pool import NoRoomError, WorkerPool

P = ParamSpec("P")
T = TypeVar("T")

WORKERS = 3
_LARGE_BODY_BYTES = 64 * 1024

# Prepared requests are charged to one of two budgets, so that text never waits behind pictures.
_LARGE_RESULT_BYTES = 16 * 2**20
SMALL_RESULTS_BUDGET = 256 * 2**20
LARGE_RESULTS_BUDGET = 512 * 2**20


class Workers:
    def __init__(
        self,
        files: TextFiles,
        policy: Policy,
        settings: ServerSettings,
        pending_timeout_ms: int = 600_000,
    ) -> None:
        self.pool = WorkerPool(WORKERS, files, policy, settings)
        self._threads = ThreadPoolExecutor(WORKERS, "capyflash-request")
        self._large_turns = asyncio.Semaphore(WORKERS - 1)  # One is kept for small requests.
        self._budgets = (MemoryBudget(SMALL_RESULTS_BUDGET), MemoryBudget(LARGE_RESULTS_BUDGET))
        self._pending_timeout_ms = pending_timeout_ms

    @property
    def waiting(self) -> int:
        """Requests that wait for memory, and so have not reached the engine's queue yet."""
        return sum(budget.waiting for budget in self._budgets)

    async def run(
        self,
        job: Callable[Concatenate[Frontend, Any, P], T],
        body: Body,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> T:
        """Returns or raises what `job` does, given the frontend and the parsed body.

        The result counts against a memory budget until the calling task, which is the HTTP
        request's, ends. If there is no room it is dropped, and computed again once there is.
        """
        order = Order(job, args, kwargs, body.compressed, body.size > _LARGE_BODY_BYTES)
        lease = _Lease(*self._budgets)
        while True:
            try:
                return await self._attempt(order, body, lease)
            except HoldsMediaError:
                order = replace(order, may_decode_media=True)
            except NoRoomError as no_room:
                await self._wait_for_room(lease, no_room.size, body)

    def close(self) -> None:
        self.pool.close()

    async def _attempt(self, order: Order, body: Body, lease: "_Lease") -> Any:
        loop = asyncio.get_running_loop()

        def reserve(size: int) -> bool:
            return asyncio.run_coroutine_threadsafe(lease.try_cover(size), loop).result()

        def call() -> Any:
            if isinstance(result := self.pool.call(order, body, reserve), Exception):
                raise result
            return result

        if not order.may_decode_media:
            return await loop.run_in_executor(self._threads, call)
        async with self._large_turns:
            return await loop.run_in_executor(self._threads, call)

    async def _wait_for_room(self, lease: "_Lease", size: int, body: Body) -> None:
        room = asyncio.create_task(lease.cover(size))
        client_gone = asyncio.ensure_future(body.client_gone())
        try:
            done, _ = await asyncio.wait(
                (room, client_gone),
                timeout=self._pending_timeout_ms / 1000,
                return_when=asyncio.FIRST_COMPLETED,
            )
        finally:
            for task in (room, client_gone):
                task.cancel()
                with suppress(asyncio.CancelledError):
                    await task
        if client_gone in done:
            raise ClientDisconnect
        if not done:
            problem = f"the request waited over {self._pending_timeout_ms} ms for its turn"
            raise RequestError(f"{problem}; try again", "request_queue_timeout")


class _Lease:
    """The memory reserved for one result. It is given back when the current task ends."""

    def __init__(self, small: MemoryBudget, large: MemoryBudget) -> None:
        self._small, self._large = small, large
        self._size = 0
        self._ended = False
        task = asyncio.current_task()
        assert task is not None
        task.add_done_callback(self._end)

    async def try_cover(self, size: int) -> bool:
        # A result that is computed again can be a little longer, for example by a new seed.
        if size <= self._size + FREE_RESULT_BYTES:
            return True
        self._release()
        if self._ended or not self._budget(size).try_reserve(size):
            return False
        self._size = size
        return True

    async def cover(self, size: int) -> None:
        await self._budget(size).reserve(size)
        self._size = size

    def _end(self, _: object) -> None:
        self._ended = True
        self._release()

    def _release(self) -> None:
        self._budget(self._size).release(self._size)
        self._size = 0

    def _budget(self, size: int) -> MemoryBudget:
        return self._large if size > _LARGE_RESULT_BYTES else self._small
