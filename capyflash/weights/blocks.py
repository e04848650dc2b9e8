"""Cutting and joining matrices without decoding them."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from capyflash.formats.matrix import Format, Matrix

E4M3_NAN = 0x7F


def bit_fields(packed: Tensor, bits: int, columns: range) -> Tensor:
    """One uint8 for each of `columns`, from rows of `bits`-wide fields packed lowest first."""
    per_byte = 8 // bits
    fields = packed[:, columns.start // per_byte : -(-columns.stop // per_byte)]
    if per_byte > 1:
        shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=packed.device)
        fields = (fields[:, :, None] >> shifts).bitwise_and_(2**bits - 1).flatten(1)
    return fields[:, : len(columns)].contiguous()


def packed_fields(fields: Tensor, bits: int) -> Tensor:
    """The inverse of `bit_fields`, keeping the low `bits` of each uint8."""
    per_byte = 8 // bits
    packed = torch.zeros_like(fields[:, ::per_byte])
    for index in range(per_byte):
        packed |= (fields[:, index::per_byte] & (2**bits - 1)) << index * bits
    return packed


def groups_of(columns: range, format: Format) -> range:
    return range(columns.start // format.group, -(-columns.stop // format.group))


def cut(values: Tensor, columns: range) -> Tensor:
    return values[:, columns.start : columns.stop].contiguous()


def in_runs(rows: range, height: int) -> Iterator[range]:
    return (rows[first : first + height] for first in range(0, len(rows), height))


def keep_columns(matrix: Matrix, columns: range) -> Matrix:
    scales, zeros = (
        None if values is None else cut(values, groups_of(columns, matrix.format))
        for values in (matrix.group_scales, matrix.group_zeros)
    )
    return Matrix(matrix.format, cut(matrix.codes, columns), scales, matrix.row_scales, zeros)


def columns_of_blocks(format: Format, blocks: Tensor, first_block: int, columns: range) -> Matrix:
    """`columns` of a GGUF matrix, given the blocks that hold them."""
    start = first_block * format.blocks.values
    held = range(start, start + blocks.shape[1] // format.blocks.size * format.blocks.values)
    index = None if columns == held else torch.arange(columns.start - start, columns.stop - start)
    return Matrix(format, blocks, columns=index)


def keep_rows(matrix: Matrix, rows: Tensor) -> Matrix:
    rows = rows.to(matrix.codes.device)
    others = (None if values is None else _rows(values, rows) for values in _scales(matrix))
    return Matrix(matrix.format, _rows(matrix.codes, rows), *others)


def stack(blocks: list[Matrix]) -> Matrix:
    """Blocks of one format, one above the other."""
    if len(blocks) == 1:
        return blocks[0]
    (format,) = {block.format for block in blocks}
    kinds = zip(*map(_scales, blocks), strict=True)
    others = (None if kind[0] is None else torch.cat(kind) for kind in kinds)
    codes = torch.cat([block.codes for block in blocks])
    return replace(Matrix(format, codes, *others), columns=blocks[0].columns)


def power_of_two_below(values: Tensor) -> Tensor:
    """The float32 values without sign or mantissa. Scaling by these rounds nothing."""
    return (values.view(torch.int32) & 0x7F800000).view(torch.float32)


def _scales(matrix: Matrix) -> tuple[Tensor | None, ...]:
    return matrix.group_scales, matrix.row_scales, matrix.group_zeros


def _rows(values: Tensor, rows: Tensor) -> Tensor:
    """As bytes, since not every backend indexes 8-bit floats."""
    if values.dtype == torch.float8_e4m3fn:
        return values.view(torch.uint8)[rows].view(values.dtype)
    return values[rows]
