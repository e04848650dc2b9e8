"""The little that the engine must know of a model's tokens."""

from dataclasses import dataclass
from typing import Any

import msgspec

from capyflash.errors import ModelError
from capyflash.weights.checkpoint import Checkpoint

_TURN_TOKENS = ("<|im_start|>", "<|start_header_id|>")


class _Added(msgspec.Struct):
    id: int
    content: str = ""


class _Model(msgspec.Struct):
    vocab: dict[str, int] | list[msgspec.Raw]


class _Tokenizer(msgspec.Struct):
    model: _Model
    added_tokens: list[_Added] = []


class _TokenizerConfig(msgspec.Struct):
    added_tokens_decoder: dict[int, msgspec.Raw] = {}
    eos_token: str | dict[str, Any] | None = None


@dataclass(frozen=True)
class Vocabulary:
    count: int
    """One past the highest id that the tokenizer's files name; every row if there are none."""
    turn_token: int | None = None
    """What opens each turn of a chat."""
    end_token: int | None = None
    """The tokenizer's own, which a model's config may omit."""


def read_vocabulary(checkpoint: Checkpoint, rows: int) -> Vocabulary:
    data = checkpoint.resource("tokenizer.json")
    if data is None:
        return Vocabulary(rows)
    try:
        tokenizer = msgspec.json.decode(data, type=_Tokenizer)
        data = checkpoint.resource("tokenizer_config.json") or b"{}"
        config = msgspec.json.decode(data, type=_TokenizerConfig)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise ModelError(f"the tokenizer's files are damaged ({error}); fetch them again") from None
    vocab = tokenizer.model.vocab
    ids = [*(vocab.values() if isinstance(vocab, dict) else range(len(vocab)))]
    ids += [*(token.id for token in tokenizer.added_tokens), *config.added_tokens_decoder]
    turn = next(
        (token.id for token in tokenizer.added_tokens if token.content in _TURN_TOKENS), None
    )
    named = (
        config.eos_token.get("content") if isinstance(config.eos_token, dict) else config.eos_token
    )
    end = next((token.id for token in tokenizer.added_tokens if token.content == named), None)
    return Vocabulary(min(rows, max(ids, default=rows) + 1), turn, end)
