"""A grammar as token masks for the engine."""

import re

from llguidance import LLMatcher, LLTokenizer

from capyflash.frontend.calls.markup import OPEN_TAG
from capyflash.frontend.grammar import Grammar, refusal
from capyflash.frontend.reply import ANSWER_GAP, END_THINK
from capyflash.frontend.schema.lark import LIMITS
from capyflash.frontend.tokenizer import Tokenizer

_LEAD_IN = re.compile(r"([^{\[]*(:|```\w*))?\s*")
"""A prefill such as "Answer:" or a code fence announces the answer, and is no part of it."""


class GrammarCompiler:
    def __init__(self, definition: bytes, tokenizer: Tokenizer, end_tokens: frozenset[int]) -> None:
        self._tokenizer = tokenizer
        self._trie = LLTokenizer(definition.decode(), tokenizer.count, sorted(end_tokens))

    def compile(self, grammar: Grammar) -> "GrammarConstraint":
        matcher = LLMatcher(self._trie, grammar.source, log_level=0, limits=LIMITS)
        prefill = self._tokenizer.encode_text(grammar.prefill)
        if prefill and not matcher.is_error():
            if matcher.validate_tokens(prefill) == len(prefill):
                matcher.consume_tokens(prefill)
            elif not _LEAD_IN.fullmatch(grammar.prefill):
                reason = (
                    "the last assistant message does not begin such an answer; change or drop it"
                )
                raise refusal(grammar.param, reason, "unsupported_output_combination")
        matcher.compute_bitmask()  # Only this finds out that no text fits the grammar.
        _require_working(matcher, grammar.param)
        return GrammarConstraint(matcher, grammar, self._tokenizer)


class GrammarConstraint:
    """Leaves the reasoning free, forces the blank line after it, then follows the grammar."""

    def __init__(self, matcher: LLMatcher, grammar: Grammar, tokenizer: Tokenizer) -> None:
        self._matcher = matcher
        self._param = grammar.param
        self._mask_bytes = 4 * -(-tokenizer.count // 32)
        self._only_calls = grammar.only_calls
        # The grammar starts after these: first any text up to each of the marks, then the gap.
        marks = [END_THINK] * grammar.after_reasoning + [OPEN_TAG] * grammar.only_calls
        self._marks = [tokenizer.controls[mark] for mark in marks]
        has_gap = grammar.after_reasoning and not grammar.only_calls
        self._gap = tokenizer.encode_text(ANSWER_GAP) if has_gap else []
        self._passed = [0]
        """After each token, how many of those and of the grammar's tokens have been passed."""

    def allowed(self) -> bytes | None:
        if self._passed[-1] < len(self._marks):
            return None
        if gap := self._gap_left():
            return (1 << gap[0]).to_bytes(self._mask_bytes, "little")
        mask = self._matcher.compute_bitmask()
        _require_working(self._matcher, self._param)
        return mask

    def certain(self) -> list[int]:
        if self._passed[-1] < len(self._marks):
            return []
        return self._gap_left() + self._matcher.compute_ff_tokens()

    def advance(self, token: int) -> None:
        passed = self._passed[-1]
        counts = passed >= len(self._marks) or token == self._marks[passed]
        self._passed.append(passed + counts)
        if self._matcher_took_last():
            self._matcher.consume_token(token)

    def retreat(self) -> None:
        if self._matcher_took_last():
            self._matcher.rollback(1)
        self._passed.pop()

    def _gap_left(self) -> list[int]:
        return self._gap[self._passed[-1] - len(self._marks) :]

    def _matcher_took_last(self) -> bool:
        """The mark that opens a call is also the grammar's first token."""
        before, after = self._passed[-2:]
        return after > before >= len(self._marks) + len(self._gap) - self._only_calls


def _require_working(matcher: LLMatcher, param: str) -> None:
    """A matcher that has run out of its resources would end the reply early."""
    if matcher.is_error():
        raise refusal(param, matcher.get_error())
