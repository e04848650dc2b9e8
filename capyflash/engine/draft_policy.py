"""How many neural drafts a round asks for: the most expected tokens per measured second."""

from collections.abc import Iterable

_PRIOR_RATE = 0.7
_PRIOR_TRIALS = 0.5
_MEMORY = 0.95
_MEMORY_WITHOUT_DRAFTS = 0.98
_COST_MEMORY = 0.8
_LARGEST_COST_RISE = 1.2
_RETIME_EVERY = 64
_STALE_AFTER = 32


class Acceptance:
    """One sequence's recent chance that a draft is right, given that those before it were."""

    def __init__(self) -> None:
        self._hits = self._trials = 0.0

    def observe(self, drafted: int, accepted: int) -> None:
        # Without drafts the estimate drifts back to the prior, so drafting gets another try.
        memory = _MEMORY if drafted else _MEMORY_WITHOUT_DRAFTS
        self._hits = memory * self._hits + accepted
        self._trials = memory * self._trials + accepted + (accepted < drafted)

    def expected_tokens(self, depth: int) -> float:
        rate = (self._hits + _PRIOR_RATE * _PRIOR_TRIALS) / (self._trials + _PRIOR_TRIALS)
        return (1 - rate ** (depth + 1)) / (1 - rate)


class DraftPolicy:
    """Costs move with the context's length, so every so often the stalest is measured again."""

    def __init__(self, depths: tuple[int, ...]):
        self._depths = depths
        self._seconds: dict[tuple[int, int], float] = {}
        self._measured_at: dict[tuple[int, int], int] = {}
        self._rounds = 0

    def depth(self, sequences: Iterable[Acceptance], batch_size: int) -> int:
        sequences = list(sequences)
        if not sequences:
            return 0
        if len(self._depths) == 1:
            return self._depths[0]
        self._rounds += 1
        if self._rounds % _RETIME_EVERY == 0:
            return min(self._depths, key=lambda n: self._measured_at.get((batch_size, n), 0))

        def rate(depth: int) -> float:
            seconds = self._seconds.get((batch_size, depth))
            tokens = sum(sequence.expected_tokens(depth) for sequence in sequences)
            return tokens / seconds if seconds else float("inf")

        return max(reversed(self._depths), key=rate)

    def observe(self, batch_size: int, depth: int, seconds: float) -> None:
        """The first round of a shape captures its graph, so it only marks the shape as seen."""
        key = (batch_size, depth)
        known = self._seconds.get(key)
        if known and self._rounds - self._measured_at[key] < _STALE_AFTER:
            seconds = min(seconds, _LARGEST_COST_RISE * known)
            seconds = _COST_MEMORY * known + (1 - _COST_MEMORY) * seconds
        self._seconds[key] = 0.0 if known is None else seconds
        self._measured_at[key] = self._rounds
