"""Prefill on sm_120's 4-bit tensor cores. Weights keep their exact values; tokens are rounded.

A token gets a float32 factor of its own, so no calibration is needed and none can be exceeded.
"""

import torch
from torch import Tensor

from capyflash.device.extension import native, stream
from capyflash.formats.matrix import Format
from capyflash.formats.packing import SLAB_COLUMNS, TILE_ROWS
from capyflash.ops.fp8 import E4M3_MAX
from capyflash.ops.room import Room
from capyflash.ops.rounded import (
    LEAST_PEAK,
    MAX_COLUMNS,
    Activations,
    Factors,
    Rounded,
    RoundedProduct,
    Rounding,
    round_tokens,
)
from capyflash.ops.vendor import vendor_gemm
from capyflash.ops.weight import Product, Weight

_GROUP = Format.NVFP4.group
_E2M1_MAX = 6


class Nvfp4Prefill:
    name: Rounding = "nvfp4"

    def __init__(self, weight: Weight):
        self._weight = weight

    @staticmethod
    def takes(weight: Weight) -> bool:
        whole = weight.outputs % TILE_ROWS == weight.inputs % SLAB_COLUMNS == 0
        formats = [segment.format for segment in weight.segments]
        return whole and weight.inputs <= MAX_COLUMNS and formats == [Format.NVFP4]

    def __call__(self, on: int | None = None, room: Room | None = None) -> Product:
        if (dense := self._weight.dense) is not None:
            return lambda x: vendor_gemm(round_to_nvfp4(x), dense)
        return Nvfp4Product(repack(self._weight, on, room))


class Nvfp4Product(RoundedProduct):
    """The vendor's GEMM, which applies the groups' scales and leaves the rows' factors to us."""

    def __init__(self, weight: Rounded):
        self._weight = weight

    def __call__(self, x: Activations) -> Tensor:
        return apply_factors(*self.before_factors(x))

    def before_factors(self, x: Activations) -> tuple[Tensor, Factors]:
        tokens = round_tokens(x, "nvfp4")
        return self._multiply(tokens), Factors(tokens.factors, self._weight.factors)

    def _multiply(self, tokens: Rounded) -> Tensor:
        weight = self._weight
        assert tokens.group_scales is not None and weight.group_scales is not None
        operands = (tokens.codes, weight.codes.T, tokens.group_scales, weight.group_scales)
        return torch._scaled_mm(*operands, out_dtype=torch.bfloat16)


def repack(weight: Weight, on: int | None = None, room: Room | None = None) -> Rounded:
    rows = Rounded("nvfp4", weight.outputs, weight.inputs, room or weight.factors)
    native.repack_fp4(weight=weight.handle, out=rows.handle, stream=on or stream())
    return rows


def round_to_nvfp4(x: Tensor) -> Tensor:
    """The values that `round_tokens` leaves of the float32 rows of `x`."""
    groups = x.unflatten(1, (-1, _GROUP))
    peaks = groups.abs().amax(2, keepdim=True)
    factors = peaks.amax(1, keepdim=True).clamp(min=LEAST_PEAK) / (_E2M1_MAX * E4M3_MAX)
    scales = (peaks / (_E2M1_MAX * factors)).clamp(max=E4M3_MAX).to(torch.float8_e4m3fn)
    steps = scales.float() * factors
    scaled = (groups * torch.where(steps > 0, steps.reciprocal(), 0)).clamp(-_E2M1_MAX, _E2M1_MAX)
    spacing = 0.5 + 0.5 * (scaled.abs() > 2) + (scaled.abs() > 4)
    return ((scaled / spacing).round() * spacing * steps).flatten(1)


def apply_factors(product: Tensor, factors: Factors) -> Tensor:
    """Scales, in place, each row by its token's factor and each column by its weight row's."""
    native.apply_factors(product=product, factors=factors.handle, stream=stream())
    return product
