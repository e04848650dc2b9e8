"""Output tokens into reasoning, answer text and tool calls."""

import codecs
from collections.abc import Sequence
from dataclasses import dataclass

from capyflash.frontend.calls.markup import CLOSE, CLOSE_TAG, OPEN, OPEN_TAG, spelled_out
from capyflash.frontend.calls.parser import CallParser, Signatures
from capyflash.frontend.events import Event, Reasoning, Text
from capyflash.frontend.stops import StopStrings
from capyflash.frontend.tokenizer import Tokenizer

THINK, END_THINK = "<think>", "</think>"
ANSWER_GAP = "\n\n"


@dataclass(frozen=True, kw_only=True)
class ReplyRules:
    """How to read one reply."""

    stop_tokens: frozenset[int] = frozenset()
    stop: Sequence[str] = ()
    reasoning_stop: Sequence[str] = ()
    min_tokens: int = 0
    """Stop strings are not looked for in so many first tokens."""
    max_seconds: float | None = None
    keep_stop_string: bool = False
    keep_stop_token: bool = False
    keep_special_tokens: bool = False
    split_reasoning: bool = False
    starts_in_reasoning: bool = False
    tools: Signatures | None = None
    """None leaves tool markup as text."""
    single_call: bool = False
    repair_calls: bool = False
    """Take a call that lacks its opening tag, or that ends a turn still in its reasoning."""

    @property
    def may_stop_early(self) -> bool:
        timed = self.max_seconds is not None
        return bool(self.stop or self.reasoning_stop or self.single_call or timed)


class ReplyParser:
    """The result depends on the bytes and control tokens, not on how tokens divide the bytes."""

    def __init__(self, tokenizer: Tokenizer, rules: ReplyRules) -> None:
        self._tokenizer = tokenizer
        self._rules = rules
        tags = [THINK, END_THINK] if rules.split_reasoning else []
        tags += [OPEN_TAG, CLOSE_TAG] if rules.tools is not None else []
        self._tags = {tokenizer.controls[tag]: tag for tag in tags if tag in tokenizer.controls}
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._reasoning = _Reasoning(rules)
        self._answer = _Answer(rules)
        self._tokens = 0
        self.in_reasoning = rules.split_reasoning and rules.starts_in_reasoning
        self.reasoning_tokens = 0

    @property
    def in_answer(self) -> bool:
        """Whether the reasoning, and the blank line after it, are over."""
        partial_character = bool(self._utf8.getstate()[0])
        return self._answer.begun or (partial_character and not self.in_reasoning)

    @property
    def stop_string(self) -> str | None:
        return self._reasoning.stops.matched or self._answer.stops.matched

    @property
    def stopped(self) -> bool:
        return self.stop_string is not None or (self._rules.single_call and self.calls > 0)

    @property
    def calls(self) -> int:
        return self._answer.calls.calls

    @property
    def in_call(self) -> bool:
        return self._answer.calls.in_call

    def feed(self, token: int) -> list[Event]:
        if self.stopped:
            return []
        first, self._tokens = self._tokens == 0, self._tokens + 1
        self._answer.stops.enabled = self._tokens > self._rules.min_tokens
        tag = self._tags.get(token)
        if first and tag == THINK:
            self.in_reasoning = True
        self.reasoning_tokens += self.in_reasoning
        if tag is None:
            if self._is_hidden(token):
                return []
            return self._write(self._utf8.decode(self._tokenizer.token_bytes(token)))

        events = self._write(self._utf8.decode(b"", final=True))
        if tag == END_THINK and (self.in_reasoning or not self._answer.begun):
            self.in_reasoning = False
            self._answer.expect_gap()
            return events + self._reasoning.close()
        if first and tag == THINK:
            return events
        return events + self._write({OPEN_TAG: OPEN, CLOSE_TAG: CLOSE}.get(tag, tag))

    def finish(self, *, turn_ended: bool) -> list[Event]:
        events = self._write(self._utf8.decode(b"", final=True)) + self._reasoning.close()
        if turn_ended and (calls := self._reasoning.take_calls()):
            self._answer = _Answer(self._rules)
            events += self._answer.calls.feed(calls)
        return events + self._reasoning.release() + self._answer.finish(turn_ended)

    def _is_hidden(self, token: int) -> bool:
        if token in self._rules.stop_tokens:
            return not self._rules.keep_stop_token
        return token in self._tokenizer.special and not self._rules.keep_special_tokens

    def _write(self, text: str) -> list[Event]:
        if not text or self.stopped:
            return []
        if self.in_reasoning:
            return self._reasoning.write(text)
        events = self._answer.write(text)
        return self._reasoning.release() + events if events else events


