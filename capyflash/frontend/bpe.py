"""The `tokenizers` library behind one interface, since its versions 0.2x and 1.x share little."""

import functools
import re
from typing import Any

import msgspec
import tokenizers

from capyflash.errors import ModelError


class _Decoder(msgspec.Struct):
    type: str = ""


class _AddedToken(msgspec.Struct):
    content: str
    special: bool = False
    id: int = 0
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool = False


class _Outline(msgspec.Struct):
    decoder: _Decoder | None = None
    pre_tokenizer: Any = None
    added_tokens: list[_AddedToken] = []


def is_control(text: str, special: bool) -> bool:
    """Qwen's think and tool tags are control tokens, though they are not marked special."""
    return special or bool(re.fullmatch("<.+>", text))


class Bpe:
    """A byte-level BPE that never pads or truncates, and never finds a control token in text."""

    def __init__(self, definition: bytes, split_pattern: str | None = None) -> None:
        """`definition` is a `tokenizer.json`. `split_pattern` replaces its own, if it has one."""
        try:
            outline = msgspec.json.decode(definition, type=_Outline)
            self._library = _load(_for_plain_text(definition, outline, split_pattern))
        except (ValueError, msgspec.DecodeError, RecursionError) as error:
            raise ModelError(f"tokenizer.json is damaged ({error}); fetch it again") from None
        if outline.decoder != _Decoder("ByteLevel"):
            raise ModelError("tokenizer.json is not byte-level BPE; use a Qwen3.5 or Llama 3 kind")

        if _compiles():
            added = self._library.added_tokens
            self._encode = functools.partial(self._library.encode_batch, encode_special_tokens=True)
        else:
            added = self._library.get_added_tokens_decoder()
            self._library.encode_special_tokens = True
            self._encode = self._library.encode_batch_fast
        special = {token.content for token in outline.added_tokens if token.special}
        self.added = {id: (token.content, token.content in special) for id, token in added.items()}
        """The text of each added token, and whether the file marks it special."""
        self.size: int = self._library.get_vocab_size()
        self.start: list[int] = self._library.encode("").ids
        """What the file puts before every text, such as Llama 3's BOS."""

    def encode(self, texts: list[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self._encode(texts, add_special_tokens=False)]

    def spelling(self, token: int) -> str:
        """The token as the vocabulary writes it, one character a byte; empty if there is none."""
        return self._library.id_to_token(token) or ""


def _for_plain_text(definition: bytes, outline: _Outline, split_pattern: str | None) -> bytes:
    """Marks every control token special, which lets the library be told not to look for it."""
    added = outline.added_tokens
    marked = [msgspec.structs.replace(t, special=is_control(t.content, t.special)) for t in added]
    members = msgspec.json.decode(definition, type=dict[str, msgspec.Raw])
    changes: dict[str, Any] = {"added_tokens": marked, "padding": None, "truncation": None}
    match outline.pre_tokenizer:
        case {"pretokenizers": [{"type": "Split"} as split, *_]} if split_pattern:
            split["pattern"] = {"Regex": split_pattern}
            changes["pre_tokenizer"] = outline.pre_tokenizer
    return msgspec.json.encode({**members, **changes})


def _compiles() -> bool:
    """From 1.0 on, a `Tokenizer` only describes the one that `compile` makes."""
    return hasattr(tokenizers.Tokenizer, "compile")


def _load(definition: bytes) -> Any:
    """Both versions raise `ValueError` for a file that they cannot use."""
    library: Any = tokenizers.Tokenizer
    if _compiles():
        return library.from_str(definition.decode()).compile()
    return library.from_buffer(definition)
