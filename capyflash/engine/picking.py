"""Ends a step: gives the ranks each sequence's masks, has them draw, and reads the results."""

import functools
import time
from typing import Any, Protocol

from capyflash.engine.guide import Verdict
from capyflash.engine.sequence import Sequence
from capyflash.errors import RequestError
from capyflash.ops.sampling import SCORED_CANDIDATES
from capyflash.runtime import messages as m
from capyflash.runtime.sampling import Logprobs
from capyflash.sizes import ceil_div

_ANYTHING = Verdict(None, [])


class Executor(Protocol):
    """The part of `Ranks` that scheduling needs."""

    is_asynchronous: bool

    def run(self, step: m.Step) -> None: ...
    def finish(self) -> list[m.Columns]: ...
    def logits(self, step: m.GatherLogits | m.ScoreRows) -> Any: ...


class Picking:
    """One step's. A sequence that draws nothing in it is None."""

    def __init__(
        self, ranks: Executor, sequences: list[Sequence | None], width: int, token_count: int
    ):
        self._ranks, self._sequences, self._width = ranks, sequences, width
        self._mask_bytes = ceil_div(token_count, 8)
        self._trees: list[m.Columns] = []
        self._verdicts: dict[int, dict[int, Verdict]] = {}
        self._watched: dict[int, int] = {}
        self.waited = 0.0
        """The seconds spent on waiting for masks."""
        self.ran_ahead = False

    def show_drafts(self, counts: list[int]) -> None:
        """The round must show them. Their masks are then made while it goes on."""
        self._trees = [*map(m.Columns.first, self._ranks.finish(), counts)]
        for sequence, tree in zip(self._sequences, self._trees, strict=True):
            if sequence and sequence.guide:
                sequence.guide.explore(tree)

    def draw(self, patience: float, may_run_ahead: bool = False) -> None:
        """Masks that take longer than `patience` are left out, and so are their columns."""
        started, tops = time.monotonic(), []
        masks: dict[int, bytes] = {}
        for index, sequence in enumerate(self._sequences):
            if not sequence:
                continue
            if sequence.guide:
                self._verdicts[index] = _verdicts(sequence, started + patience, patience)
            if sequence.needs_drafts_shown:
                masks |= self._describe_columns(index, sequence)
            if (top := sequence.request.top_logprobs) is not None:
                tops.append(top if top <= SCORED_CANDIDATES else 0)
        self.waited = time.monotonic() - started
        # Running ahead commits the round, which is right only if it gives a token.
        self.ran_ahead = may_run_ahead and all(self._verdicts.values())
        self._ranks.run(m.Draw(masks, max(tops, default=None), self._watched, self.ran_ahead))

    def take(self, index: int, columns: m.Columns) -> list[int]:
        """Has the sequence output what it can; returns the columns that it went through."""
        sequence = self._sequences[index]
        assert sequence
        logprobs = functools.partial(
            self._logprobs, index, columns, sequence.request.top_logprobs or 0
        )
        return sequence.take(columns, self._verdicts.get(index), logprobs)

    def _describe_columns(self, index: int, sequence: Sequence) -> dict[int, bytes]:
        """Notes the tokens that may replace the samples, and returns the masks."""
        masks, verdicts = {}, self._verdicts.get(index, {})
        for column, depth in enumerate(self._trees[index].depths() if self._trees else [0]):
            row, allowed = index * self._width + column, verdicts.get(column, _ANYTHING).allowed
            if banned := sequence.banned(depth):
                allowed = self._without(allowed, banned)
            if allowed is not None:
                masks[row] = allowed[: self._mask_bytes].ljust(self._mask_bytes, b"\0")
            if (token := sequence.unsampled(depth)) is not None:
                self._watched[row] = token
        return masks

    def _without(self, allowed: bytes | None, tokens: frozenset[int]) -> bytes:
        mask = bytearray(b"\xff" * self._mask_bytes if allowed is None else allowed)
        for token in tokens:
            if token < 8 * len(mask):
                mask[token >> 3] &= ~(1 << (token & 7))
        return bytes(mask)

    def _logprobs(
        self, index: int, columns: m.Columns, top: int, column: int, token: int
    ) -> Logprobs | None:
        """None if the ranks were not told to look at this token."""
        row, scores = index * self._width + column, columns.scores[column]
        if token not in (columns.samples[column], self._watched.get(row)):
            return None
        if top <= SCORED_CANDIDATES:
            chosen = scores.sample if token == columns.samples[column] else scores.watched
            return Logprobs(chosen, scores.top[:top])
        # No route asks for so many. Tools that compare whole distributions do.
        logprobs = self._ranks.logits(m.GatherLogits(row)).log_softmax(0)
        values, ids = logprobs.topk(min(top, len(logprobs)))
        return Logprobs(float(logprobs[token]), [*zip(ids.tolist(), values.tolist(), strict=True)])


def _verdicts(sequence: Sequence, deadline: float, patience: float) -> dict[int, Verdict]:
    assert sequence.guide
    try:
        return sequence.guide.verdicts(deadline, patience)
    except RequestError as error:
        sequence.fail(error)
        return {}
