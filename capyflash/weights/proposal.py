"""A proposal head for a model that stores none: a shortlist of the output head's rows."""

import torch
from torch import Tensor

from capyflash.formats.matrix import Format, Matrix
from capyflash.weights.checkpoint import CPU, Checkpoint

HEAD, TOKEN_IDS = "proposal/head", "proposal/token_ids"
MAX_ROWS = 131072

_ROW_UNIT = 128
_LAST_TOKENS = 64


def derived_ids(token_count: int) -> Tensor:
    """The token of each row of such a head."""
    runs = _token_runs(token_count)
    return torch.cat([torch.arange(run.start, run.stop, device=CPU) for run in runs]).int()


def _token_runs(token_count: int) -> tuple[range, range]:
    """BPE numbers its frequent tokens first and Qwen its control tokens last, so take both ends."""
    rows = min(MAX_ROWS, token_count * 3 // 4 // _ROW_UNIT * _ROW_UNIT) or token_count
    last = min(_LAST_TOKENS, rows)
    return range(rows - last), range(token_count - last, token_count)


class ShortlistedCheckpoint(Checkpoint):
    """Its head is given unquantised, whatever the output head is, for a recipe to quantise."""

    def __init__(self, source: Checkpoint, token_count: int):
        self._source = source
        self.name = source.name
        self.configs = source.configs
        self._token_count, self._tokens = token_count, _token_runs(token_count)
        self.proposal_rows = sum(map(len, self._tokens))

    def resource(self, name: str) -> bytes | None:
        return self._source.resource(name)

    def tensor(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if name == TOKEN_IDS:
            return derived_ids(self._token_count)
        if name == HEAD:
            return self._head_rows(shape[1], range(shape[0]), range(shape[1]), CPU)
        return self._source.tensor(name, shape)

    def formats(self, name: str, shape: tuple[int, int]) -> list[tuple[range, Format]]:
        if name == HEAD:
            return [(range(shape[0]), Format.DENSE)]
        return self._source.formats(name, shape)

    def matrix(
        self, name: str, shape: tuple[int, int], rows: range, columns: range, device: torch.device
    ) -> Matrix:
        if name == HEAD:
            return Matrix(Format.DENSE, self._head_rows(shape[1], rows, columns, device))
        return self._source.matrix(name, shape, rows, columns, device)

    def is_decoded(self, name: str, shape: tuple[int, int]) -> bool:
        return name != HEAD and self._source.is_decoded(name, shape)

    def activation_bits(self, name: str, shape: tuple[int, int]) -> int:
        return 16 if name == HEAD else self._source.activation_bits(name, shape)

    def input_divisor(self, name: str, shape: tuple[int, int]) -> float | None:
        return None if name == HEAD else self._source.input_divisor(name, shape)

    def _head_rows(self, width: int, rows: range, columns: range, device: torch.device) -> Tensor:
        head = ("text/output_head", (self.configs["text"]["vocab_size"], width))
        first, last = self._tokens
        in_last = slice(max(rows.start - len(first), 0), max(rows.stop - len(first), 0))
        blocks = [
            self._source.matrix(*head, part, columns, device).decode()
            for tokens in (first[rows.start : rows.stop], last[in_last])
            for run, _ in self._source.formats(*head)
            if (part := range(max(run.start, tokens.start), min(run.stop, tokens.stop)))
        ]
        return torch.cat(blocks)
