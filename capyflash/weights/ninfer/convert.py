"""Any checkpoint into an artifact, a few rows at a time."""

import logging
import math
import struct
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from capyflash.errors import ModelError, SettingsError
from capyflash.formats.matrix import Format, Matrix
from capyflash.weights.architecture import Architecture
from capyflash.weights.blocks import in_runs
from capyflash.weights.checkpoint import CPU, Checkpoint
from capyflash.weights.ninfer.directory import TensorObject
from capyflash.weights.ninfer.layouts import LAYOUTS, BlockScale, Contiguous
from capyflash.weights.ninfer.plan import Plan, Share
from capyflash.weights.ninfer.writer import Write, write_artifact
from capyflash.weights.proposal import ShortlistedCheckpoint
from capyflash.weights.quantised import finite, plain_rows
from capyflash.weights.recipes import Recipe
from capyflash.weights.rounding import nvfp4_divisor, quantise
from capyflash.weights.vocabulary import read_vocabulary

log = logging.getLogger(__name__)

_ELEMENTS_AT_ONCE = {"cpu": 1 << 21, "cuda": 1 << 25}
"""Small runs fit a CPU's cache, and large ones save a GPU launches."""


class Conversion:
    """The constructor plans the file. `components` defaults to the source's, and `proposal`."""

    def __init__(self, source: Checkpoint, recipe: Recipe, components: list[str] | None = None):
        present = [*source.configs, "proposal"]
        for name in sorted({*(components or ())} - {*present}):
            raise SettingsError(
                f"{source.name} has no component {name!r}; choose from {', '.join(present)}, "
                "or add one with --drafter"
            )
        if source.proposal_rows is None:
            rows = Architecture.of(source.configs).text.vocab_size
            source = ShortlistedCheckpoint(source, read_vocabulary(source, rows).count)
        self._source, self._search = source, recipe.search_scales
        self._rounded: list[str] = []
        self._decoded: list[str] = []
        self.plan = Plan(source, ["text", *(components or present)], recipe)

    @property
    def weight_bytes(self) -> int:
        return sum(tensor.bytes for tensor, _ in self.plan.weights)

    def write(
        self,
        path: Path,
        device: torch.device = CPU,
        advance: Callable[[int], None] = lambda _: None,
    ) -> None:
        """`device` quantises. `advance` is called with amounts that add up to `weight_bytes`."""
        with write_artifact(path, self.plan.directory) as write:
            for item, value in self.plan.constants:
                write(item.offset, value if isinstance(value, bytes) else struct.pack("<f", value))
            for tensor, shares in self.plan.weights:
                reported = 0
                for rows in self._write_object(tensor, shares, write, device):
                    done = tensor.bytes * rows // tensor.shape[0]
                    advance(done - reported)
                    reported = done
        if self._rounded:
            log.warning(
                "the scales of %d matrices, such as %s, were rounded to the 16 bits that a "
                ".ninfer file has for them; their codes are unchanged",
                len({*self._rounded}),
                self._rounded[0],
            )
        if self._decoded:
            log.warning(
                "%d small matrices, such as %s, were quantised and are now rounded to BF16",
                len({*self._decoded}),
                self._decoded[0],
            )

    def _write_object(
        self, tensor: TensorObject, shares: list[Share], write: Write, device: torch.device
    ) -> Iterator[int]:
        """Yields how many of its rows are written so far."""

        def store(offset: int, values: Tensor) -> None:
            write(tensor.offset + offset, values.flatten().view(torch.uint8).cpu().numpy().data)

        layout = LAYOUTS[tensor.format, tensor.layout](tensor)
        divisor = shares[0].divisor
        if layout.format is Format.NVFP4 and divisor is None:
            divisor = self._common_divisor(shares, device)
        row = 0
        for share in shares:
            for rows in _runs(share, device):
                if isinstance(layout, Contiguous):
                    first = row * math.prod(tensor.shape[1:])
                    layout.store(store, first, self._words(share, rows))
                else:
                    layout.store(store, row, self._matrix(share, rows, divisor, device))
                row += len(rows)
                yield row

    def _common_divisor(self, shares: list[Share], device: torch.device) -> float:
        peaks = [
            self._plain(share, rows, device).abs().max().float()
            for share in shares
            for rows in _runs(share, device)
        ]
        return nvfp4_divisor(torch.stack(peaks).max(), self._search).item()

    def _words(self, share: Share, rows: range) -> Tensor:
        name, shape = share.parameter.name, share.parameter.shape
        if not share.parameter.is_matrix:
            return finite(self._source, name, self._source.tensor(name, shape))
        if not share.copied:
            return self._plain(share, rows, CPU)
        self._decoded.append(name)
        return self._source.tensor(name, shape)[rows.start : rows.stop]

    def _plain(self, share: Share, rows: range, device: torch.device) -> Tensor:
        parameter = share.parameter
        return plain_rows(self._source, parameter.name, parameter.matrix_shape, rows, device)

    def _matrix(
        self, share: Share, rows: range, divisor: float | None, device: torch.device
    ) -> Matrix:
        if not share.copied:
            return quantise(self._plain(share, rows, device), share.format, divisor, self._search)
        name, shape = share.parameter.name, share.parameter.matrix_shape
        matrix = self._source.matrix(name, shape, rows, range(shape[1]), device)
        if matrix.row_scales is None:
            return matrix
        if matrix.format is Format.NVFP4:
            if matrix.row_scales.unique().tolist() != [divisor]:
                raise _cannot_hold(f"{name} has several NVFP4 divisors")
            return matrix
        if matrix.group_scales is None:
            return replace(
                matrix, row_scales=self._narrowed(name, matrix.row_scales, torch.bfloat16)
            )
        scales = matrix.group_scales * matrix.row_scales[:, None]
        return Matrix(matrix.format, matrix.codes, self._narrowed(name, scales, torch.float16))

    def _narrowed(self, name: str, scales: Tensor, dtype: torch.dtype) -> Tensor:
        narrow = scales.to(dtype)
        if not narrow.isfinite().all():
            raise _cannot_hold(f"{name} has scales beyond 16 bits' range")
        if not torch.equal(narrow.float(), scales):
            self._rounded.append(name)
        return narrow


def _runs(share: Share, device: torch.device) -> list[range]:
    """Each starts on one of NVFP4's tiles."""
    if not share.parameter.is_matrix:
        return [share.rows]
    tiles = max(1, _ELEMENTS_AT_ONCE[device.type] // share.parameter.shape[1] // BlockScale.TILE)
    return list(in_runs(share.rows, tiles * BlockScale.TILE))


def _cannot_hold(what: str) -> ModelError:
    return ModelError(f"{what}, which a .ninfer file cannot hold; run the model as it is")
