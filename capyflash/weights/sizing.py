"""A checkpoint for laying a model out many times over, without reading its weights."""

import functools

import torch
from torch import Tensor

from capyflash.formats.matrix import Format, Matrix
from capyflash.weights.checkpoint import Checkpoint


class SizingCheckpoint(Checkpoint):
    """It has the source's shapes and formats, and asks the source for each only once."""

    def __init__(self, source: Checkpoint):
        self.name = source.name
        self.configs = source.configs
        self.proposal_rows = source.proposal_rows
        self._source = source
        self._tensors = functools.cache(self._stand_in)
        self._formats = functools.cache(source.formats)
        self._activation_bits = functools.cache(source.activation_bits)

    def resource(self, name: str) -> bytes | None:
        return self._source.resource(name)

    def tensor(self, name: str, shape: tuple[int, ...]) -> Tensor:
        return self._tensors(name, shape)

    def formats(self, name: str, shape: tuple[int, int]) -> list[tuple[range, Format]]:
        return self._formats(name, shape)

    def matrix(
        self, name: str, shape: tuple[int, int], rows: range, columns: range, device: torch.device
    ) -> Matrix:
        raise NotImplementedError(f"{name} was read while the model was only being sized")

    def activation_bits(self, name: str, shape: tuple[int, int]) -> int:
        return self._activation_bits(name, shape)

    def _stand_in(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """Vectors are read, since they are small. Matrices are zeros that take no memory."""
        if len(shape) != 2:
            return self._source.tensor(name, shape)
        self._formats(name, shape)  # This refuses a matrix that is missing or has another shape.
        return torch.zeros(()).expand(shape)
