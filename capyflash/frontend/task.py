"""A request ready for the engine, and the listener that turns its tokens into events."""

import time
from array import array
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import msgspec

from capyflash.engine.request import FinishReason, Outcome, Request, Thinking
from capyflash.errors import CapyflashError
from capyflash.frontend.events import Event, Finished, Progress, PromptScore, Score, Text, Token
from capyflash.frontend.reply import ReplyParser, ReplyRules
from capyflash.frontend.token_filter import TokenFilter, TokenLists
from capyflash.frontend.tokenizer import Tokenizer
from capyflash.runtime.picture import Picture
from capyflash.runtime.sampling import Logprobs, Sampling

if TYPE_CHECKING:
    from torch import Tensor

    from capyflash.frontend.constraint import GrammarConstraint
    from capyflash.frontend.grammar import Grammar

Sink = Callable[[list[Event] | CapyflashError], None]
"""Called on the engine's thread. The last call holds `Finished` or is an error."""


@dataclass(frozen=True, kw_only=True)
class Task:
    """Plain data, so that another process can prepare it."""

    prompt: "array[int]"
    sampling: Sampling
    max_new: int | None
    top_logprobs: int | None
    rules: ReplyRules
    thinking: Thinking | None = None
    grammar: "Grammar | None" = None
    pictures: tuple[Picture, ...] = ()
    prompt_logprobs: int | None = None
    penalty_window: int | None = None
    token_lists: TokenLists | None = None

    def reseeded(self, offset: int) -> "Task":
        """The same task with another seed."""
        seed = (self.sampling.seed + offset) % 2**64
        return replace(self, sampling=msgspec.structs.replace(self.sampling, seed=seed))

    def request(
        self, tokenizer: Tokenizer, sink: Sink, constraint: "GrammarConstraint | None"
    ) -> Request:
        listener, lists = _Listener(self, tokenizer, sink), self.token_lists
        return Request(
            prompt=self.prompt,
            listener=listener,
            sampling=self.sampling,
            max_new=self.max_new,
            stop_tokens=self.rules.stop_tokens,
            min_new=self.rules.min_tokens,
            penalty_window=self.penalty_window,
            listener_stops=self.rules.may_stop_early,
            thinking=self.thinking,
            constraint=TokenFilter(lists, tokenizer.count, constraint) if lists else constraint,
            top_logprobs=self.top_logprobs,
            prompt_logits=None if self.prompt_logprobs is None else listener.prompt_logits,
            pictures=self.pictures,
        )


class _Listener:
    def __init__(self, task: Task, tokenizer: Tokenizer, sink: Sink) -> None:
        self._task = task
        self._token_bytes = tokenizer.token_bytes
        self._parser = ReplyParser(tokenizer, task.rules)
        self._time_limit = _TimeLimit(task.rules.max_seconds)
        self._sink = sink

    def prefilled(self, done: int, cached: int) -> None:
        self._sink([Progress(done, cached)])

    def prompt_logits(self, position: int, logits: "Tensor") -> None:
        tokens = self._task.prompt[position + 1 : position + 1 + len(logits)].tolist()
        if not tokens:  # The last row predicts the reply.
            return
        logprobs = logits[: len(tokens)].log_softmax(1)
        chosen = logprobs[list(range(len(tokens))), tokens]
        ranks = (logprobs > chosen[:, None]).sum(1) + 1
        values, ids = logprobs.topk(self._task.prompt_logprobs or 0)
        tops = (
            [*zip(*row, strict=True)] for row in zip(ids.tolist(), values.tolist(), strict=True)
        )
        scores = map(self._score, tokens, map(Logprobs, chosen.tolist(), tops))
        self._sink([*map(PromptScore, scores, ranks.tolist())])

    def token(self, token: int, logprobs: Logprobs | None) -> bool:
        events = self._parser.feed(token)
        if logprobs and self._is_scored(token):
            events.insert(0, self._score(token, logprobs))
        self._sink([Token(token), *events])
        return self._parser.stopped or self._time_limit.check(events)

    def finished(self, outcome: Outcome) -> None:
        if self._time_limit.reached:
            outcome = replace(outcome, finish_reason=FinishReason.OUTPUT_LIMIT)
        parser = self._parser
        events = parser.finish(turn_ended=outcome.finish_reason == FinishReason.STOP_TOKEN)
        finished = Finished(
            outcome, parser.reasoning_tokens, parser.stop_string, parser.calls, parser.in_call
        )
        self._sink([*events, finished])

    def failed(self, error: CapyflashError) -> None:
        self._sink(error)

    def _is_scored(self, token: int) -> bool:
        # Evaluation harnesses find the prompt's scores by counting back one for each output token.
        if self._task.prompt_logprobs is not None and not self._task.rules.split_reasoning:
            return True
        return self._parser.in_answer and token not in self._task.rules.stop_tokens

    def _score(self, token: int, logprobs: Logprobs) -> Score:
        top = [(self._token_bytes(other), logprob) for other, logprob in logprobs.top]
        top_ids = tuple(other for other, _ in logprobs.top)
        return Score(self._token_bytes(token), logprobs.chosen, top, token, top_ids)


class _TimeLimit:
    """Editors give a suggestion little time, but want at least one whole line of it."""

    def __init__(self, seconds: float | None) -> None:
        self._seconds = seconds
        self._deadline: float | None = None
        self._has_line = False
        self.reached = False

    def check(self, events: list[Event]) -> bool:
        """Called with the events of each token. The first token starts the clock."""
        if self._seconds is not None:
            self._deadline = self._deadline or time.monotonic() + self._seconds
            self._has_line |= any(isinstance(e, Text) and "\n" in e.text for e in events)
            self.reached = self._has_line and time.monotonic() >= self._deadline
        return self.reached
