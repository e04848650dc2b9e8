"""A projection's weights as the ops hold them: packed on a GPU, float32 on the CPU."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from capyflash.device.extension import native, stream
from capyflash.formats.gguf_layouts import LAYOUTS
from capyflash.formats.gguf_packing import lookup_table, pack_blocks
from capyflash.formats.matrix import Format, Matrix
from capyflash.formats.packing import TILE_ROWS, pack, tile_bytes
from capyflash.ops.room import ROOM_ALIGNMENT, Room
from capyflash.ops.rounded import Rounded, RoundedProduct, Rounding
from capyflash.sizes import ceil_div, round_up

MAX_SEGMENTS = 4

Product = Callable[[Tensor], Tensor] | RoundedProduct
"""Takes `x` to `x @ weight.T`."""


class LossyPrefill(Protocol):
    """Makes a weight's product for a long prefill, with activations in fewer than 16 bits."""

    name: Rounding

    def __call__(self, on: int | None = None, room: Room | None = None) -> Product:
        """A GPU writes its copy of the weight `on` that stream and into that `room`, if given."""


@dataclass(frozen=True)
class Segment:
    """Consecutive rows of one format, and where their tiles start."""

    format: Format
    rows: range
    offset: int

    @property
    def kind(self) -> "native.Format | int":
        """How the kernels know its format: ggml's types go by the number of their layout."""
        if self.format.is_gguf:
            return LAYOUTS[self.format.blocks.name].number
        return getattr(native.Format, self.format.name)


class Weight:
    """`[outputs, inputs]`, in up to four runs of rows that may differ in format.

    It is sized first and given memory later, so that a model can be planned before it is read.
    Every run but the last is a multiple of 32 rows.

    An `interleaved` weight has two equally long runs of ggml's types, and is filled one run after
    the other. To every op its rows are 16 of the first run, 16 of the second, and so on.
    """

    def __init__(
        self,
        runs: list[tuple[Format, int]],
        inputs: int,
        device: torch.device,
        interleaved: bool = False,
    ):
        self.inputs = inputs
        self.interleaved = interleaved
        self.activation_bits = 16
        """The fewest bits to which the model's makers allow its input to be rounded."""
        self._packed = device.type != "cpu"
        self.outputs = 0
        self.segments: list[Segment] = []
        self.dense: Tensor | None = None
        """Its values, on the CPU."""
        self.lossy: LossyPrefill | None = None
        offset = 0
        for format, rows in runs:
            offset += LAYOUTS[format.blocks.name].table_bytes if format.is_gguf else 0
            self.segments.append(Segment(format, range(self.outputs, self.outputs + rows), offset))
            self.outputs += rows
            offset += ceil_div(rows, TILE_ROWS) * tile_bytes(format, inputs)
        self._factors_at = offset
        self.tiles = ceil_div(self.outputs, TILE_ROWS)
        packed = offset + 4 * self.tiles * TILE_ROWS
        self.elements = self.outputs * inputs
        self.nbytes = packed if self._packed else 4 * self.elements

    def place(self, memory: Tensor) -> None:
        """Takes `nbytes` of uint8, aligned to 16: on its device, or pinned."""
        self._memory = memory
        if self._packed:
            self.factors = memory[self._factors_at :].view(torch.float32)
        else:
            self.dense = memory.view(torch.float32).view(self.outputs, self.inputs)

    def fill(self, first_row: int, matrix: Matrix) -> None:
        """Writes rows of one segment, starting at a multiple of 32."""
        if self.dense is not None:
            self._put_rows(self.dense, first_row, matrix.decode())
            return
        segment = next(s for s in self.segments if first_row in s.rows)
        tiles_before = (first_row - segment.rows.start) // TILE_ROWS
        start = segment.offset + tiles_before * tile_bytes(segment.format, self.inputs)
        tiles, factors = pack_blocks(matrix) if matrix.format.is_gguf else pack(matrix)
        self._memory[start : start + len(tiles)] = tiles
        self._put_rows(self.factors, first_row, factors)
        if matrix.format.is_gguf and not tiles_before:
            table = lookup_table(matrix.format.blocks, tiles.device)
            self._memory[start - len(table) : start] = table

    def _put_rows(self, into: Tensor, first_row: int, rows: Tensor) -> None:
        if self.interleaved:
            run, first_row = divmod(first_row, self.outputs // 2)
            into = into.unflatten(0, (-1, 2, TILE_ROWS // 2))[:, run]
            rows, first_row = rows.unflatten(0, (-1, TILE_ROWS // 2)), 2 * first_row // TILE_ROWS
        into[first_row : first_row + len(rows)] = rows

    @functools.cached_property
    def handle(self) -> "native.Weight":
        segments = []
        for segment in self.segments:
            tiles = ceil_div(len(segment.rows), TILE_ROWS)
            stop = segment.offset + tiles * tile_bytes(segment.format, self.inputs)
            segments.append((segment.kind, tiles, self._memory[segment.offset : stop]))
        return native.Weight(
            segments=segments,
            factors=self.factors,
            outputs=self.outputs,
            inputs=self.inputs,
            interleaved=self.interleaved,
        )

    @property
    def rounding(self) -> Rounding | None:
        """How a long prefill's kernels want its tokens. The CPU's products round their own."""
        return self.lossy.name if self.lossy and self._packed else None

    @property
    def takes_tiles(self) -> bool:
        """Whether its products read and write tiled activations."""
        return self._packed and not any(segment.format.is_gguf for segment in self.segments)

    @property
    def expanded_bytes(self) -> int:
        """The most that a long prefill's copy of it takes."""
        return 2 * self.elements if self._packed else 0

    @property
    def room_bytes(self) -> int:
        """What that copy takes of a `Room`, in the precision that was chosen."""
        rounded = Rounded.most_bytes(self.outputs, self.inputs)
        return round_up(rounded if self.rounding else self.expanded_bytes, ROOM_ALIGNMENT)

    def expand(self, room: Room | None = None) -> Tensor:
        """A GPU weight's values, rounded to BF16."""
        dense = (room or self.factors).new_empty((self.outputs, self.inputs), dtype=torch.bfloat16)
        native.expand(weight=self.handle, out=dense, stream=stream())
        return dense
