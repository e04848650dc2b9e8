"""A bound on the memory of requests that have been read but not yet answered."""

import asyncio
import ctypes
from collections import deque

TRIM_AFTER_BYTES = 16 * 2**20
_TRIM_DELAY_SECONDS = 0.5


def trim_heap() -> None:
    """Returns freed memory to the system. glibc, which alone has this call, would keep it."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


class MemoryBudget:
    """Bytes that are handed out in order of arrival. Only the event loop may use it.

    A request larger than the whole budget gets its turn when nothing else is held.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._held = 0
        self._peak = 0
        """The most that was held since the heap was last trimmed."""
        self._waiters: deque[tuple[int, asyncio.Future[None]]] = deque()

    @property
    def waiting(self) -> int:
        return len(self._waiters)

    def try_reserve(self, size: int) -> bool:
        if self._waiters or not self._fits(size):
            return False
        self._held += size
        return True

    async def reserve(self, size: int) -> None:
        """Waits for room. If it is cancelled, nothing stays reserved."""
        if self.try_reserve(size):
            return
        turn = asyncio.get_running_loop().create_future()
        self._waiters.append((size, turn))
        try:
            await asyncio.shield(turn)
        except asyncio.CancelledError:
            if not turn.done():
                self._waiters.remove((size, turn))
            self.release(size if turn.done() else 0)
            raise

    def release(self, size: int) -> None:
        self._peak = max(self._peak, self._held)
        self._held -= size
        while self._waiters and self._fits(self._waiters[0][0]):
            size, turn = self._waiters.popleft()
            self._held += size
            turn.set_result(None)
        if not self._held and self._peak > TRIM_AFTER_BYTES:
            self._peak, loop = 0, asyncio.get_running_loop()
            # The delay lets the engine drop its references to the last request.
            loop.call_later(_TRIM_DELAY_SECONDS, loop.run_in_executor, None, trim_heap)

    def _fits(self, size: int) -> bool:
        return not self._held or self._held + size <= self._capacity
