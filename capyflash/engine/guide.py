"""Works out a constraint's masks on a thread of its own, while the GPU runs the forward pass."""

import logging
import time
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import NamedTuple

from capyflash.engine.request import Constraint
from capyflash.errors import RequestError
from capyflash.runtime.messages import Columns

log = logging.getLogger(__name__)

LIMIT_SECONDS = 10.0
"""A constraint that takes longer than this over one token ends its request."""


class Verdict(NamedTuple):
    """What a constraint says of the token after one column."""

    allowed: bytes | None
    certain: list[int]
    """The tokens of the text that must come next, if there is any."""


class Guide:
    """Only its thread calls the constraint. The engine never waits for it beyond a deadline."""

    def __init__(self, constraint: Constraint, stop_tokens: frozenset[int], drafts: bool):
        """`drafts` says whether rounds have room for any."""
        self._constraint, self._stop_tokens, self._looks_ahead = constraint, stop_tokens, drafts
        self._thread = ThreadPoolExecutor(1, "capyflash-grammar")
        self._unheard: list[int] = []
        self._anchor: Future[Verdict] | None = None
        self._asked_at = self._seconds = 0.0
        self._drafts: Future[None] | None = None
        self._verdicts: dict[int, Verdict] = {}
        self.slow = False
        """A slow guide's sequence joins a round only once its mask is known, without drafts."""
        self.ask()

    @property
    def takes_drafts(self) -> bool:
        return not self.slow and self._constraint.reversible

    def hear(self, token: int) -> None:
        self._unheard.append(token)
        self._anchor = None

    def ask(self) -> Future[Verdict]:
        """Starts on the token after all those heard, unless that has been done."""
        if not self._anchor:
            self._anchor = self._thread.submit(self._advance, self._unheard)
            self._unheard, self._asked_at = [], time.monotonic()
        return self._anchor

    def is_late(self, seconds: float) -> bool:
        return not self.ask().done() and time.monotonic() - self._asked_at > seconds

    def is_ready(self, patience: float = 0) -> bool:
        """Whether the next mask is known. Raises `RequestError` if it never will be."""
        anchor = self.ask()
        if not anchor.done() and wait([anchor], patience).not_done:
            if self.is_late(LIMIT_SECONDS):
                raise RequestError(
                    f"the output constraint took over {LIMIT_SECONDS:g} s for a token; simplify it"
                )
            return False
        if error := anchor.exception():
            if isinstance(error, RequestError):
                raise error
            log.error("an output constraint failed", exc_info=error)
            raise RequestError("capyflash has a bug; its log says where", "internal_error")
        return True

    def explore(self, columns: Columns) -> None:
        """Starts on the masks after a round's drafts."""
        self._verdicts = {}
        self._drafts = self._thread.submit(self._walk, self.ask(), columns, self._verdicts)

    def verdicts(self, deadline: float, patience: float) -> dict[int, Verdict]:
        """Those that are known by the deadline, by column. A draft that is not allowed has none."""
        drafts, self._drafts = self._drafts, None
        if drafts:
            wait([drafts], deadline - time.monotonic())
        ready = self.is_ready(deadline - time.monotonic())
        found, self._verdicts = dict(self._verdicts), {}
        self.slow = not ready or self._seconds > patience
        return {**found, 0: self.ask().result()} if ready else {}

    def close(self) -> None:
        self._verdicts = {}
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _advance(self, tokens: list[int]) -> Verdict:
        started = time.monotonic()
        for token in tokens:
            self._constraint.advance(token)
        verdict = self._verdict()
        self._seconds = time.monotonic() - started
        return verdict

    def _verdict(self) -> Verdict:
        allowed, looks_ahead = self._constraint.allowed(), self._looks_ahead and self.takes_drafts
        return Verdict(allowed, self._constraint.certain() if looks_ahead else [])

    def _walk(
        self, anchor: Future[Verdict], columns: Columns, verdicts: dict[int, Verdict]
    ) -> None:
        children = columns.children()

        def visit(column: int, verdict: Verdict) -> None:
            for child in reversed(children[column]):  # the likeliest first
                token = columns.tokens[child]
                wanted = verdicts is self._verdicts and self._constraint.reversible
                if wanted and token not in self._stop_tokens and _has(verdict.allowed, token):
                    self._constraint.advance(token)
                    try:
                        verdicts[child] = self._verdict()
                        visit(child, verdicts[child])
                    finally:
                        self._constraint.retreat()

        visit(0, anchor.result())


def _has(mask: bytes | None, token: int) -> bool:
    if mask is None:
        return token >= 0
    return 0 <= token < 8 * len(mask) and bool(mask[token >> 3] >> (token & 7) & 1)
