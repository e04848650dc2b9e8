"""Figures about a running engine, which any thread may read without waiting for a step."""

import threading
import weakref
from collections import Counter
from dataclasses import dataclass

from capyflash.engine.cache.pages import PagePool
from capyflash.engine.request import Outcome
from capyflash.engine.sequence import Sequence
from capyflash.formats.kv_cache import PAGE_TOKENS
from capyflash.planning.memory import device_bytes
from capyflash.runtime import messages as m
from capyflash.runtime.settings import Settings


@dataclass(frozen=True)
class CardMemory:
    """Bytes, as the memory plan divides them. The engine allocates them when it starts."""

    name: str
    weights: int
    kv_cache: int
    other: int
    """Recurrent states, their snapshots and the workspace."""
    free_at_start: int


@dataclass(frozen=True)
class CacheUse:
    """Tokens of the KV pool on the cards."""

    capacity: int
    running: int
    kept: int
    """Held for reuse by later prompts, and given up as soon as a request needs the room."""


class Monitor:
    def __init__(
        self, settings: Settings, plan: m.Plan, budgets: list[m.Budget], pool: PagePool
    ) -> None:
        self.cards = [_card_memory(settings, plan, budget) for budget in budgets]
        self._pages, self._pool = plan.pages, pool
        self._lock = threading.Lock()
        self._watched: list[tuple[weakref.ref[Sequence], Outcome]] = []
        self._retired = Counter(output_tokens=0, drafted=0, accepted=0)

    def watch(self, sequence: Sequence) -> None:
        with self._lock:
            self._retire()
            self._watched.append((weakref.ref(sequence), sequence.outcome))

    def totals(self) -> dict[str, int]:
        """Tokens since the engine started, including those of replies that are under way."""
        with self._lock:
            totals = self._retired.copy()
            for _, outcome in self._watched:
                totals.update(_counts(outcome))
        return dict(totals)

    def cache_use(self) -> CacheUse:
        free, available = len(self._pool.free[m.Store.PAGE]), self._pool.available
        # The engine's thread may have taken or released pages between those two reads.
        kept = max(0, available - free)
        return CacheUse(*(n * PAGE_TOKENS for n in (self._pages, self._pages - available, kept)))

    def _retire(self) -> None:
        """An outcome's counts are final only once the engine has let go of its sequence."""
        watched, self._watched = self._watched, []
        for sequence, outcome in watched:
            if sequence() is None:
                self._retired.update(_counts(outcome))
            else:
                self._watched.append((sequence, outcome))


def _counts(outcome: Outcome) -> Counter[str]:
    return Counter(
        output_tokens=len(outcome.token_ids), drafted=outcome.drafted, accepted=outcome.accepted
    )


def _card_memory(settings: Settings, plan: m.Plan, budget: m.Budget) -> CardMemory:
    kv_cache = plan.pages * budget.per_page
    other = device_bytes(settings, plan, budget) - budget.weights - kv_cache
    return CardMemory(budget.device_name, budget.weights, kv_cache, other, budget.free)
