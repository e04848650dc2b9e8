"""A request ready for the engine, and the listener that turns its tokens into events."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import msgspec

from capyflash.engine.request import FinishReason, Outcome, Request, Thinking
from capyflash.errors import CapyflashError
from capyflash.frontend.events import Event, Finished, Progress, Score, Token
from capyflash.frontend.reply import ReplyParser, ReplyRules
from capyflash.frontend.tokenizer import Tokenizer
from capyflash.runtime.picture import Picture
from capyflash.runtime.sampling import Logprobs, Sampling

if TYPE_CHECKING:
    from capyflash.frontend.constraint import GrammarConstraint
    from capyflash.frontend.grammar import Grammar

Sink = Callable[[list[Event] | CapyflashError], None]
"""Called on the engine's thread. The last call holds `Finished` or is an error."""


@dataclass(frozen=True, kw_only=True)
class Task:
    """Plain data, so that another process can prepare it."""

    prompt: list[int]
    sampling: Sampling
    max_new: int | None
    top_logprobs: int | None
    rules: ReplyRules
    thinking: Thinking | None = None
    grammar: "Grammar | None" = None
    pictures: tuple[Picture, ...] = ()

    def reseeded(self, offset: int) -> "Task":
        """Another draw of the same reply."""
        seed = (self.sampling.seed + offset) % 2**64
        return replace(self, sampling=msgspec.structs.replace(self.sampling, seed=seed))

    def request(
        self, tokenizer: Tokenizer, sink: Sink, constraint: "GrammarConstraint | None"
    ) -> Request:
        return Request(
            prompt=self.prompt,
            listener=_Listener(tokenizer, self.rules, sink, constraint),
            sampling=self.sampling,
            max_new=self.max_new,
            stop_tokens=self.rules.stop_tokens,
            listener_stops=self.rules.may_stop_early,
            thinking=self.thinking,
            constraint=constraint,
            top_logprobs=self.top_logprobs,
            pictures=self.pictures,
        )


class _Listener:
    def __init__(
        self,
        tokenizer: Tokenizer,
        rules: ReplyRules,
        sink: Sink,
        constraint: "GrammarConstraint | None",
    ) -> None:
        self._token_bytes = tokenizer.token_bytes
        self._stop_tokens = rules.stop_tokens
        self._parser = ReplyParser(tokenizer, rules)
        self._sink = sink
        self._constraint = constraint

    def prefilled(self, done: int, cached: int) -> None:
        self._sink([Progress(done, cached)])

    def token(self, token: int, logprobs: Logprobs | None) -> bool:
        events = self._parser.feed(token)
        if logprobs and self._parser.in_answer and token not in self._stop_tokens:
            top = [(self._token_bytes(other), logprob) for other, logprob in logprobs.top]
            events.insert(0, Score(self._token_bytes(token), logprobs.chosen, top))
        self._sink([Token(token), *events])
        return self._parser.stopped

    def finished(self, outcome: Outcome) -> None:
        if self._constraint and (error := self._constraint.failure()):
            self._sink(error)
            return
        parser = self._parser
        events = parser.finish(turn_ended=outcome.finish_reason == FinishReason.STOP_TOKEN)
        finished = Finished(
            outcome, parser.reasoning_tokens, parser.stop_string, parser.calls, parser.in_call
        )
        self._sink([*events, finished])

    def failed(self, error: CapyflashError) -> None:
        self._sink(error)
