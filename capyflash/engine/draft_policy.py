"""How much a round drafts: the effort with the most expected tokens per measured second."""

import functools
import heapq
import itertools
from collections.abc import Callable, Sequence

from capyflash.runtime.messages import Children
from capyflash.runtime.speculation import Effort

_PRIOR_RATE, _PRIOR_RESCUE = 0.7, 0.4
_PRIOR_TRIALS, _PRIOR_RESCUE_TRIALS = 0.5, 2.0
_MEMORY = 0.95
_MEMORY_WITHOUT_DRAFTS = 0.99
_COST_MEMORY = 0.8
_LARGEST_COST_RISE = 1.2
_RETIME_EVERY = 64
_STALE_AFTER = 32
_IDLE_CHOICE_EVERY = 4
_LEAST_COST_OF_A_DRAFT = 0.01
_WORTH_RETIMING = 0.85
"""The share of the best rate from which an effort may be the best once it is timed again."""


class Acceptance:
    """One sequence's recent chances that the likeliest draft after a right token is right, and
    that if it is not, a runner-up is."""

    def __init__(self) -> None:
        self._hits = self._trials = self._rescues = self._rescue_trials = 0.0

    def observe(self, hits: int, misses: int, rescues: int = 0, lost: int = 0) -> None:
        """Of the `misses`, a runner-up was right in `rescues`, and all were wrong in `lost`."""
        # Without drafts the estimate drifts back to the prior, so drafting gets another try.
        memory = _MEMORY if hits or misses else _MEMORY_WITHOUT_DRAFTS
        self._hits = memory * self._hits + hits
        self._trials = memory * self._trials + hits + misses
        memory = _MEMORY if rescues or lost else _MEMORY_WITHOUT_DRAFTS
        self._rescues = memory * self._rescues + rescues
        self._rescue_trials = memory * self._rescue_trials + rescues + lost

    def observe_path(self, children: Children, path: list[int]) -> None:
        """`children` are each column's, with the likeliest last."""
        hits = sum(child == children[parent][-1] for parent, child in itertools.pairwise(path))
        rescues, left = len(path) - 1 - hits, children[path[-1]]
        self.observe(hits, rescues + bool(left), rescues, lost=len(left) > 1)

    def expected_tokens(self, effort: Effort) -> float:
        rate = (self._hits + _PRIOR_RATE * _PRIOR_TRIALS) / (self._trials + _PRIOR_TRIALS)
        if not effort.branches:
            return (1 - rate ** (effort.depth + 1)) / (1 - rate)
        # A drafter that is never right has no useful runners-up either.
        rescues = self._rescues + min(rate, _PRIOR_RESCUE) * _PRIOR_RESCUE_TRIALS
        rescue = rescues / (self._rescue_trials + _PRIOR_RESCUE_TRIALS)
        return _tree_tokens(round(50 * rate) / 50, round(20 * rescue) / 20, effort)


@functools.lru_cache(maxsize=8192)
def _tree_tokens(rate: float, rescue: float, effort: Effort) -> float:
    """What the best tree of that size gives, if every token's children have the same chances."""
    children = (rate, (1 - rate) * rescue * 2 / 3, (1 - rate) * rescue / 3)
    frontier, tokens = [(-1.0, 0)], 0.0
    for _ in range(1 + effort.drafts):
        if not frontier:
            break
        negated, depth = heapq.heappop(frontier)
        tokens -= negated
        for chance in children if depth < effort.depth else ():
            heapq.heappush(frontier, (negated * chance, depth + 1))
    return tokens


class DraftPolicy:
    """Costs move with the context's length, so every so often a close rival is timed again."""

    def __init__(self) -> None:
        self._seconds: dict[int, dict[Effort, float]] = {}
        """For each size of batch. An effort that has been seen but not timed has 0."""
        self._measured_at: dict[tuple[int, Effort], int] = {}
        self._rounds = 0
        self._idle = False

    def choose(
        self, efforts: Sequence[Effort], expected_tokens: Callable[[Effort], float], batch_size: int
    ) -> Effort:
        """`efforts` start with the cheapest."""
        timed = self._seconds.setdefault(batch_size, {})
        if len(efforts) == 1 or not timed.get(efforts[0]):
            return efforts[0]
        self._rounds += 1
        # Where nothing is drafted, choosing takes a share of the round that would show.
        if self._idle and self._rounds % _IDLE_CHOICE_EVERY:
            return efforts[0]
        rates = {e: expected_tokens(e) / (timed.get(e) or _least_cost(e, timed)) for e in efforts}
        best = max(rates, key=rates.__getitem__)
        self._idle = not best.drafts and efforts[-1].depth > 0
        if self._rounds % _RETIME_EVERY:
            return best
        # One slow moment can make any effort look bad, so now and then all of them count as close.
        least = _WORTH_RETIMING * rates[best] * bool(self._rounds % (4 * _RETIME_EVERY))
        rivals = (effort for effort in efforts if rates[effort] >= least)
        return min(rivals, key=lambda effort: self._measured_at.get((batch_size, effort), 0))

    def observe(self, batch_size: int, effort: Effort, seconds: float) -> None:
        """The first round of a shape captures its graph, so it only marks the shape as seen."""
        timed, key = self._seconds.setdefault(batch_size, {}), (batch_size, effort)
        known = timed.get(effort)
        if known and self._rounds - self._measured_at[key] < _STALE_AFTER:
            seconds = min(seconds, _LARGEST_COST_RISE * known)
            seconds = _COST_MEMORY * known + (1 - _COST_MEMORY) * seconds
        timed[effort] = 0.0 if known is None else seconds
        self._measured_at[key] = self._rounds


def _least_cost(effort: Effort, timed: dict[Effort, float]) -> float:
    """Of an effort that has not been timed, going by the lesser ones that have."""
    return max(
        seconds * (1 + _LEAST_COST_OF_A_DRAFT * (effort.drafts - other.drafts))
        for other, seconds in timed.items()
        if other.depth <= effort.depth and other.drafts <= effort.drafts
    )
