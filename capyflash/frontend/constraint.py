"""A grammar as token masks for the engine."""

import re
from collections import deque

from llguidance import LLMatcher, LLTokenizer

from capyflash.errors import RequestError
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
        constraint = GrammarConstraint(matcher, grammar, self._tokenizer)
        if error := constraint.failure():
            raise error
        return constraint


class GrammarConstraint:
    """Leaves the reasoning free, forces the blank line after it, then follows the grammar."""

    def __init__(self, matcher: LLMatcher, grammar: Grammar, tokenizer: Tokenizer) -> None:
        self._matcher = matcher
        self._param = grammar.param
        self._mask_bytes = 4 * -(-tokenizer.count // 32)
        self._close = tokenizer.controls[END_THINK] if grammar.after_reasoning else None
        self._trigger = tokenizer.controls[OPEN_TAG] if grammar.only_calls else None
        has_gap = grammar.after_reasoning and not grammar.only_calls
        self._gap = deque(tokenizer.encode_text(ANSWER_GAP) if has_gap else ())

    def allowed(self) -> bytes | None:
        if self._close is not None or self._trigger is not None:
            return None
        if self._gap:
            return (1 << self._gap[0]).to_bytes(self._mask_bytes, "little")
        return self._matcher.compute_bitmask()

    def advance(self, token: int) -> None:
        if self._close is not None:
            if token == self._close:
                self._close = None
        elif self._gap:
            self._gap.popleft()
        elif self._trigger in (None, token):
            self._trigger = None
            self._matcher.consume_token(token)

    def failure(self) -> RequestError | None:
        """A matcher that runs out of its resources ends the reply early, which must be reported."""
        return refusal(self._param, self._matcher.get_error()) if self._matcher.is_error() else None
