"""A sequence's whole memory at one length. Recurrent state cannot be rewound to any other."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

from capyflash.engine.cache.pages import Page
from capyflash.ops.attention import PAGE_TOKENS
from capyflash.runtime import messages as m

TOKEN_BYTES = 4


class Kind(IntEnum):
    """Where it was taken. Stored in files, so the numbers stay."""

    HEAD = 0
    """Where chats part ways, such as the end of the system text."""
    PROMPT = 1
    """Before a chat's latest reply."""
    REPLY = 2
    """After it."""
    HISTORY = 3
    """Further back."""


def as_key(tokens: Sequence[int]) -> bytes:
    return array("I", tokens).tobytes()


def shared_pages(length: int) -> int:
    """Pages that a continuation leaves as they are: MTP rewrites the last token's row."""
    return (length - 1) // PAGE_TOKENS


@dataclass(eq=False)
class Snapshot:
    key: bytes
    """Its tokens."""
    kind: Kind
    pages: list[Page]
    state: m.Place = (m.Store.STATE, -1)
    touched: int = 0
    proven: bool = False
    """A request has started from it, or from an earlier turn of its chat."""

    @property
    def length(self) -> int:
        return len(self.key) // TOKEN_BYTES
