"""How each numeric format is laid out in an object, and how its rows are unpacked and packed.

Whole rows travel to the device as stored. Columns are cut and codes widened there, in 8-bit
temporaries.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from capyflash.formats.matrix import GGUF_FORMATS, Format, Matrix
from capyflash.weights.blocks import (
    E4M3_NAN,
    bit_fields,
    columns_of_blocks,
    cut,
    groups_of,
    packed_fields,
)
from capyflash.weights.ninfer.container import round_up
from capyflash.weights.ninfer.directory import TensorObject, require

PLANE_ALIGNMENT = 256

Read = Callable[[int, int], Tensor]
"""`(offset in the object, size)` to uint8 on the device that unpacks."""

Store = Callable[[int, Tensor], None]
"""Takes `(offset in the object, words of any type)`."""


@dataclass(frozen=True)
class Plane:
    """A run of an object in which every row takes the same number of bytes."""

    offset: int
    height: int
    row_bytes: int

    @property
    def end(self) -> int:
        return self.offset + self.height * self.row_bytes

    def followed_by(self, height: int, row_bytes: int) -> "Plane":
        return Plane(round_up(self.end, PLANE_ALIGNMENT), height, row_bytes)

    def fetch(self, read: Read, rows: range) -> Tensor:
        data = read(self.offset + rows.start * self.row_bytes, len(rows) * self.row_bytes)
        return data.view(len(rows), self.row_bytes)

    def put(self, store: Store, first_row: int, rows: Tensor) -> None:
        store(self.offset + first_row * self.row_bytes, rows)


class Contiguous:
    """Plain words, in any shape."""

    name = "contiguous_le_v1"
    format = Format.DENSE

    def __init__(self, tensor: TensorObject, dtype: torch.dtype):
        self.dtype = dtype
        self.size = math.prod(tensor.shape) * dtype.itemsize

    def elements(self, read: Read, elements: range) -> Tensor:
        width = self.dtype.itemsize
        return read(elements.start * width, len(elements) * width).view(self.dtype)

    def store(self, store: Store, first_element: int, values: Tensor) -> None:
        store(first_element * self.dtype.itemsize, values.to(self.dtype))


class Quantised(ABC):
    """A matrix of codes and scales."""

    name: str
    format: Format
    size: int

    def __init__(self, tensor: TensorObject):
        require(len(tensor.shape) == 2, f"object {tensor.id!r} is quantised but not a matrix")
        self.id = tensor.id
        self.height, self.width = tensor.shape

    @abstractmethod
    def block(self, read: Read, rows: range, columns: range) -> Matrix: ...

    @abstractmethod
    def store(self, store: Store, first_row: int, matrix: Matrix) -> None:
        """Whole rows, with only the scales that the layout has and can hold exactly."""

    def elements(self, read: Read, elements: range) -> Tensor:
        first, skipped = divmod(elements.start, self.width)
        rows = range(first, -(-elements.stop // self.width))
        values = self.block(read, rows, range(self.width)).decode().flatten()
        return values[skipped : skipped + len(elements)]

    def _require_all(self, valid: Tensor, what: str) -> None:
        require(valid.all(), f"object {self.id!r} holds an invalid {what}")

    def _group_scales(self, scales: Tensor, columns: range) -> Tensor:
        return cut(scales, groups_of(columns, self.format))


class RowSplit(Quantised):
    """Signed integers, rows padded to 128: low nibbles (or bytes) | bits above | fp16 scales."""

    name = "row_split_k128_v1"

    def __init__(self, tensor: TensorObject, format: Format):
        super().__init__(tensor)
        self.format = format
        self._padded = padded = round_up(self.width, 128)
        self._base_bits = 8 if format is Format.Q8 else 4
        self._high_bits = format.bits - self._base_bits
        self._base = Plane(0, self.height, padded * self._base_bits // 8)
        self._high = self._base.followed_by(self.height, padded * self._high_bits // 8)
        self._scales = self._high.followed_by(self.height, 2 * padded // format.group)
        self.size = self._scales.end

    def block(self, read: Read, rows: range, columns: range) -> Matrix:
        codes = bit_fields(self._base.fetch(read, rows), self._base_bits, columns)
        if self._high_bits:
            high = bit_fields(self._high.fetch(read, rows), self._high_bits, columns)
            codes |= high.bitwise_left_shift_(self._base_bits)
        spare = 8 - self.format.bits  # shifting up, then down as signed, extends the sign
        codes = codes.bitwise_left_shift_(spare).view(torch.int8).bitwise_right_shift_(spare)
        scales = self._group_scales(self._scales.fetch(read, rows).view(torch.float16), columns)
        self._require_all(scales.isfinite(), "scale")
        return Matrix(self.format, codes, group_scales=scales)

    def store(self, store: Store, first_row: int, matrix: Matrix) -> None:
        assert matrix.group_scales is not None
        codes = _padded(matrix.codes.view(torch.uint8), self._padded)
        self._base.put(store, first_row, packed_fields(codes, self._base_bits))
        if self._high_bits:
            high = packed_fields(codes >> self._base_bits, self._high_bits)
            self._high.put(store, first_row, high)
        scales = _padded(matrix.group_scales, self._padded // self.format.group)
        self._scales.put(store, first_row, scales)


class ThreeBits(Quantised):
    """A stream of 3-bit signed codes | fp16 scales, one for each 128."""

    name = RowSplit.name
    format = Format.Q3_G128
    _CODE_BYTES = 48

    def __init__(self, tensor: TensorObject):
        super().__init__(tensor)
        groups, spare = divmod(self.width, self.format.group)
        require(not spare, f"the rows of object {tensor.id!r} are not whole groups of 128")
        self._codes = Plane(0, self.height, groups * self._CODE_BYTES)
        self._scales = self._codes.followed_by(self.height, 2 * groups)
        self.size = self._scales.end

    def block(self, read: Read, rows: range, columns: range) -> Matrix:
        groups = groups_of(columns, self.format)
        codes = cut(self._codes.fetch(read, rows).unflatten(1, (-1, self._CODE_BYTES)), groups)
        scales = cut(self._scales.fetch(read, rows).unflatten(1, (-1, 2)), groups)
        self._require_all(scales.view(torch.float16).isfinite(), "scale")
        blocks = torch.cat((codes, scales), dim=2).flatten(1)
        return columns_of_blocks(self.format, blocks, groups.start, columns)

    def store(self, store: Store, first_row: int, matrix: Matrix) -> None:
        blocks = self.format.blocks.split(matrix.codes)
        self._codes.put(store, first_row, blocks[..., : self._CODE_BYTES].flatten(1).contiguous())
        self._scales.put(store, first_row, blocks[..., self._CODE_BYTES :].flatten(1).contiguous())


class BlockScale(Quantised):
    """NVFP4: nibbles | E4M3 scales, swizzled in tiles of 128 rows | fp32 divisors."""

    name = "block_scale_k16_m128x4_v1"
    format = Format.NVFP4
    TILE = 128

    def __init__(self, tensor: TensorObject):
        super().__init__(tensor)
        whole = self.height % self.TILE == self.width % 64 == self.height % tensor.divisors == 0
        require(whole, f"object {tensor.id!r} has a shape that NVFP4 cannot hold")
        self._codes = Plane(0, self.height, self.width // 2)
        self._tiles = self._codes.followed_by(
            self.height // self.TILE, self.TILE * self.width // self.format.group
        )
        self._divisors = tensor.divisors
        self.size = self._tiles.end + 4 * tensor.divisors

    def block(self, read: Read, rows: range, columns: range) -> Matrix:
        codes = bit_fields(self._codes.fetch(read, rows), 4, columns)
        scales = self._group_scales(self._unswizzled_scales(read, rows), columns)
        self._require_all(scales < E4M3_NAN, "scale")
        divisors = read(self._tiles.end, 4 * self._divisors).view(torch.float32)
        self._require_all(divisors.isfinite() & (divisors > 0), "divisor")
        divisors = divisors.repeat_interleave(self.height // self._divisors)[rows.start : rows.stop]
        return Matrix(self.format, codes, scales.view(torch.float8_e4m3fn), divisors)

    def store(self, store: Store, first_row: int, matrix: Matrix) -> None:
        """Whole tiles, of one divisor."""
        assert matrix.group_scales is not None and matrix.row_scales is not None
        self._codes.put(store, first_row, packed_fields(matrix.codes, 4))
        scales = matrix.group_scales.view(torch.uint8).view(-1, 4, 32, self.width // 64, 4)
        self._tiles.put(store, first_row // self.TILE, scales.permute(0, 3, 2, 1, 4))
        store(self._tiles.end, matrix.row_scales[:1])

    def _unswizzled_scales(self, read: Read, rows: range) -> Tensor:
        first, skipped = divmod(rows.start, self.TILE)
        tiles = self._tiles.fetch(read, range(first, -(-rows.stop // self.TILE)))
        # Stored as [tile, group / 4, row % 32, row / 32, group % 4].
        scales = tiles.view(len(tiles), self.width // 64, 32, 4, 4).permute(0, 3, 2, 1, 4)
        return scales.reshape(-1, self.width // self.format.group)[skipped : skipped + len(rows)]


class RowScale(Quantised):
    """FP8: E4M3 bytes | one bf16 scale a row."""

    name = "row_scale_v1"
    format = Format.FP8

    def __init__(self, tensor: TensorObject):
        super().__init__(tensor)
        self._codes = Plane(0, self.height, self.width)
        self._scales = self._codes.followed_by(self.height, 2)
        self.size = self._scales.end

    def block(self, read: Read, rows: range, columns: range) -> Matrix:
        codes = bit_fields(self._codes.fetch(read, rows), 8, columns)
        self._require_all((codes & E4M3_NAN) != E4M3_NAN, "code")
        scales = self._scales.fetch(read, rows).view(torch.bfloat16).flatten().float()
        self._require_all(scales.isfinite() & (scales >= 0), "scale")
        return Matrix(self.format, codes.view(torch.float8_e4m3fn), row_scales=scales)

    def store(self, store: Store, first_row: int, matrix: Matrix) -> None:
        assert matrix.row_scales is not None
        self._codes.put(store, first_row, matrix.codes)
        self._scales.put(store, first_row, matrix.row_scales.bfloat16())


class GgufBlocks(Quantised):
    """Rows of ggml's blocks, as in a GGUF file."""

    name = "gguf_blocks_v1"

    def __init__(self, tensor: TensorObject, format: Format):
        super().__init__(tensor)
        self.format = format
        blocks, spare = divmod(self.width, format.blocks.values)
        require(not spare, f"the rows of object {tensor.id!r} are not whole {tensor.format} blocks")
        self._rows = Plane(0, self.height, blocks * format.blocks.size)
        self.size = self._rows.end

    def block(self, read: Read, rows: range, columns: range) -> Matrix:
        kind, groups = self.format.blocks, groups_of(columns, self.format)
        blocks = cut(kind.split(self._rows.fetch(read, rows)), groups).flatten(1)
        require(kind.is_finite(blocks), f"object {self.id!r} holds an invalid scale")
        return columns_of_blocks(self.format, blocks, groups.start, columns)

    def store(self, store: Store, first_row: int, matrix: Matrix) -> None:
        """The blocks as they are. Any order of their columns is for the directory to hold."""
        self._rows.put(store, first_row, matrix.codes)


