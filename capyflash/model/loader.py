"""Turns a checkpoint into one rank's weights: sized first, read only once they are known to fit."""

import dataclasses
import hashlib
import itertools
import logging
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from capyflash.device.host_memory import host_bytes
from capyflash.errors import SettingsError
from capyflash.formats.gguf_layouts import STAGE_COLUMNS
from capyflash.formats.matrix import Format, Matrix
from capyflash.formats.packing import SLAB_COLUMNS, TILE_ROWS
from capyflash.model.shard import Shard
from capyflash.ops.linear import GATE_INTERLEAVE
from capyflash.ops.norm import Norm
from capyflash.ops.weight import MAX_SEGMENTS, Weight
from capyflash.weights.checkpoint import Checkpoint
from capyflash.weights.rounding import quantise

log = logging.getLogger(__name__)

_ELEMENTS_PER_READ = 1 << 25
_ALIGNMENT = 256


@dataclass(frozen=True)
class Rows:
    """A run of one format that has not been read yet. `read` takes a part of `span`."""

    name: str
    format: Format
    span: range
    inputs: int
    read: Callable[[range], Matrix]
    activation_bits: int = 16


class Loader:
    def __init__(
        self, checkpoint: Checkpoint, shard: Shard, device: torch.device, digests: bool = False
    ):
        self.checkpoint = checkpoint
        self.shard = shard
        self.device = device
        self.small_bytes = 0
        self._pending: list[tuple[Weight, list[Rows], bool]] = []
        self._digest = hashlib.sha256() if digests else None

    @property
    def nbytes(self) -> int:
        """All that this rank's parameters take on its device."""
        return self.small_bytes + sum(
            _aligned(w.nbytes) for w, _, host in self._pending if not host
        )

    def digest(self) -> bytes:
        """Of every value that was read, whatever the layout that it was then given."""
        return self._digest.digest() if self._digest else b""

    def keep(self, values: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """A small parameter, moved to the device at once."""
        if self._digest:
            # Rounded, since derived values may differ in the last bit between machines.
            self._digest.update(values.bfloat16().contiguous().view(torch.uint8).numpy().data)
        kept = values.to(self.device, dtype or values.dtype).contiguous()
        self.small_bytes += kept.nbytes
        return kept

    def norm(self, name: str, size: int, eps: float, offset: bool) -> Norm:
        return Norm(self.keep(self.checkpoint.tensor(name, (size,)) + float(offset)), eps)

    def cut_columns(self, name: str, shape: tuple[int, int], what: str) -> range:
        """This rank's share of a matrix's columns, in the finest steps that its formats allow."""
        is_gguf = any(format.is_gguf for _, format in self.checkpoint.formats(name, shape))
        return self.shard.cut(shape[1], STAGE_COLUMNS if is_gguf else SLAB_COLUMNS, what)

    def rows(
        self,
        name: str,
        shape: tuple[int, int],
        rows: range | None = None,
        columns: range | None = None,
    ) -> list[Rows]:
        outputs, inputs = rows or range(shape[0]), columns or range(shape[1])

        def read(part: range) -> Matrix:
            return self.checkpoint.matrix(name, shape, part, inputs, self.device)

        bits = self.checkpoint.activation_bits(name, shape)
        runs = [
            Rows(name, format, span, len(inputs), read, bits)
            for run, format in self.checkpoint.formats(name, shape)
            if (span := range(max(run.start, outputs.start), min(run.stop, outputs.stop)))
        ]
        cuts = {inputs.start, inputs.stop} - {shape[1]}
        if any(run.format.is_gguf for run in runs) and any(cut % STAGE_COLUMNS for cut in cuts):
            raise SettingsError(
                f"{name} is in gguf blocks, whose columns can be shared out only {STAGE_COLUMNS} "
                "at a time; use another --tp-split, or --tp 1"
            )
        return runs

    def weight(self, runs: list[Rows], on_host: bool = False) -> Weight:
        """The runs stacked."""
        segments = [
            (format, sum(len(run.span) for run in same))
            for format, same in itertools.groupby(runs, lambda run: run.format)
        ]
        if len(segments) > MAX_SEGMENTS or any(len(run.span) % TILE_ROWS for run in runs[:-1]):
            return self.weight([_as_dense(runs)], on_host)
        return self._enlist(Weight(segments, runs[0].inputs, self.device), runs, on_host)

    def swiglu_weight(self, gate_runs: list[Rows], up_runs: list[Rows]) -> Weight:
        runs = gate_runs + up_runs
        if len(runs) > 2 or not _kernels_can_interleave(*runs):
            return self.weight(swiglu_rows(gate_runs, up_runs))
        segments = [(run.format, len(run.span)) for run in runs]
        return self._enlist(Weight(segments, runs[0].inputs, self.device, interleaved=True), runs)

    def _enlist(self, weight: Weight, runs: list[Rows], on_host: bool = False) -> Weight:
        weight.activation_bits = max(run.activation_bits for run in runs)
        self._pending.append((weight, runs, on_host))
        return weight

    def load(self, progress: Callable[[float], None] = lambda done: None) -> None:
        """Reads every weight into one allocation, so that no memory is lost between them."""
        memory = torch.empty(self.nbytes - self.small_bytes, dtype=torch.uint8, device=self.device)
        offset = 0
        for weight, runs, on_host in self._pending:
            if on_host:
                weight.place(host_bytes(weight.nbytes, self.device))
            else:
                weight.place(memory[offset : offset + weight.nbytes])
                offset += _aligned(weight.nbytes)
            step = max(1, _ELEMENTS_PER_READ // weight.inputs // TILE_ROWS) * TILE_ROWS
            row = 0
            for run in runs:
                for first in range(0, len(run.span), step):
                    matrix = run.read(run.span[first : first + step])
                    weight.fill(row + first, matrix)
                    if self._digest:
                        self._digest.update(_row_checksums(matrix).cpu().numpy().data)
                row += len(run.span)
            progress(offset / len(memory))


def swiglu_rows(gate_runs: list[Rows], up_runs: list[Rows]) -> list[Rows]:
    """Gate and up rows, interleaved in one format."""
    gate, up = gate_runs[0], up_runs[0]
    if len(gate_runs) > 1 or len(up_runs) > 1 or gate.format != up.format:
        gate, up = _as_dense(gate_runs), _as_dense(up_runs)

    def read(part: range) -> Matrix:
        half = slice(part.start // 2, part.stop // 2)
        return _interleave(gate.read(gate.span[half]), up.read(up.span[half]))

    span, bits = range(2 * len(gate.span)), max(gate.activation_bits, up.activation_bits)
    return [dataclasses.replace(gate, span=span, read=read, activation_bits=bits)]


def in_four_bits(run: Rows) -> Rows:
    if run.format.bits <= 4 or run.inputs % Format.Q4.group:
        return run
    return dataclasses.replace(
        run, format=Format.Q4, read=lambda part: quantise(run.read(part).decode(), Format.Q4)
    )


def _row_checksums(matrix: Matrix) -> Tensor:
    """Odd multipliers make any change to one value show, at the speed of the device."""
    words = matrix.decode().contiguous().view(torch.int32)
    return (words * torch.arange(1, 2 * words.shape[1], 2, device=words.device)).sum(1)


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


def _kernels_can_interleave(gate: Rows, up: Rows) -> bool:
    """A tile has one format, so the kernels for ggml's types interleave two for themselves."""
    whole_tiles = len(gate.span) % TILE_ROWS == 0
    return gate.format != up.format and gate.format.is_gguf and up.format.is_gguf and whole_tiles


def _interleave(gate: Matrix, up: Matrix) -> Matrix:
    def alternate(a: Tensor, b: Tensor) -> Tensor:
        if a.dtype != b.dtype:
            a, b = a.float(), b.float()
        blocks = [
            t.contiguous().view(len(t) // GATE_INTERLEAVE, -1).view(torch.uint8) for t in (a, b)
        ]
        return torch.cat(blocks, dim=1).view(a.dtype).view(-1, *a.shape[1:])

    def optional(a: Tensor | None, b: Tensor | None) -> Tensor | None:
        return None if a is None or b is None else alternate(a, b)

    if gate.format.is_gguf:
        return dataclasses.replace(gate, codes=alternate(gate.codes, up.codes))
    return Matrix(
        gate.format,
        alternate(gate.codes, up.codes),
        optional(gate.group_scales, up.group_scales),
        alternate(gate.row_scales_or_ones(), up.row_scales_or_ones()),
        optional(gate.group_zeros, up.group_zeros),
    )


def _as_dense(runs: list[Rows]) -> Rows:
    """Runs whose formats change inside a tile, or too often, as one unquantised run."""
    log.warning(
        "%s mixes formats too finely for the packed layout; holding it in BF16", runs[0].name
    )

    def read(part: range) -> Matrix:
        pieces, first = [], 0
        for run in runs:
            if span := run.span[max(part.start - first, 0) : max(part.stop - first, 0)]:
                pieces.append(run.read(span).decode())
            first += len(run.span)
        return Matrix(Format.DENSE, torch.cat(pieces))

    total = sum(len(run.span) for run in runs)
    return Rows(runs[0].name, Format.DENSE, range(total), runs[0].inputs, read)
