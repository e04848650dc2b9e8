"""Drafts copied from earlier in the same sequence."""

import heapq
from bisect import bisect_right
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from capyflash.runtime.messages import Drafts

LONG_MATCH = 12
_LONGEST_MATCH = 32
_MOST_MATCHES, _MOST_SOURCES = 256, 12
# Matches of at least each of these lengths, and the chance that one goes on, before any evidence.
_LENGTHS = (1, 2, 3, 4, 6, 8, LONG_MATCH, 20)
_PRIORS = (0.15, 0.3, 0.45, 0.55, 0.7, 0.8, 0.88, 0.95)
_PRIOR_TRIALS, _MEMORY = 6.0, 0.98
_CLASS_OF = [bisect_right(_LENGTHS, length) - 1 for length in range(2 * _LONGEST_MATCH + 64)]


class Match(NamedTuple):
    length: int
    end: int
    """Of the earlier run that equals the sequence's last `length` tokens."""


class Ngrams:
    """Finds earlier occurrences of a sequence's last tokens, and learns how far to trust them."""

    def __init__(self, tokens: Sequence[int], key: bytes, capacity: int):
        """`tokens` are the sequence's own, which only grow, and `key` their bytes so far."""
        self._tokens, self._known = tokens, len(tokens)
        # Margins spare the search its bounds checks. No token is negative.
        self._array = np.empty(_LONGEST_MATCH + capacity, np.int32)
        self._array[:_LONGEST_MATCH] = -1
        self._array[_LONGEST_MATCH:][: self._known] = np.frombuffer(key, np.int32)
        self._hits, self._trials = [0.0] * len(_LENGTHS), [0.0] * len(_LENGTHS)
        self.matches: list[Match] = []
        """The longest first, and among those the latest."""

    def search(self) -> None:
        """Scores the last best match against what followed, and looks again."""
        tokens, text = self._tokens, self._array[_LONGEST_MATCH:]
        if self.matches:
            self._learn(self.matches[0])
        text[self._known : len(tokens)] = tokens[self._known :]
        self._known = count = len(tokens)
        self.matches = []
        if not len(lasts := (text[: count - 1] == tokens[-1]).nonzero()[0]):
            return
        lasts += _LONGEST_MATCH
        # Matches of one token serve only where there are few longer ones.
        pairs = lasts[self._array[lasts - 1] == self._array[_LONGEST_MATCH + count - 2]]
        if len(pairs) >= _MOST_SOURCES:
            lasts = pairs
        elif len(lasts) > _MOST_MATCHES:
            lasts = np.union1d(pairs, lasts[-_MOST_SOURCES:])
        lasts, back = lasts[-_MOST_MATCHES:], np.arange(_LONGEST_MATCH)
        suffix = self._array[_LONGEST_MATCH + count - 1 - back]
        lengths = (self._array[lasts[:, None] - back] == suffix).cumprod(1).sum(1)
        found = zip(lengths.tolist(), (lasts + 1 - _LONGEST_MATCH).tolist(), strict=True)
        self.matches = [Match(*match) for match in heapq.nlargest(_MOST_SOURCES, found)]

    def chance(self, length: int) -> float:
        """That a match of this length goes on for one more token."""
        kind = _CLASS_OF[length]
        hits = self._hits[kind] + _PRIORS[kind] * _PRIOR_TRIALS
        return hits / (self._trials[kind] + _PRIOR_TRIALS)

    def run(self, count: int) -> list[int]:
        """What followed the best match."""
        return [self._following(self.matches[0].end, i) for i in range(count)]

    def tree(self, size: int, least_chance: float) -> Drafts:
        """The likeliest continuations of all matches."""
        drafts = Drafts([], [], [])
        frontier: list[tuple[float, int, int, float, int, list[Match]]] = []

        def branch(node: int, path_chance: float, depth: int, matches: list[Match]) -> None:
            by_token: dict[int, list[Match]] = {}
            for match in matches:
                by_token.setdefault(self._following(match.end, depth), []).append(match)
            left = 1.0
            for token, agreeing in by_token.items():
                chance = left * self.chance(agreeing[0].length + depth)
                left -= chance
                if path_chance * chance >= least_chance:
                    entry = (-path_chance * chance, node, token, chance, depth + 1, agreeing)
                    heapq.heappush(frontier, entry)

        branch(0, 1.0, 0, self.matches)
        while frontier and len(drafts.tokens) < size:
            negated, parent, token, chance, depth, agreeing = heapq.heappop(frontier)
            drafts.tokens.append(token)
            drafts.parents.append(parent)
            drafts.chances.append(chance)
            branch(len(drafts.tokens), -negated, depth, agreeing)
        return drafts

    def _following(self, end: int, offset: int) -> int:
        """A copy that reaches the end of the text repeats what it has copied."""
        return self._tokens[end + offset % (self._known - end)]

    def _learn(self, match: Match) -> None:
        for offset, token in enumerate(self._tokens[self._known :][:_LONGEST_MATCH]):
            kind, hit = (
                _CLASS_OF[match.length + offset],
                token == self._following(match.end, offset),
            )
            self._hits[kind] = _MEMORY * self._hits[kind] + hit
            self._trials[kind] = _MEMORY * self._trials[kind] + 1
            if not hit:
                return
