"""Prefill in int8: each token and each row of weights is rotated, and then rounded with one factor.

The rotation multiplies each 64 columns by a Hadamard matrix. That leaves the product as it was,
but spreads an outlier over its neighbours, so that one factor suits a whole row.
"""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from capyflash.device.extension import native, shared_bytes_per_sm, sm_count, stream
from capyflash.formats.packing import SLAB_COLUMNS
from capyflash.ops.room import Room
from capyflash.ops.rounded import (
    LEAST_PEAK,
    MAX_COLUMNS,
    Activations,
    Rounded,
    RoundedProduct,
    Rounding,
    round_tokens,
)
from capyflash.ops.vendor import vendor_gemm
from capyflash.ops.weight import Product, Weight
from capyflash.sizes import ceil_div

PEAK_BYTES = 2
"""What `Int8Prefill` keeps for each row of a weight."""
_LARGEST_CODE = 127
_TILE = 128
_GEFORCE_SHARED_BYTES = 128 << 10


class Int8Prefill:
    name: Rounding = "int8"

    def __init__(self, weight: Weight):
        self._weight = weight
        if weight.dense is not None:
            peaks = torch.cat([_peaks(rotate(rows)) for rows in weight.dense.split(4096)])
        else:
            peaks = weight.factors.new_full((weight.outputs,), LEAST_PEAK)
            native.find_int8_peaks(weight=weight.handle, peaks=peaks, stream=stream())
        self.peaks = (peaks * (1 + 2**-7)).bfloat16()
        """No rotated value of a row is larger, even though these were rounded."""

    @staticmethod
    def takes(weight: Weight) -> bool:
        return weight.outputs % 16 == 0 and weight.inputs <= MAX_COLUMNS

    def __call__(self, on: int | None = None, room: Room | None = None) -> Product:
        if self._weight.dense is not None:
            return self.product_on_cpu(slice(None))
        return Int8Product(self.expand(on, room))

    def product_on_cpu(self, rows: slice) -> Product:
        assert self._weight.dense is not None
        rounded = _round(rotate(self._weight.dense[rows]), self.peaks[rows].float())
        return lambda x: vendor_gemm(round_to_int8(x), rounded)

    def expand(self, on: int | None = None, room: Room | None = None) -> Rounded:
        weight = self._weight
        out = Rounded("int8", weight.outputs, weight.inputs, room or self.peaks)
        native.expand_int8(
            weight=weight.handle, peaks=self.peaks, out=out.handle, stream=on or stream()
        )
        return out


class Int8Product(RoundedProduct):
    """Our own kernel, which applies the factors and SwiGLU before it writes."""

    def __init__(self, weight: Rounded, wide: bool | None = None):
        """`wide` fixes the shape of the tiles, which otherwise suits the card and the product."""
        self._weight, self._wide = weight, wide

    def __call__(self, x: Activations) -> Tensor:
        return self._multiply(x, swiglu=False)

    def swiglu(self, x: Activations, rounding: Rounding) -> Rounded:
        # A token's factor needs its whole row, of which no block of the product sees much.
        return round_tokens(self._multiply(x, swiglu=True), rounding)

    def _multiply(self, x: Activations, swiglu: bool) -> Tensor:
        tokens, weight = round_tokens(x, "int8"), self._weight
        shape = (tokens.rows, weight.rows // 2 if swiglu else weight.rows)
        out = weight.codes.new_empty(shape, dtype=torch.bfloat16)
        if (wide := self._wide) is None:
            wide = _takes_wide_tiles(tokens.rows, weight.rows, out.device)
        native.int8_gemm(
            x=tokens.handle,
            weight=weight.handle,
            out=out,
            swiglu=swiglu,
            wide=wide,
            stream=stream(),
        )
        return out


@functools.lru_cache(maxsize=64)
def _takes_wide_tiles(tokens: int, rows: int, device: torch.device) -> bool:
    """Wide tiles read a quarter less from L2, of which a GeForce card has little to spare. Narrow
    ones share out more evenly, and are faster where L2 is no limit."""

    def rows_per_sm(tile_rows: int) -> int:
        tiles = ceil_div(tokens, _TILE) * ceil_div(rows, tile_rows)
        return tile_rows * ceil_div(tiles, sm_count(device))

    is_small = shared_bytes_per_sm(device) <= _GEFORCE_SHARED_BYTES
    return is_small and rows_per_sm(2 * _TILE) <= 1.05 * rows_per_sm(_TILE)


def rotate(x: Tensor) -> Tensor:
    """Float32 rows on the CPU, padded with zeros to a multiple of 64 columns."""
    padded = F.pad(x, (0, -x.shape[1] % SLAB_COLUMNS))
    return (padded.unflatten(1, (-1, SLAB_COLUMNS)) @ _hadamard()).flatten(1)


def round_to_int8(x: Tensor) -> Tensor:
    """The rotated values that the GPU multiplies in place of the float32 rows of `x`."""
    rotated = rotate(x)
    return _round(rotated, _peaks(rotated))


@functools.cache
def _hadamard() -> Tensor:
    """Orthogonal, and in Paley's order: the top bit of an output meets the low bit of a column."""
    bits = torch.arange(SLAB_COLUMNS)[:, None] >> torch.arange(6) & 1
    return (1 - bits @ bits.flip(1).T % 2 * 2) / 8


def _peaks(x: Tensor) -> Tensor:
    return x.abs().amax(1).clamp(min=LEAST_PEAK)


def _round(x: Tensor, peaks: Tensor) -> Tensor:
    factors = peaks[:, None] / _LARGEST_CODE
    return (x / factors).round_().mul_(factors)
