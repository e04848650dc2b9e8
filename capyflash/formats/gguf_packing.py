"""ggml's blocks into the layouts of `gguf_layouts.py`."""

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

    codes, signs = kind.read_codes(matrix.codes)
    scales, factors, minimums, minimum_factors = kind.read_scales(matrix.codes)
    if layout.code is Code.INTEGER:
        codes = codes ^ 128 if layout.code_bits == 8 else codes  # bytes are two's complement
        planes = [_streams(taken(codes, 1), layout.code_bits)]
    elif layout.code is Code.PAIR:
        # The two pairs of a lane's step are one field.
        pairs = (codes[:, ::2] | codes[:, 1::2] << 4).contiguous().view(torch.int16)
        planes = _strings(taken(pairs, 4), 16, lanes=4)
    else:
        indices = taken(codes, layout.code_values)
        planes = _strings(indices, layout.code_bits, lanes=16 // layout.code_values)
    if signs is not None:
        planes += _signs(taken(signs, 1), layout.signs)
    for field in (f for f in (scales, minimums) if f is not None and layout.scale_bits):
        words = field.view(torch.int16) if field.is_floating_point() else field
        planes += _strings(taken(words, layout.group), layout.scale_bits, lanes=1)
    slabs = torch.cat([plane.flatten(2).view(torch.uint8) for plane in planes], dim=2)
    parts = [slabs.view(len(slabs), stages, -1)]
    for field in (f for f in (factors, minimum_factors) if f is not None):
        halves = taken(field, STAGE_COLUMNS).permute(0, 4, 3, 1, 2, 5)  # tile stage g m r
        parts.append(halves.flatten(2).contiguous().view(torch.uint8))
    return torch.cat(parts, dim=2).flatten(), torch.full((rows,), kind.unit, device=slabs.device)


def moves_whole_stages(columns: Tensor, kind: BlockType) -> bool:
    """Whether each 128 of `columns` are consecutive, and under factors of their own."""
    unit = min(kind.values, STAGE_COLUMNS)
    if len(columns) % unit:
        return False
    runs = columns.view(-1, unit)
    return torch.equal(runs, runs[:, :1] // unit * unit + torch.arange(unit))


def _streams(codes: Tensor, bits: int) -> Tensor:
    """int16 `[tile, slab, word, g t m, e]`."""
    axes = codes.unflatten(5, (4, 4, 2, 2))  # tile m r g slab step t c e
    pairs = axes.permute(5, 7, 2, 0, 4, 3, 6, 1, 8).reshape(16, len(codes), -1, 64, 2)
    return torch.stack(bit_stream(pairs.short(), bits), dim=2)


def _signs(signs: Tensor, stored: int) -> list[Tensor]:
    """int16 `[tile, slab, owner, column]` for each two of an owner's first `stored` columns."""
    axes = signs.unflatten(5, (4, 2, 8))  # tile m r g slab step t/2 column
    bits = axes.permute(1, 5, 2, 0, 4, 3, 6, 7).reshape(16, len(signs), -1, 16, 8)
    (strings,) = bit_stream(bits.short(), 1)
    return [word.contiguous() for word in strings[..., :stored].split(2, dim=3)]


def _strings(fields: Tensor, bits: int, lanes: int) -> list[Tensor]:
    """`[tile, slab, owner]` for each word. A row's fields take turns among `lanes` owners."""
    axes = fields.unflatten(5, (-1, lanes))  # tile m r g slab step lane
    ordered = axes.permute(1, 5, 2, 0, 4, 3, 6).flatten(0, 2).flatten(3).int() & 2**bits - 1
    words = [torch.zeros_like(ordered[0]) for _ in range(ceil_div(len(ordered) * bits, 32))]
    for index, field in enumerate(ordered):
        word, shift = divmod(index * bits, 32)
        words[word] |= field << shift
        if shift + bits > 32:
            words[word + 1] |= field >> 32 - shift
    if len(ordered) * bits % 32:
        words[-1] = words[-1].short()
    return [word.contiguous() for word in words]
