"""Text into token ids and ids into bytes, keeping control tokens apart from text."""

import re
from array import array
from collections.abc import Iterable
from typing import Any

from capyflash.errors import RequestError
from capyflash.frontend.bpe import Bpe, is_control
from capyflash.frontend.fields import well_formed
from capyflash.frontend.token_cache import TokenCache

_FIRST_ESCAPE = 0xD800


def _byte_alphabet() -> dict[str, int]:
    """Byte-level BPE writes printable bytes as themselves, and the rest from U+0100 up."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = sorted(set(range(0x100)) - set(printable))
    return {chr(b): b for b in printable} | {chr(0x100 + i): b for i, b in enumerate(others)}


BYTE_OF_LETTER = _byte_alphabet()


class Tokenizer:
    """A byte-level BPE tokenizer.

    Markup is text in which the spelling of a control token stands for that token. To put a user's
    text into markup, `escape` it: each character that could begin a control token is swapped for a
    lone surrogate, which no well-formed text holds, and swapped back once the markup is split.
    """

    def __init__(
        self, definition: bytes, config: dict[str, Any], split_pattern: str | None = None
    ) -> None:
        self._bpe = Bpe(definition, split_pattern)
        self._cache = TokenCache(self._encode_escaped)
        added = {
            int(token): (entry["content"], entry.get("special", False))
            for token, entry in config.get("added_tokens_decoder", {}).items()
        } | self._bpe.added
        self._added = {token: text for token, (text, _) in added.items()}
        self.special = frozenset(token for token, (_, special) in added.items() if special)
        self.controls = {
            text: token for token, (text, special) in added.items() if is_control(text, special)
        }
        self.count = max(self._bpe.size, max(added, default=0) + 1)
        self.start = self._bpe.start
        """What opens a prompt that has no template, such as Llama 3's BOS."""

        longest_first = sorted(self.controls, key=len, reverse=True)
        self._control = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        openers = sorted({text[0] for text in self.controls})
        self._escapes = {opener: chr(_FIRST_ESCAPE + i) for i, opener in enumerate(openers)}

    def escape(self, text: str) -> str:
        text = well_formed(text)
        for opener, escaped in self._escapes.items():
            text = text.replace(opener, escaped)
        return text

    def unescape(self, markup: str) -> str:
        for opener, escaped in self._escapes.items():
            markup = markup.replace(escaped, opener)
        return well_formed(markup)

    def encode_text(self, text: str) -> list[int]:
        return self.encode_markup(self.escape(text))

    def encode_markup(self, markup: str) -> list[int]:
        return self.encode_prompt(markup).tolist()

    def encode_prompt(self, markup: str) -> "array[int]":
        """The same as an array, since each copy of a long list takes milliseconds."""
        pieces = self._control.split(markup)
        # There is an empty text between each two of a picture's thousands of pads.
        encodings = self._cache.encode([text for text in pieces[::2] if text])
        ids = array("I")
        for index, piece in enumerate(pieces):
            if index % 2:
                ids.append(self.controls[piece])
            elif piece:
                ids.extend(encodings[piece])
        return ids

    def _encode_escaped(self, texts: list[str]) -> list[list[int]]:
        return self._bpe.encode([self.unescape(text) for text in texts])

    def token_bytes(self, token: int) -> bytes:
        if token in self._added:
            return self._added[token].encode()
        return bytes(map(BYTE_OF_LETTER.__getitem__, self._bpe.spelling(token)))

    def decode(self, ids: Iterable[int]) -> str:
        return b"".join(map(self.token_bytes, ids)).decode(errors="replace")


class NoTokenizer(Tokenizer):
    """For a model that is only a config: text cannot go in, and ids come out as numbers."""

    def __init__(self, count: int) -> None:
        self.special = frozenset()
        self.controls = {}
        self.count = count
        self.start = []
        self._escapes = {}

    def encode_prompt(self, markup: str) -> "array[int]":
        problem = "the model has no tokenizer.json; give the prompt as token ids"
        raise RequestError(problem, "invalid_prompt")

    def token_bytes(self, token: int) -> bytes:
        return b"%d " % token
