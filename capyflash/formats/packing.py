"""The GPU's layout of all but ggml's formats; `csrc/linear/formats.cuh` reads it.

A matrix is `[tiles of 32 rows][slabs of 64 columns][codes, scales, zeros]`. Within a slab

    row    = 16 m + 8 r + g
    column = 32 h + 8 t + 4 s + 2 c + e

lane `4 g + t` holds, for each `m`, the sixteen pairs `j = (h, s, c, r)` that are its A fragments
in four `m16n8k16` steps. Codes of `b` bits form two bit streams over `j`, one for each `e`, in the
low and high halves of `b` words, stored as `[word][lane][m]`.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from capyflash.formats.gguf_layouts import LAYOUTS, STAGE_COLUMNS
from capyflash.formats.matrix import Format, Matrix
from capyflash.sizes import ceil_div

TILE_ROWS = 32
SLAB_COLUMNS = 64
COLUMN_UNIT = 128

# For each of a word's four E2M1 pairs, the bit that takes each code bit. Three pairs then reach
# BF16's sign and low exponent by one rotation, which carries the signs of pairs 1 and 2 across
# from the other half, and the last by one multiplication.
_E2M1_BITS = ((6, 7, 8, 15), (9, 10, 11, 2), (12, 13, 14, 5), (3, 4, 0, 1))


def tile_bytes(format: Format, columns: int) -> int:
    if format.is_gguf:
        stage_bytes = TILE_ROWS * LAYOUTS[format.blocks.name].stage_bits // 8
        return ceil_div(columns, STAGE_COLUMNS) * stage_bytes
    group_bytes = {Format.NVFP4: 1, Format.Q4_ZEROS: 3}.get(format, 2)
    scales = TILE_ROWS * SLAB_COLUMNS // format.group * group_bytes if format.group else 0
    slabs = ceil_div(columns, COLUMN_UNIT) * COLUMN_UNIT // SLAB_COLUMNS
    return slabs * (256 * format.bits + scales)


def pack(matrix: Matrix) -> tuple[Tensor, Tensor]:
    """The bytes of whole tiles, zero-padded, and the float32 factor that each row still needs."""
    format = matrix.format
    rows, columns = matrix.codes.shape
    padded = (ceil_div(rows, TILE_ROWS) * TILE_ROWS, ceil_div(columns, COLUMN_UNIT) * COLUMN_UNIT)
    factors = torch.ones(rows, device=matrix.codes.device)
    planes = []
    if format is Format.DENSE:
        codes = matrix.codes.bfloat16().view(torch.int16)
    else:
        codes = matrix.codes.view(torch.uint8)
    if matrix.row_scales is not None:
        # The NVFP4 decoder leaves a factor of 2^7 out.
        factors = 128 / matrix.row_scales if format is Format.NVFP4 else matrix.row_scales
    if format is Format.Q4:
        factors = 64 * factors  # and this one 2^6
    codes = _pad(codes, padded)
    if matrix.group_scales is not None:
        scales = _pad(matrix.group_scales.half(), (padded[0], padded[1] // format.group))
        if format is Format.NVFP4:
            codes = (codes.unflatten(1, (-1, 16)) * (scales != 0)[..., None]).flatten(1)
            planes.append(_nvfp4_scales(scales))
        else:
            planes.append(_by_slab(scales, format))
        if matrix.group_zeros is not None:
            if columns % format.group:
                raise ValueError("zero points need whole groups: padding could not be made zero")
            planes.append(_by_slab(_pad(matrix.group_zeros, (padded[0], scales.shape[1])), format))
    if format in (Format.Q4, Format.Q5, Format.Q6):
        codes = codes + (1 << format.bits - 1)
    pairs = _pairs(codes)
    words = _nvfp4_words(pairs) if format is Format.NVFP4 else bit_stream(pairs, format.bits)
    planes.insert(0, torch.stack(words, dim=2))
    packed = torch.cat([plane.flatten(2).view(torch.uint8) for plane in planes], dim=2)
    return packed.flatten(), F.pad(factors, (0, padded[0] - rows))


def _pad(values: Tensor, shape: tuple[int, int]) -> Tensor:
    if values.shape == shape:
        return values
    return F.pad(values, (0, shape[1] - values.shape[1], 0, shape[0] - values.shape[0]))


def _pairs(codes: Tensor) -> Tensor:
    """int16 `[j, tile, slab, g t m, e]`."""
    tiles, slabs = codes.shape[0] // TILE_ROWS, codes.shape[1] // SLAB_COLUMNS
    axes = codes.reshape(tiles, 2, 2, 8, slabs, 2, 4, 2, 2, 2)  # tile m r g slab h t s c e
    return axes.permute(5, 7, 8, 2, 0, 4, 3, 6, 1, 9).reshape(16, tiles, slabs, 64, 2).short()


def bit_stream(pairs: Tensor, bits: int) -> list[Tensor]:
    words = [torch.zeros_like(pairs[0]) for _ in range(bits)]
    for j, pair in enumerate(pairs):
        word, shift = divmod(j * bits, 16)
        words[word] |= pair << shift
        if shift + bits > 16:
            words[word + 1] |= pair >> 16 - shift
    return words


def _nvfp4_words(pairs: Tensor) -> list[Tensor]:
    steps = pairs.unflatten(0, (4, 4))
    words = torch.zeros_like(steps[:, 0])
    for pair, (low, middle, high, sign) in zip(steps.unbind(1), _E2M1_BITS, strict=True):
        if high == middle + 1:
            words |= (pair & 7) << low
        else:
            words |= (pair & 3) << low | (pair >> 2 & 1) << high
        words |= (pair.flip(-1) if sign in (2, 5) else pair) >> 3 << sign
    return list(words)


def _nvfp4_scales(scales: Tensor) -> Tensor:
    """Bytes `[tile, slab, g, t / 2, m, h, r]` as E5M3 from 2^-9 up, which has no subnormals."""
    e5m3 = ((scales.bfloat16().view(torch.int16) >> 4) - (118 << 3)).clamp(min=0).byte()
    axes = e5m3.reshape(-1, 2, 2, 8, scales.shape[1] // 4, 2, 2)  # tile m r g slab h t/2
    return axes.permute(0, 4, 3, 6, 1, 5, 2).contiguous()


def _by_slab(values: Tensor, format: Format) -> Tensor:
    """A value for each row and group, as `[tile, slab, group, g, m, r]`."""
    groups = SLAB_COLUMNS // format.group
    axes = values.reshape(-1, 2, 2, 8, values.shape[1] // groups, groups)  # tile m r g slab group
    return axes.permute(0, 4, 5, 3, 1, 2).contiguous()
