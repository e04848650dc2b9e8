"""The tokens of recent texts. A client sends its whole chat again with every turn."""

import sys
import threading
from array import array
from collections import OrderedDict
from collections.abc import Callable, Sequence

_CAPACITY_BYTES = 32 * 2**20
"""This holds about three million tokens of English, with their text."""
_ENTRY_BYTES = 128
"""What the dictionary spends on an entry."""


class TokenCache:
    """Drops the texts that were used least recently. Any thread may call it."""

    def __init__(
        self, encode: Callable[[list[str]], list[list[int]]], capacity_bytes: int = _CAPACITY_BYTES
    ) -> None:
        """`encode` must give each text the same tokens, whatever other texts come with it."""
        self._encode = encode
        self._free_bytes = capacity_bytes
        self._entries: OrderedDict[str, Sequence[int]] = OrderedDict()
        self._lock = threading.Lock()

    def encode(self, texts: list[str]) -> dict[str, Sequence[int]]:
        with self._lock:
            found = {text: self._entries[text] for text in texts if text in self._entries}
        missing = [text for text in dict.fromkeys(texts) if text not in found]
        for text, ids in zip(missing, self._encode(missing), strict=True):
            found[text] = array("I", ids)
        with self._lock:
            for text, tokens in found.items():
                self._keep(text, tokens)
        return found

    def _keep(self, text: str, tokens: Sequence[int]) -> None:
        if text in self._entries:
            self._entries.move_to_end(text)
            return
        self._entries[text] = tokens
        self._free_bytes -= _size(text, tokens)
        while self._free_bytes < 0:
            self._free_bytes += _size(*self._entries.popitem(last=False))


def _size(text: str, tokens: Sequence[int]) -> int:
    # A string's own size changes when a library asks for its UTF-8.
    return _ENTRY_BYTES + len(text) * (1 if text.isascii() else 4) + sys.getsizeof(tokens)