Layout = Contiguous | Quantised

LAYOUTS: dict[tuple[str, str], Callable[[TensorObject], Layout]] = {
    ("bf16", Contiguous.name): partial(Contiguous, dtype=torch.bfloat16),
    ("fp32", Contiguous.name): partial(Contiguous, dtype=torch.float32),
    ("int32", Contiguous.name): partial(Contiguous, dtype=torch.int32),
    ("q3_g128_fp16", ThreeBits.name): ThreeBits,
    ("q4_g64_fp16", RowSplit.name): partial(RowSplit, format=Format.Q4),
    ("q5_g64_fp16", RowSplit.name): partial(RowSplit, format=Format.Q5),
    ("q6_g64_fp16", RowSplit.name): partial(RowSplit, format=Format.Q6),
    ("q8_g32_fp16", RowSplit.name): partial(RowSplit, format=Format.Q8),
    ("nvfp4", BlockScale.name): BlockScale,
    ("fp8_e4m3fn_row_bf16", RowScale.name): RowScale,
    **{(f.name.lower(), GgufBlocks.name): partial(GgufBlocks, format=f) for f in GGUF_FORMATS},
}
"""By the directory's `format` and `layout`."""

STORED_NAMES = {
    Format.DENSE: "bf16",
    Format.FP8: "fp8_e4m3fn_row_bf16",
    Format.NVFP4: "nvfp4",
    Format.Q3_G128: "q3_g128_fp16",
    Format.Q4: "q4_g64_fp16",
    Format.Q5: "q5_g64_fp16",
    Format.Q6: "q6_g64_fp16",
    Format.Q8: "q8_g32_fp16",
    **{format: format.name.lower() for format in GGUF_FORMATS},
}
"""What a directory calls each format that it can hold."""


def _padded(rows: Tensor, width: int) -> Tensor:
    return torch.nn.functional.pad(rows, (0, width - rows.shape[1]))
