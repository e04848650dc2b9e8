"""One request's progress: which token comes next, and where its reply ends."""

import functools
import logging
import time
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress

from msgspec.structs import replace

from capyflash.engine.cache.chats import Chat
from capyflash.engine.cache.pages import Page
from capyflash.engine.cache.snapshot import TOKEN_BYTES, Kind, as_key
from capyflash.engine.draft_policy import Acceptance
from capyflash.engine.ngram import NgramIndex
from capyflash.engine.request import FinishReason, Outcome, Request
from capyflash.errors import CapyflashError, RequestError
from capyflash.executor.host_sampler import WholeRow, needs_whole_rows
from capyflash.runtime.picture import Picture
from capyflash.runtime.sampling import Logprobs

log = logging.getLogger(__name__)


class _Logits:
    """One column's whole row, fetched from the ranks at most once and only if it is needed."""

    def __init__(self, fetch: Callable[[int], WholeRow], column: int):
        self._fetch, self._column = fetch, column
        self._row: WholeRow | None = None

    def __call__(self) -> WholeRow:
        self._row = self._row or self._fetch(self._column)
        return self._row


class Sequence:
    def __init__(self, request: Request, max_context: int, ngram_matches: tuple[int, ...] = ()):
        self.request = request
        self.tokens = list(request.prompt)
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
        self.commit = 0
        self.new_tokens: list[int] = []
        self.forced: deque[int] = deque()
        self.settled = True
        """Whether `consumed`, `commit` and `new_tokens` describe what the ranks hold."""
        self.key = as_key(request.prompt, request.pictures)
        self.marks: dict[int, Kind] | None = None
        """Snapshots still to take in the prompt; None if it has nothing to do with the cache."""
        self.kept = 0
        self.chat: Chat | None = None
        self.acceptance = Acceptance()
        self.ngrams = NgramIndex(self.tokens, ngram_matches) if ngram_matches else None

        self._reasoning = request.thinking
        self._counts: Counter[int] = Counter()
        self._whole_rows = needs_whole_rows(request.sampling) or request.penalty_window is not None
        self._first_token_at = 0.0
        self._undelivered: deque[Callable[[], object]] = deque()

    @property
    def prefilling(self) -> bool:
        return self.consumed < self.prompt_length

    @property
    def remaining(self) -> int:
        return self.limit - len(self.outcome.token_ids)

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

    def take(self, inputs: list[int], samples: list[int], row: Callable[[int], WholeRow]) -> int:
        """Outputs tokens for as long as they were the step's next input; returns how many.

        `samples[i]` is the device's draw after `inputs[: i + 1]`, and `row(i)` its logits.
        """
        self.new_tokens = []
        try:
            for column, sample in enumerate(samples):
                logits = _Logits(row, column)
                forced = bool(self.forced)
                token = self.forced.popleft() if forced else self._choose(sample, logits)
                top = self.request.top_logprobs
                self._output(token, forced, None if top is None else logits().logprobs(token, top))
                if self.done or inputs[column + 1 : column + 2] != [token]:
                    break
        except RequestError as error:
            self.settled = False
            self.fail(error)
        return len(self.new_tokens)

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

    @functools.cached_property
    def _prompt_tokens(self) -> set[int]:
        request = self.request
        return set(request.prompt) if request.sampling.repetition_penalty != 1 else set()

    def _history(self) -> tuple[set[int], Counter[int]]:
        """The prompt's tokens and the counts of the output's, as far back as the penalties see."""
        if self.request.penalty_window is None:
            return self._prompt_tokens, self._counts
        first = max(0, len(self.tokens) - self.request.penalty_window)
        output = self.tokens[max(first, self.prompt_length) :]
        return set(self.tokens[first : self.prompt_length]), Counter(output)

    def _choose(self, sample: int, logits: Callable[[], WholeRow]) -> int:
        request, reasoning = self.request, self._reasoning
        guarded = reasoning and reasoning.guard_first_token and not self.outcome.token_ids
        too_short = len(self.outcome.token_ids) < request.min_new
        banned = request.stop_tokens if guarded or too_short else frozenset()
        allowed = request.constraint.allowed() if request.constraint else None
        # A mask changes which tokens top-k and top-p keep, but not the best of those it allows.
        masked = allowed is not None and (request.sampling.temperature or not _has(allowed, sample))
        if self._whole_rows or masked or sample in banned:
            history = self._history()
            sample = logits().draw(request.sampling, len(self.tokens), *history, allowed, banned)
        unfinished = reasoning and reasoning.call_close != self.tokens[-1]
        if reasoning and unfinished and reasoning.close_on_stop and sample in request.stop_tokens:
            self.forced.extend(reasoning.close_on_stop)
            return self.forced.popleft()
        return sample

    def _output(self, token: int, forced: bool, logprobs: Logprobs | None) -> None:
        request, outcome, now = self.request, self.outcome, time.perf_counter()
        self._first_token_at = self._first_token_at or now
        outcome.decode_seconds = now - self._first_token_at
        for tokens in (self.tokens, self.new_tokens, outcome.token_ids):
            tokens.append(token)
        self._counts[token] += 1
        if request.constraint:
            request.constraint.advance(token)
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


def _has(mask: bytes, token: int) -> bool:
    return token < 8 * len(mask) and bool(mask[token >> 3] >> (token & 7) & 1)
