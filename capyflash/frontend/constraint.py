"""A grammar as token masks for the engine."""

import functools
import re
from collections.abc import Callable
from contextlib import suppress

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from capyflash.errors import RequestError
from capyflash.frontend.calls.markup import OPEN_TAG
from capyflash.frontend.grammar import Grammar, refusal
from capyflash.frontend.reply import ANSWER_GAP, END_THINK
from capyflash.frontend.schema.lark import LIMITS
from capyflash.frontend.tokenizer import Tokenizer

_LEAD_IN = re.compile(r"([^{\[]*(:|```\w*))?\s*")
"""A prefill such as "Answer:" or a code fence announces the answer, and is no part of it."""
_LOOKAHEAD_TOKENS = 16
_MOST_SPELLINGS = 32
"""No more tokens than this can all begin one text."""


class GrammarCompiler:
    def __init__(self, definition: bytes, tokenizer: Tokenizer, end_tokens: frozenset[int]) -> None:
        self._tokenizer = tokenizer
        self._trie = LLTokenizer(definition.decode(), tokenizer.count, sorted(end_tokens))

    def compile(self, grammar: Grammar) -> "GrammarConstraint":
        parser = _Parser(functools.partial(self._start, grammar), self._trie, grammar.param)
        return GrammarConstraint(parser, grammar, self._tokenizer)

    def _start(self, grammar: Grammar) -> LLMatcher:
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
        return matcher


class _Parser:
    """A matcher that survives its drafts.

    One that has failed stays so, and one whose grammar has `stop=` or `max_tokens=` fails at its
    first rollback. It is then made anew from the tokens that remain.
    """

    def __init__(self, start: Callable[[], LLMatcher], trie: LLTokenizer, param: str) -> None:
        self._start, self._trie, self._param = start, trie, param
        self._matcher: LLMatcher | None = start()
        self._tokens: list[int] = []
        self._mask: bytes | None = None
        self._forced: list[list[int]] = [[]]
        """At the start and after each token, what is known to be forced from there."""
        self.reversible = True

    def mask(self) -> bytes:
        if self._mask is None:
            mask = self._working().compute_bitmask()
            _require_working(self._working(), self._param)
            self._mask = mask
        return self._mask

    def forced_tokens(self) -> list[int]:
        """The usual tokens of the text that must follow. The masks allow other spellings too."""
        if not self._forced[-1] and (text := self._forced_text()):
            self._forced[-1] = self._trie.tokenize_bytes(text)
        return self._forced[-1]

    def push(self, token: int) -> None:
        forced, self._mask = self._forced[-1], None
        self._forced.append(forced[1:] if forced[:1] == [token] else [])
        self._tokens.append(token)
        if self._matcher:
            self._matcher.consume_token(token)

    def pop(self) -> None:
        self._mask = None
        self._forced.pop()
        self._tokens.pop()
        if self._matcher and not self._matcher.rollback(1):
            self._matcher, self.reversible = None, False

    def _forced_text(self) -> bytes:
        """llguidance's own search is switched off, since it has no bound and changes the masks."""
        tokens: list[int] = []
        with suppress(RequestError):  # The reply may never get that far.
            while len(tokens) < _LOOKAHEAD_TOKENS and (token := self._only_way()) is not None:
                tokens.append(token)
                self.push(token)
        for _ in tokens:
            self.pop()
        return self._trie.decode_bytes(tokens)

    def _only_way(self) -> int | None:
        """The longest allowed token, if all the others begin it."""
        mask = np.frombuffer(self.mask(), np.uint8)
        if not 0 < np.count_nonzero(mask) <= _MOST_SPELLINGS:
            return None
        places = np.flatnonzero(mask != 0).tolist()
        tokens = [8 * at + bit for at in places for bit in range(8) if mask[at] >> bit & 1]
        if any(map(self._trie.is_special_token, tokens)):
            return None
        texts = {self._trie.decode_bytes([token]): token for token in tokens}
        longest = max(texts, key=len)
        return texts[longest] if all(map(longest.startswith, texts)) else None

    def _working(self) -> LLMatcher:
        if not self._matcher:
            self._matcher = self._start()
            self._matcher.consume_tokens(self._tokens)
        return self._matcher


class GrammarConstraint:
    """Leaves the reasoning free, forces the blank line after it, then follows the grammar."""

    def __init__(self, parser: _Parser, grammar: Grammar, tokenizer: Tokenizer) -> None:
        self._parser = parser
        self._mask_bytes = 4 * -(-tokenizer.count // 32)
        self._only_calls = grammar.only_calls
        # The grammar starts after these: first any text up to each of the marks, then the gap.
        marks = [END_THINK] * grammar.after_reasoning + [OPEN_TAG] * grammar.only_calls
        self._marks = [tokenizer.controls[mark] for mark in marks]
        has_gap = grammar.after_reasoning and not grammar.only_calls
        self._gap = tokenizer.encode_text(ANSWER_GAP) if has_gap else []
        self._passed = [0]
        """After each token, how many of those and of the grammar's tokens have been passed."""

    @property
    def reversible(self) -> bool:
        return self._parser.reversible

    def allowed(self) -> bytes | None:
        if self._passed[-1] < len(self._marks):
            return None
        if gap := self._gap_left():
            return (1 << gap[0]).to_bytes(self._mask_bytes, "little")
        return self._parser.mask()

    def certain(self) -> list[int]:
        if self._passed[-1] < len(self._marks):
            return []
        return self._gap_left() + self._parser.forced_tokens()

    def advance(self, token: int) -> None:
        passed = self._passed[-1]
        counts = passed >= len(self._marks) or token == self._marks[passed]
        self._passed.append(passed + counts)
        if self._parser_took_last():
            self._parser.push(token)

    def retreat(self) -> None:
        if self._parser_took_last():
            self._parser.pop()
        self._passed.pop()

    def _gap_left(self) -> list[int]:
        return self._gap[self._passed[-1] - len(self._marks) :]

    def _parser_took_last(self) -> bool:
        """The mark that opens a call is also the grammar's first token."""
        before, after = self._passed[-2:]
        return after > before >= len(self._marks) + len(self._gap) - self._only_calls


def _require_working(matcher: LLMatcher, param: str) -> None:
    """A matcher that has run out of its resources would end the reply early."""
    if matcher.is_error():
        raise refusal(param, matcher.get_error())
