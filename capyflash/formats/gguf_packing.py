"""ggml's blocks into the layouts of `gguf_layouts.py`."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

from capyflash.formats.gguf_blocks import BlockType, level_table, scale_table
from capyflash.formats.gguf_layouts import LAYOUTS, STAGE_COLUMNS, Code
from capyflash.formats.matrix import Matrix
from capyflash.formats.packing import SLAB_COLUMNS, TILE_ROWS, bit_stream
from capyflash.sizes import ceil_div


def lookup_table(kind: BlockType, device: torch.device) -> Tensor:
    """The bytes that come before a run's tiles."""
    code = LAYOUTS[kind.name].code
    if code is Code.INTEGER:
        return torch.empty(0, dtype=torch.uint8, device=device)
    levels = level_table(kind.name, device)
    if code is Code.GRID:
        return levels.byte().flatten()
    if code is Code.SELECTORS:  # `Slab::selected_pairs` has the bytes that these nibbles select.
        return (
            torch.where(levels == 43, 0x72, torch.where(levels == 25, 0x41, 0x40)).byte().flatten()
        )
    if code is Code.SHIFTED_GRID:
        return (levels[: len(levels) // 2] + 8).byte().flatten()
    pairs = torch.cartesian_prod(levels[:, 0], levels[:, 0]).flip(1).bfloat16().flatten()
    tables = (pairs, scale_table(kind.name, device))
    return torch.cat([table.view(torch.uint8) for table in tables if table is not None])


def pack_blocks(matrix: Matrix) -> tuple[Tensor, Tensor]:
    """The bytes of whole tiles, and the float32 factor that each row still needs.

    Padding has scales, or factors, of zero.
    """
    kind = matrix.format.blocks
    layout = LAYOUTS[kind.name]
    stored = matrix.codes.shape[1] // kind.size * kind.values
    columns = torch.arange(stored) if matrix.columns is None else matrix.columns
    if not moves_whole_stages(columns, kind):
        raise ValueError(f"{kind.name} columns can only be taken {STAGE_COLUMNS} at a time")
    columns = columns.to(matrix.codes.device)
    rows = ceil_div(len(matrix.codes), TILE_ROWS) * TILE_ROWS
    stages = ceil_div(len(columns), STAGE_COLUMNS)

    def taken(field: Tensor, width: int) -> Tensor:
        """One for every `width` columns, as `[tile, m, r, g, slab or stage, within it]`."""
        if matrix.columns is not None or stored != width * field.shape[1]:
            field = field[:, columns[::width] // (stored // field.shape[1])]
        count = stages * STAGE_COLUMNS // width
        if field.shape != (rows, count):
            field = F.pad(field, (0, count - field.shape[1], 0, rows - len(field)))
        within = ceil_div(SLAB_COLUMNS, width)
        return field.reshape(-1, 2, 2, 8, count // within, within)

    def by_lane(field: Tensor, width: int, run: int = 4) -> Tensor:
        """As `taken`, but a slab is `[step, owner, field]`, where an owner has `run` columns."""
        runs = taken(field, width).unflatten(5, (-1, run // width))
        if run < layout.lane_columns:
            return runs.unflatten(5, (2, 4, 2)).transpose(6, 7).flatten(5, 6)
        return runs.unflatten(5, (-1, 4 * layout.lane_columns // run))

    codes, signs = kind.read_codes(matrix.codes)
    scales, factors, minimums, minimum_factors = kind.read_scales(matrix.codes)
    if layout.code is Code.INTEGER:
        codes = codes ^ 128 if layout.code_bits == 8 else codes  # Bytes are two's complement.
        strings = [_integer_strings(by_lane(codes, 1), layout.code_bits)]
    elif layout.code is Code.PAIR:
        # The two pairs of a lane's step are one field.
        pairs = (codes[:, ::2] | codes[:, 1::2] << 4).contiguous().view(torch.int16)
        strings = [_index_strings(by_lane(pairs, 4), 16)]
    else:
        indices = by_lane(codes, layout.code_values, run=layout.code_values)
        strings = [_index_strings(indices, layout.code_bits)]
    if signs is not None:
        strings.append(_sign_strings(by_lane(signs, 1, run=4 if layout.signs == 8 else 8)))
    if layout.scale_bits:
        fields = [taken(f, layout.group) for f in (scales, minimums) if f is not None]
        strings.append(_row_strings(fields, layout.scale_bits))
    parts = [_side_by_side(strings).view(rows // TILE_ROWS, stages, -1)]
    if fields := [taken(f, STAGE_COLUMNS) for f in (factors, minimum_factors) if f is not None]:
        parts.append(_side_by_side([_row_strings(fields, 16)]))
    row_factors = torch.full((rows,), kind.unit * layout.shrinkage, device=codes.device)
    return torch.cat(parts, dim=2).flatten(), row_factors


def moves_whole_stages(columns: Tensor, kind: BlockType) -> bool:
    """Whether each 128 of `columns` are consecutive, and under factors of their own."""
    unit = min(kind.values, STAGE_COLUMNS)
    if len(columns) % unit:
        return False
    runs = columns.view(-1, unit)
    return torch.equal(runs, runs[:, :1] // unit * unit + torch.arange(unit))


# A string is the bytes of one owner. The functions below give uint8 `[tile, slab, owner, byte]`.


def _integer_strings(codes: Tensor, bits: int) -> Tensor:
    axes = codes.unflatten(7, (2, 2))  # tile m r g slab step t c e
    pairs = axes.permute(5, 7, 2, 0, 4, 3, 6, 1, 8).reshape(16, len(codes), -1, 32, 4)
    return torch.cat(bit_stream(pairs.short(), bits), dim=3).view(torch.uint8)


def _index_strings(indices: Tensor, bits: int) -> Tensor:
    axes = indices[..., 0]  # tile m r g slab step owner
    return _bit_strings(axes.permute(1, 5, 2, 0, 4, 3, 6).flatten(0, 2).flatten(3), bits)


def _row_strings(fields: list[Tensor], bits: int) -> Tensor:
    ordered = torch.cat(fields, dim=5).permute(5, 1, 2, 0, 4, 3).flatten(0, 2)
    return _bit_strings(ordered.view(torch.int16) if bits == 16 else ordered, bits)


def _sign_strings(signs: Tensor) -> Tensor:
    ordered = signs.permute(1, 5, 2, 0, 4, 3, 6, 7).flatten(0, 2).flatten(3, 4)
    bits = ordered.unflatten(0, (-1, 8)).movedim(0, 4)  # bit tile slab owner byte column
    columns = sum((bit << place for place, bit in enumerate(bits[1:], 1)), bits[0])
    if columns.shape[4] == 4:
        return columns.flatten(3)
    parities = torch.stack([*itertools.accumulate(columns.unbind(4)[:7], Tensor.__xor__)], dim=4)
    return torch.cat([part.flatten(3) for part in parities.split(4, dim=4)], dim=3)


def _bit_strings(fields: Tensor, bits: int) -> Tensor:
    """The first axis of `fields` runs along the strings."""
    words = [
        fields.new_zeros(fields.shape[1:], dtype=torch.int32)
        for _ in range(ceil_div(len(fields) * bits, 32))
    ]
    for index, field in enumerate(fields.int() & 2**bits - 1):
        word, shift = divmod(index * bits, 32)
        words[word] |= field << shift
        if shift + bits > 32:
            words[word + 1] |= field >> 32 - shift
    return torch.stack(words, dim=3).view(torch.uint8)[..., : len(fields) * bits // 8]


def _side_by_side(strings: list[Tensor]) -> Tensor:
    """`[tile, slab, byte]`, with each piece of a string beside those of the other owners."""
    pieces: list[Tensor] = []
    for string in strings:
        whole, rest = divmod(string.shape[3], 16)
        pieces += string.split([16] * whole + [size for size in (8, 4, 2, 1) if rest & size], dim=3)
    return torch.cat([piece.flatten(2) for piece in pieces], dim=2)
