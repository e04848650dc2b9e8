"""How many of a model's output rows are real tokens."""

import msgspec

from capyflash.errors import ModelError
from capyflash.weights.checkpoint import Checkpoint


class _Added(msgspec.Struct):
    id: int


class _Model(msgspec.Struct):
    vocab: dict[str, int] | list[msgspec.Raw]


class _Tokenizer(msgspec.Struct):
    model: _Model
    added_tokens: list[_Added] = []


class _TokenizerConfig(msgspec.Struct):
    added_tokens_decoder: dict[int, msgspec.Raw] = {}


def count_tokens(checkpoint: Checkpoint, rows: int) -> int:
    """One past the highest id that the tokenizer's files name; every row if there are none."""
    data = checkpoint.resource("tokenizer.json")
    if data is None:
        return rows
    try:
        tokenizer = msgspec.json.decode(data, type=_Tokenizer)
        data = checkpoint.resource("tokenizer_config.json") or b"{}"
        config = msgspec.json.decode(data, type=_TokenizerConfig)
    except msgspec.DecodeError as error:
        raise ModelError(f"the tokenizer's files are damaged ({error}); fetch them again") from None
    vocab = tokenizer.model.vocab
    ids = [*(vocab.values() if isinstance(vocab, dict) else range(len(vocab)))]
    ids += [*(token.id for token in tokenizer.added_tokens), *config.added_tokens_decoder]
    return min(rows, max(ids, default=rows) + 1)
