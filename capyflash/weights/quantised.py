"""A checkpoint quantised as it is read."""

import functools

import torch
from torch import Tensor

from capyflash.errors import ModelError
from capyflash.formats.matrix import Format, Matrix
from capyflash.weights.blocks import in_runs, keep_columns, stack
from capyflash.weights.checkpoint import CPU, Checkpoint
from capyflash.weights.recipes import Recipe, usual_activation_bits
from capyflash.weights.rounding import quantise

_ELEMENTS_AT_ONCE = 1 << 22
"""Bounds the float32 temporaries, which share the GPU with the model."""


class QuantisedCheckpoint(Checkpoint):
    """Plain matrices take the recipe's formats. Those that are quantised already are kept."""

    def __init__(self, source: Checkpoint, recipe: Recipe):
        self._source = source
        self._recipe = recipe.for_model(source.configs)
        self.name = source.name
        self.configs = source.configs
        self.proposal_rows = source.proposal_rows

    def resource(self, name: str) -> bytes | None:
        return self._source.resource(name)

    def tensor(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if self._recipe.format_of(name) is Format.DENSE:
            return self._source.tensor(name, shape)
        height, width = shape
        runs = self.formats(name, (height, width))
        blocks = [self.matrix(name, (height, width), rows, range(width), CPU) for rows, _ in runs]
        return torch.cat([block.decode() for block in blocks])

    def formats(self, name: str, shape: tuple[int, int]) -> list[tuple[range, Format]]:
        runs = self._source.formats(name, shape)
        rounding = functools.partial(format_under, self._recipe, self._source, name, shape)
        return [(rows, rounding(stored)) for rows, stored in runs]

    def matrix(
        self, name: str, shape: tuple[int, int], rows: range, columns: range, device: torch.device
    ) -> Matrix:
        stored = next(kind for run, kind in self._source.formats(name, shape) if rows.start in run)
        if (format := format_under(self._recipe, self._source, name, shape, stored)) is stored:
            return self._source.matrix(name, shape, rows, columns, device)
        # Whole rows are quantised, so that every split of the columns holds the same model.
        search = self._recipe.search_scales
        blocks = [
            keep_columns(
                quantise(plain_rows(self._source, name, shape, run, device), format, None, search),
                columns,
            )
            for run in in_runs(rows, max(1, _ELEMENTS_AT_ONCE // shape[1]))
        ]
        return stack(blocks)

    def activation_bits(self, name: str, shape: tuple[int, int]) -> int:
        return max(
            usual_activation_bits(self._recipe.format_of(name))
            if stored is Format.DENSE
            else self._source.activation_bits(name, shape)
            for _, stored in self._source.formats(name, shape)
        )

    def input_divisor(self, name: str, shape: tuple[int, int]) -> float | None:
        return self._source.input_divisor(name, shape)


def format_under(
    recipe: Recipe, source: Checkpoint, name: str, shape: tuple[int, int], stored: Format
) -> Format:
    """What was quantised once is not quantised again."""
    plain = stored is Format.DENSE and not source.is_decoded(name, shape)
    return recipe.rounding_of(name) if plain else stored


def plain_rows(
    source: Checkpoint, name: str, shape: tuple[int, int], rows: range, device: torch.device
) -> Tensor:
    """Whole rows of an unquantised matrix, fit to be quantised."""
    return finite(source, name, source.matrix(name, shape, rows, range(shape[1]), device).codes)


def finite(source: Checkpoint, name: str, values: Tensor) -> Tensor:
    if not torch.stack(values.aminmax()).isfinite().all():
        raise ModelError(f"{source.name}: {name} holds an infinity or a NaN; download it again")
    return values
