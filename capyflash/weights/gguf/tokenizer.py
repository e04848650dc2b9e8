"""The tokenizer and chat template in a GGUF file, as the side files of a Hugging Face folder."""

from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import Any

import msgspec

from capyflash.weights.gguf.file import GgufFile
from capyflash.weights.gguf.header import DamagedError, UnsupportedError, quoted

_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
_BYTE_ALPHABET = frozenset(map(chr, [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x144)]))
"""The 256 characters in which byte-level BPE writes bytes."""
_END_TOKENS = ("<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>")
"""A file stores one end token, and llama.cpp knows the others by name."""
_SAMPLING_KEYS = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
    "repeat_last_n": "penalty_last_n",
}


class TokenType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    ADDED = 4
    UNUSED = 5
    BYTE = 6


@dataclass(frozen=True)
class PreTokenizer:
    """A file stores only its name, which stands for all of this."""

    steps: list[dict[str, Any]]
    nfc: bool = False
    """llama.cpp does not normalise, but Qwen's models were trained on text that was."""
    whole_words_first: bool = False
    """Whether a piece that is in the vocabulary skips merging."""
    adds_bos: bool = False


def _splitting(letters: str, digits: str) -> list[dict[str, Any]]:
    """Contractions, words, numbers, punctuation, and then three kinds of white space."""
    pattern = (
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?[{letters}]+|{digits}"
        rf"| ?[^\s{letters}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )
    split = {
        "type": "Split",
        "pattern": {"Regex": pattern},
        "behavior": "Isolated",
        "invert": False,
    }
    return [split, _BYTE_LEVEL | {"use_regex": False}]


PRE_TOKENIZERS = {
    "qwen2": PreTokenizer(_splitting(r"\p{L}", r"\p{N}"), nfc=True),
    "qwen35": PreTokenizer(_splitting(r"\p{L}\p{M}", r"\p{N}"), nfc=True),
    **dict.fromkeys(
        ("llama-bpe", "llama3", "llama-v3"),
        PreTokenizer(_splitting(r"\p{L}", r"\p{N}{1,3}"), whole_words_first=True, adds_bos=True),
    ),
    "smollm": PreTokenizer(
        [{"type": "Digits", "individual_digits": True}, _BYTE_LEVEL | {"use_regex": True}]
    ),
}


class SideFiles:
    """Making one refuses a tokenizer of an unknown kind. The files are written when first read."""

    def __init__(self, file: GgufFile):
        self._file = file
        if (model := self._value("model", str)) != "gpt2":
            kind = (
                "a SentencePiece tokenizer"
                if model == "llama"
                else f"the tokenizer {quoted(model)}"
            )
            raise UnsupportedError(kind)
        if (name := self._value("pre", str, "default")) not in PRE_TOKENIZERS:
            raise UnsupportedError(f"the pre-tokenizer {quoted(name)}")
        self._pre = PRE_TOKENIZERS[name]

    @cached_property
    def contents(self) -> dict[str, bytes]:
        tokens, types = self._value("tokens", list[str]), self._value("token_type", list[TokenType])
        if len(tokens) != len(types) or TokenType.NORMAL not in types:
            raise DamagedError("its tokens do not have one type each, or none is an ordinary one")
        while types[-1] is TokenType.UNUSED:  # These only pad the vocabulary to the matrices' size.
            del tokens[-1], types[-1]
        ids = {token: id for id, token in enumerate(tokens)}
        if len(ids) < len(tokens) or "" in ids:
            raise DamagedError("one of its tokens is empty or occurs twice")
        named = {}
        for role in ("bos", "eos", "eot", "eom"):
            if (id := self._value(f"{role}_token_id", int, None)) is not None:
                if not 0 <= id < len(tokens):
                    raise DamagedError(f"its {role} token is not in its vocabulary")
                named[f"{role}_token"] = tokens[id]
        ends = {*_END_TOKENS, *(token for role, token in named.items() if role != "bos_token")}
        generation = {"eos_token_id": sorted(ids[token] for token in ends & ids.keys())}
        bos = (
            named.get("bos_token")
            if self._value("add_bos_token", bool, self._pre.adds_bos)
            else None
        )
        contents = {
            "tokenizer.json": msgspec.json.encode(self._definition(ids, types, bos)),
            "tokenizer_config.json": msgspec.json.encode(named),
            "generation_config.json": msgspec.json.encode(generation | self._sampling()),
        }
        if template := self._file.value("tokenizer.chat_template", str, None):
            contents["chat_template.jinja"] = template.encode()
        return contents

    def _definition(
        self, ids: dict[str, int], types: list[TokenType], bos: str | None
    ) -> dict[str, Any]:
        # The library numbers an added token by the vocabulary if it is there, and else in turn.
        size = len(types) - types[::-1].index(TokenType.NORMAL)
        vocabulary = {token: id for token, id in ids.items() if id < size}
        added = {
            token: id
            for token, id in ids.items()
            if id >= size or types[id] in (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.ADDED)
        }
        if not _BYTE_ALPHABET.issuperset("".join(vocabulary.keys() - added.keys())):
            raise DamagedError("one of its tokens is not written as bytes")
        merges = [merge.partition(" ")[::2] for merge in self._value("merges", list[str], [])]
        if not all(a in vocabulary and b in vocabulary and a + b in vocabulary for a, b in merges):
            raise DamagedError("one of its merges has a part that is not a token")
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        return {
            "version": "1.0",
            "added_tokens": [
                {"id": id, "content": token, "special": types[id] is not TokenType.ADDED, **flags}
                for token, id in added.items()
            ],
            "normalizer": {"type": "NFC"} if self._pre.nfc else None,
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": self._pre.steps},
            "post_processor": _starting_with(bos, ids[bos]) if bos else None,
            "decoder": _BYTE_LEVEL | {"use_regex": True},
            "model": {
                "type": "BPE",
                "ignore_merges": self._pre.whole_words_first,
                "vocab": vocabulary,
                "merges": merges,
            },
        }

    def _sampling(self) -> dict[str, Any]:
        """Rounded, since the file holds float32: 0.95 would read as 0.949999988."""
        return {
            member: round(value, 6)
            for member, key in _SAMPLING_KEYS.items()
            if (value := self._file.value(f"general.sampling.{key}", int | float, None)) is not None
        }

    def _value(self, key: str, *kind_and_default: Any) -> Any:
        return self._file.value(f"tokenizer.ggml.{key}", *kind_and_default)


def _starting_with(token: str, id: int) -> dict[str, Any]:
    start = {"SpecialToken": {"id": token, "type_id": 0}}
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    return {
        "type": "TemplateProcessing",
        "single": [start, first],
        "pair": [start, first, start, second],
        "special_tokens": {token: {"id": token, "ids": [id], "tokens": [token]}},
    }
