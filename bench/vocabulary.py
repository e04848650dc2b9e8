"""A tokenizer of a model's real size, so that tokenising and grammar masks take their real time.

It is capy-tiny's, whose special tokens are Qwen's, grown by random merges up to the model's first
special token. The new tokens are made-up words, Chinese, and runs of punctuation.
"""

import json
import random
import re
import shutil
import string
from pathlib import Path

from capyflash.frontend.bpe import Bpe
from capyflash.frontend.tokenizer import BYTE_OF_LETTER

_TINY = Path(__file__).parents[1] / "tests/fixtures/capy-tiny/model"
_LETTER_OF_BYTE = {byte: letter for letter, byte in BYTE_OF_LETTER.items()}
_CHINESE_SHARE, _PUNCTUATION_SHARE = 0.35, 0.03
_FIRST_CHINESE, _TOKENS_PER_CHARACTER = 0x4E00, 25
_LONGEST_TOKEN = 12


def write_tokenizer(folder: Path) -> dict[str, int]:
    """Adds a tokenizer and a chat template to a folder that has a `config.json`.

    Returns some words that are one token each, with their spaces and their ids.
    """
    first_special = json.loads((folder / "config.json").read_text())["text_config"]["eos_token_id"]
    definition = json.loads((_TINY / "tokenizer.json").read_bytes())
    vocabulary = _Vocabulary(definition["model"]["vocab"], definition["model"]["merges"])
    vocabulary.grow_to(first_special)
    for index, token in enumerate(definition["added_tokens"]):
        token["id"] = first_special + index
    (folder / "tokenizer.json").write_bytes(encoded := json.dumps(definition).encode())
    for name in ("tokenizer_config.json", "chat_template.jinja"):
        shutil.copyfile(_TINY / name, folder / name)

    # Real text has under five bytes a token. Earlier merges keep some tokens from ever forming.
    words = [" " + token[1:] for token in vocabulary.matching("Ġ[a-z]{1,4}")]
    encodings = zip(words, Bpe(encoded).encode(words), strict=True)
    return {word: ids[0] for word, ids in encodings if len(ids) == 1}


class _Vocabulary:
    def __init__(self, ids: dict[str, int], merges: list[list[str]]) -> None:
        self._ids, self._merges = ids, merges
        self._random = random.Random(0)

    def matching(self, pattern: str) -> list[str]:
        return list(filter(re.compile(pattern).fullmatch, self._ids))

    def grow_to(self, size: int) -> None:
        missing = size - len(self._ids)
        chinese, punctuation = int(missing * _CHINESE_SHARE), int(missing * _PUNCTUATION_SHARE)
        characters = []
        for index in range(chinese // _TOKENS_PER_CHARACTER):
            character = _spelled(chr(_FIRST_CHINESE + index))
            self._merge(character[0], character[1])
            self._merge(character[:2], character[2])
            characters.append(character)
        marks = list(_spelled(string.punctuation + "\n"))
        self._extend([*characters], characters, len(self._ids) + chinese)
        self._extend([*marks], marks, len(self._ids) + punctuation)
        self._extend(self.matching("Ġ?[A-Za-z]+"), self.matching("[a-z]+"), size)

    def _extend(self, starts: list[str], endings: list[str], size: int) -> None:
        """Each new token is a start and an ending, and becomes a start itself."""
        while len(self._ids) < size:
            start, ending = self._random.choice(starts), self._random.choice(endings)
            if len(start + ending) <= _LONGEST_TOKEN and self._merge(start, ending):
                starts.append(start + ending)

    def _merge(self, left: str, right: str) -> bool:
        if is_new := left + right not in self._ids:
            self._ids[left + right] = len(self._ids)
            self._merges.append([left, right])
        return is_new


def _spelled(text: str) -> str:
    return "".join(_LETTER_OF_BYTE[byte] for byte in text.encode())
