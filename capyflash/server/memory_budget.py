"""A bound on the memory of requests that have been read but not yet answered."""

import asyncio
from collections import deque


class MemoryBudget:
    """Bytes that are handed out in order of arrival. Only the event loop may use it.

    A request larger than the whole budget gets its turn when nothing else is held.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._held = 0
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
        self._held -= size
        while self._waiters and self._fits(self._waiters[0][0]):
            size, turn = self._waiters.popleft()
            self._held += size
            turn.set_result(None)

    def _fits(self, size: int) -> bool:
        return not self._held or self._held + size <= self._capacity
