"""Many small matrices read as a few large ones."""

import bisect
import dataclasses
import itertools

import torch
from torch import Tensor

from capyflash.errors import ModelError
from capyflash.formats.matrix import Matrix
from capyflash.model.loader import Rows


def merge_runs(runs: list[Rows]) -> list[Rows]:
    """Neighbours of one format become one run, so they are packed together and share tiles."""
    groups = itertools.groupby(runs, lambda run: run.format)
    return [_one_run(list(same)) for _, same in groups]


def _one_run(runs: list[Rows]) -> Rows:
    starts = [0, *itertools.accumulate(len(run.span) for run in runs)]

    def read(part: range) -> Matrix:
        touched = range(
            bisect.bisect(starts, part.start) - 1, bisect.bisect_left(starts, part.stop)
        )
        spans = {i: slice(max(part.start - starts[i], 0), part.stop - starts[i]) for i in touched}
        return _stack([runs[i].read(runs[i].span[span]) for i, span in spans.items()])

    bits = max(run.activation_bits for run in runs)
    return dataclasses.replace(runs[0], span=range(starts[-1]), read=read, activation_bits=bits)


def _stack(matrices: list[Matrix]) -> Matrix:
    first = matrices[0]
    if len(matrices) == 1:
        return first
    if not all(_same_order(matrix.columns, first.columns) for matrix in matrices):
        raise ModelError("the model's experts order their columns differently; use another edition")
    row_scales = None
    if any(matrix.row_scales is not None for matrix in matrices):
        row_scales = torch.cat([matrix.row_scales_or_ones() for matrix in matrices])
    return Matrix(
        first.format,
        torch.cat([matrix.codes for matrix in matrices]),
        _cat([matrix.group_scales for matrix in matrices]),
        row_scales,
        _cat([matrix.group_zeros for matrix in matrices]),
        first.columns,
    )


def _same_order(a: Tensor | None, b: Tensor | None) -> bool:
    return a is b if a is None or b is None else torch.equal(a, b)


def _cat(planes: list[Tensor | None]) -> Tensor | None:
    present = [plane for plane in planes if plane is not None]
    return torch.cat(present) if present else None