class _Reasoning:
    """Text before `</think>`, less the newlines around it.

    Calls at its end are held back: they are meant to be run if the turn ends with no answer, and
    are only quoted if anything follows.
    """

    def __init__(self, rules: ReplyRules) -> None:
        self.stops = StopStrings(rules.reasoning_stop)
        self._tools = rules.tools if rules.repair_calls else None
        self._calls: CallParser | None = None
        self._held: list[str] = []
        self._newlines = 0
        self._begun = self._closed = False

    def write(self, text: str) -> list[Event]:
        if text == OPEN and self._calls is None and self._tools is not None:
            self._calls = CallParser(self._tools)
            return self._emit(self.stops.flush()) + self.write(text)
        if self._calls is None:
            return self._emit(self.stops.feed(spelled_out(text)))
        if any(isinstance(event, Text) for event in self._calls.feed(text)):
            return self.release() + self.write(text)
        self._held.append(text)
        return []

    def close(self) -> list[Event]:
        self._closed = True
        return self._emit(self.stops.flush())

    def take_calls(self) -> str:
        """The markup held back, if it is whole calls and nothing else."""
        if self._calls is None:
            return ""
        text = any(isinstance(event, Text) for event in self._calls.finish(turn_ended=True))
        if text or self._calls.in_call:
            return ""
        held, self._held, self._calls = "".join(self._held), [], None
        return held

    def release(self) -> list[Event]:
        if not self._held:
            return []
        held, self._held, self._calls = spelled_out("".join(self._held)), [], None
        return self._emit(held if self._closed else self.stops.feed(held))

    def _emit(self, text: str) -> list[Event]:
        body = text.rstrip("\n")
        if not body:
            self._newlines += len(text)
            return []
        shown = "\n" * self._newlines + body if self._begun else body.lstrip("\n")
        self._newlines, self._begun = len(text) - len(body), True
        return [Reasoning(shown)]


class _Answer:
    def __init__(self, rules: ReplyRules) -> None:
        self.stops = StopStrings(rules.stop, rules.keep_stop_string)
        self.calls = CallParser(
            rules.tools or {}, untagged=rules.repair_calls, single=rules.single_call
        )
        self.begun = False
        self._parses_calls = rules.tools is not None
        self._gap = 0
        self._between_tags = False

    def expect_gap(self) -> None:
        self._gap = len(ANSWER_GAP)

    def write(self, text: str) -> list[Event]:
        while self._gap and text.startswith("\n"):
            text, self._gap = text[1:], self._gap - 1
        if not text:
            return []
        self._gap, self.begun = 0, True
        # Stop strings are for the text. A call's arguments may hold them.
        if text in (OPEN, CLOSE):
            self._between_tags = text == OPEN
            text = self.stops.flush() + text
        elif not self._between_tags:
            text = self.stops.feed(text)
        return self._parse(text)

    def finish(self, turn_ended: bool) -> list[Event]:
        return self._parse(self.stops.flush()) + self.calls.finish(turn_ended=turn_ended)

    def _parse(self, text: str) -> list[Event]:
        if self._parses_calls:
            return self.calls.feed(text)
        return [Text(text)] if text else []
