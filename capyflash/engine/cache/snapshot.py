"""A sequence's pages and recurrent state at one length. The state cannot be rewound from there."""

import hashlib
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from capyflash.engine.cache.pages import Page
from capyflash.formats.kv_cache import PAGE_TOKENS
from capyflash.runtime import messages as m
from capyflash.runtime.picture import Picture

TOKEN_BYTES = 4


class Kind(IntEnum):
    """Where a snapshot was taken. Files store these numbers, so they must not change."""

    HEAD = 0
    """Where chats part ways, such as the end of the system text."""
    PROMPT = 1
    """Before a chat's latest reply."""
    REPLY = 2
    """After a chat's latest reply."""
    HISTORY = 3
    """Further back in a chat."""


def as_key(tokens: Sequence[int], pictures: Sequence[Picture] = ()) -> bytes:
    """The tokens as bytes. A picture's are replaced by its hash, in values too large for ids."""
    words = np.frombuffer(array("I", tokens), np.uint32)  # Three times as fast as `np.array`.
    for picture in pictures:
        digest = hashlib.sha256(b"%d %d " % (picture.rows, picture.columns))
        digest.update(picture.pixels)
        noise = hashlib.shake_128(digest.digest()).digest(
            TOKEN_BYTES * (picture.stop - picture.start)
        )
        words[picture.start : picture.stop] = np.frombuffer(noise, np.uint32) | 1 << 31
    return words.tobytes()


def common_prefix(first: bytes, second: bytes) -> int:
    """How many leading tokens two keys have in common."""
    length = min(len(first), len(second)) // TOKEN_BYTES
    differ = np.frombuffer(first, np.uint32, length) != np.frombuffer(second, np.uint32, length)
    return int(differ.argmax()) if differ.any() else length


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
    last_used: int = 0
    """The number of the latest request that began with its tokens."""
    reused: bool = False
    """A request has started from it, or from an earlier turn of its chat."""
    before_drop: Callable[[], None] | None = None
    """Set while it is being saved, so that the save can finish before its memory is reused."""

    @property
    def length(self) -> int:
        return len(self.key) // TOKEN_BYTES
