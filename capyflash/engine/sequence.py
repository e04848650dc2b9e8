"""One request's progress: which token comes next, and where its reply ends."""

import functools
import logging
import time
from array import array
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from msgspec.structs import replace

from capyflash.engine.cache.chats import Chat
from capyflash.engine.cache.pages import Page
from capyflash.engine.cache.snapshot import TOKEN_BYTES, Kind, as_key
from capyflash.engine.draft_policy import Acceptance
from capyflash.engine.guide import Guide, Verdict
from capyflash.engine.ngram import Ngrams
from capyflash.engine.request import FinishReason, Outcome, Request
from capyflash.errors import CapyflashError, RequestError
from capyflash.ops.candidates import NO_TOKEN
from capyflash.runtime.messages import Columns
from capyflash.runtime.picture import Picture
from capyflash.runtime.sampling import Logprobs

log = logging.getLogger(__name__)


class Sequence:
    def __init__(self, request: Request, max_context: int, copies: bool = False):
        self.request = request
        self.tokens = array("I", request.prompt)
        self.prompt_length = len(request.prompt)
        self.limit = request.limit(max_context)
        self.arrived = time.monotonic()
        self.outcome = Outcome(FinishReason.CANCELLED, [], self.prompt_length)
        self.done = False

        self.seq_id = -1
        self.pages: list[Page] = []
        self.swapped_pages = 0
        self.consumed = 0
        """Tokens whose state the model holds, once `commit` more have been folded in."""
        self.commit = self.skipped = 0
        self.new_tokens: list[int] = []
        self.forced: deque[int] = deque()
        self.settled = True
        """Whether `consumed`, `commit` and `new_tokens` describe what the ranks hold."""
        self.key = as_key(self.tokens, request.pictures)
        self.marks: dict[int, Kind] | None = None
        """Snapshots still to take in the prompt; None if it has nothing to do with the cache."""
        self.kept = 0
        self.chat: Chat | None = None
        self.acceptance = Acceptance()
        self.ngrams = (
            Ngrams(self.tokens, self.key, self.prompt_length + self.limit) if copies else None
        )
        self.guide: Guide | None = None
        self.certain: list[int] = []
        """The tokens that its constraint will force next, as far as that is known."""

        self._reasoning = request.thinking
        self._first_token_at = 0.0
        self._undelivered: deque[Callable[[], object]] = deque()

    @property
    def prefilling(self) -> bool:
        return self.consumed < self.prompt_length

    @property
    def remaining(self) -> int:
        return self.limit - len(self.outcome.token_ids)

    @property
    def may_draft(self) -> bool:
        """Not if its constraint takes none, nor after a round that gave it no token."""
        return bool(self.new_tokens) and (not self.guide or self.guide.takes_drafts)

    @property
    def needs_drafts_shown(self) -> bool:
        """Whether the host has anything to say about single columns before they are drawn."""
        watches = self.request.top_logprobs is not None and self.unsampled(0) is not None
        return bool(self.guide or self.banned(0) or watches)

    def banned(self, depth: int) -> frozenset[int]:
        """The tokens that may not be drawn after so many drafts."""
        guarded = self._reasoning and self._reasoning.guard_first_token
        least = max(self.request.min_new, int(bool(guarded)))
        return (
            self.request.stop_tokens if len(self.outcome.token_ids) + depth < least else frozenset()
        )

    def unsampled(self, depth: int) -> int | None:
        """A token that may be output after so many drafts, in place of the one drawn."""
        if depth < len(self.forced):
            return self.forced[depth]
        return next(iter(self._reasoning.close_on_stop), None) if self._reasoning else None

    def page_numbers(self, first: int = 0) -> list[int]:
        return [page.place[1] for page in self.pages[first:]]

    def key_of(self, length: int) -> bytes:
        return self.key[: TOKEN_BYTES * length] + as_key(self.tokens[self.prompt_length : length])

    def pictures_before(self, stop: int) -> tuple[Picture, ...]:
        """Those of the next prefill chunk. The ranks still hold one that the last chunk began."""
        resumed = self.consumed == self.outcome.cached_tokens
        return tuple(
            picture if resumed or picture.start >= self.consumed else replace(picture, pixels=b"")
            for picture in self.request.pictures
            if picture.start < stop and picture.stop > self.consumed
        )

    def note_prefill(self) -> None:
        self._notify(self.request.listener.prefilled, self.consumed, self.outcome.cached_tokens)

    def take(
        self,
        columns: Columns,
        verdicts: dict[int, Verdict] | None,
        logprobs_of: Callable[[int, int], Logprobs | None],
    ) -> list[int]:
        """Outputs tokens for as long as the step had them as drafts; returns those columns.

        With a constraint, a sample counts only if its column has a verdict, and so had its mask.
        """
        self.new_tokens, self.certain, path = [], [], []
        children, scored = columns.children(), self.request.top_logprobs is not None
        column: int | None = 0
        while column is not None and not self.done:
            verdict = verdicts.get(column) if verdicts else None
            if not (self.forced or verdict or verdicts is None):
                break
            sample = columns.samples[column]
            forced = bool(self.forced)
            unsampled = [*self.forced] or self._instead_of(sample)
            token = unsampled[0] if unsampled else sample
            if token == NO_TOKEN:
                self.fail(RequestError("the output constraint allows no token here; loosen it"))
                break
            logprobs = logprobs_of(column, token) if scored else None
            if scored and not logprobs:
                break
            self.forced = deque(unsampled[1:])
            self._output(token, forced, logprobs)
            self.certain = verdict.certain[1:] if verdict and verdict.certain[:1] == [token] else []
            path.append(column)
            column = next((c for c in children[column] if columns.tokens[c] == token), None)
        return path

    def finish(self, reason: FinishReason) -> None:
        if not self.done:
            self.done, self.outcome.finish_reason = True, reason
            self._notify(self.request.listener.finished, self.outcome)

    def fail(self, error: CapyflashError) -> None:
        if not self.done:
            self.done = True
            self._notify(self.request.listener.failed, error)

    def deliver(self) -> bool:
        """Tells the listener what has happened since the last call; returns its last answer."""
        answer = None
        while self._undelivered:
            try:
                answer = self._undelivered.popleft()()
            except Exception:
                log.exception("a request's listener failed")
                self._undelivered.clear()
                self.done = True
                with suppress(Exception):  # Nothing more can be done for it.
                    bug = RequestError("capyflash has a bug; its log says where", "internal_error")
                    self.request.listener.failed(bug)
        return bool(answer)

    def _notify(self, callback: Callable[..., object], *args: object) -> None:
        self._undelivered.append(functools.partial(callback, *args))

    def _instead_of(self, sample: int) -> list[int]:
        """A reply that would stop inside its reasoning closes that instead."""
        reasoning = self._reasoning
        if (
            reasoning
            and sample in self.request.stop_tokens
            and reasoning.call_close != self.tokens[-1]
        ):
            return [*reasoning.close_on_stop]
        return []

    def _output(self, token: int, forced: bool, logprobs: Logprobs | None) -> None:
        request, outcome, now = self.request, self.outcome, time.perf_counter()
        self._first_token_at = self._first_token_at or now
        outcome.decode_seconds = now - self._first_token_at
        for tokens in (self.tokens, self.new_tokens, outcome.token_ids):
            tokens.append(token)
        if self.guide:
            self.guide.hear(token)
        self._notify(request.listener.token, token, logprobs)

        if request.listener_stops and self.deliver():
            self.finish(FinishReason.STOP_STRING)
        elif token in request.stop_tokens and not forced:
            self.finish(FinishReason.STOP_TOKEN)
        elif not self.remaining:
            own_limit = self.limit == request.max_new
            self.finish(FinishReason.OUTPUT_LIMIT if own_limit else FinishReason.CONTEXT_CAPACITY)
        elif reasoning := self._reasoning:
            if token == reasoning.close:
                self._reasoning = None
            elif len(outcome.token_ids) == reasoning.budget and not self.forced:
                self.forced.extend(reasoning.wrap_up)
