"""Lists of allowed tokens and of banned words, as token masks for the engine."""

from collections.abc import Collection
from dataclasses import dataclass

from capyflash.engine.request import Constraint


@dataclass(frozen=True)
class TokenLists:
    allowed: int | None
    """A bit for each token id."""
    banned: tuple[tuple[int, ...], ...]
    """Runs of tokens. The last of a run is banned where the others have just been output."""


class TokenFilter:
    """Allows the tokens that both the lists and the grammar, if there is one, allow."""

    def __init__(self, lists: TokenLists, token_count: int, grammar: Constraint | None) -> None:
        self._banned = lists.banned
        self._grammar = grammar
        self._mask_bytes = -(-token_count // 8)
        self._allowed = lists.allowed
        self._output: list[int] = []

    @property
    def reversible(self) -> bool:
        return not self._grammar or self._grammar.reversible

    def allowed(self) -> bytes | None:
        grammar = self._grammar.allowed() if self._grammar else None
        banned = [run[-1] for run in self._banned if self._ends_with(run[:-1])]
        if self._allowed is None and not banned:
            return grammar
        bits = (1 << 8 * self._mask_bytes) - 1 if self._allowed is None else self._allowed
        if grammar is not None:
            bits &= int.from_bytes(grammar, "little")
        return (bits & ~token_bits(banned)).to_bytes(self._mask_bytes, "little")

    def certain(self) -> list[int]:
        return self._grammar.certain() if self._grammar else []

    def advance(self, token: int) -> None:
        self._output.append(token)
        if self._grammar:
            self._grammar.advance(token)

    def retreat(self) -> None:
        self._output.pop()
        if self._grammar:
            self._grammar.retreat()

    def _ends_with(self, tokens: tuple[int, ...]) -> bool:
        return not tokens or tuple(self._output[-len(tokens) :]) == tokens


def token_bits(tokens: Collection[int]) -> int:
    mask = bytearray(max(tokens, default=0) // 8 + 1)
    for token in tokens:
        mask[token // 8] |= 1 << token % 8
    return int.from_bytes(mask, "little")
