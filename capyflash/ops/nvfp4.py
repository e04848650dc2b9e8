"""Prefill on sm_120's 4-bit tensor cores. Weights keep their exact values; tokens are rounded.

A token gets a float32 factor of its own, so no calibration is needed and none can be exceeded.
"""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from capyflash.device.extension import native, stream
from capyflash.formats.matrix import Format
from capyflash.formats.packing import SLAB_COLUMNS, TILE_ROWS
from capyflash.ops.fp8 import E4M3_MAX, TINY
from capyflash.ops.vendor import vendor_gemm
from capyflash.ops.weight import Product, Weight
from capyflash.sizes import ceil_div

_GROUP = Format.NVFP4.group
_E2M1_MAX = 6
_SCALE_ROWS = 128


@dataclass(frozen=True)
class Fp4Rows:
    """An operand as cuBLASLt takes it, and a factor for each row that it leaves to us."""

    codes: Tensor
    """uint8 `[rows, columns / 2]`, the even column in the low four bits."""
    scales: Tensor
    """E4M3 bytes `[rows / 128, groups / 4, row % 32, row / 32 % 4, group % 4]`, zero-padded."""
    factors: Tensor

    @classmethod
    def empty(cls, rows: int, columns: int, device: torch.device) -> "Fp4Rows":
        padded = ceil_div(rows, _SCALE_ROWS) * _SCALE_ROWS
        codes = torch.empty(rows, columns // 2, dtype=torch.uint8, device=device)
        scales = codes.new_empty(padded * columns // _GROUP)
        return cls(codes, scales, codes.new_empty(rows, dtype=torch.float32))

    @functools.cached_property
    def handle(self) -> "native.Fp4Rows":
        return native.Fp4Rows(codes=self.codes, scales=self.scales, factors=self.factors)


class Nvfp4Prefill:
    name = "nvfp4"

    def __init__(self, weight: Weight):
        self._weight = weight

    @staticmethod
    def takes(weight: Weight) -> bool:
        whole = weight.outputs % TILE_ROWS == weight.inputs % SLAB_COLUMNS == 0
        return whole and [segment.format for segment in weight.segments] == [Format.NVFP4]

    def __call__(self) -> Product:
        if (dense := self._weight.dense) is not None:
            return lambda x: vendor_gemm(round_to_nvfp4(x), dense)
        return functools.partial(_multiply, weight=repack(self._weight))


def repack(weight: Weight) -> Fp4Rows:
    rows = Fp4Rows.empty(weight.outputs, weight.inputs, weight.factors.device)
    native.repack_fp4(weight=weight.handle, out=rows.handle, stream=stream())
    return rows


def quantise_tokens(x: Tensor) -> Fp4Rows:
    rows = Fp4Rows.empty(len(x), x.shape[1], x.device)
    native.quantise_fp4(x=x, out=rows.handle, stream=stream())
    return rows


def round_to_nvfp4(x: Tensor) -> Tensor:
    """The values that `quantise_tokens` leaves of the float32 rows of `x`."""
    groups = x.unflatten(1, (-1, _GROUP))
    peaks = groups.abs().amax(2, keepdim=True)
    factors = peaks.amax(1, keepdim=True).clamp(min=TINY) / (_E2M1_MAX * E4M3_MAX)
    scales = (peaks / (_E2M1_MAX * factors)).clamp(max=E4M3_MAX).to(torch.float8_e4m3fn)
    steps = scales.float() * factors
    scaled = (groups * torch.where(steps > 0, steps.reciprocal(), 0)).clamp(-_E2M1_MAX, _E2M1_MAX)
    spacing = 0.5 + 0.5 * (scaled.abs() > 2) + (scaled.abs() > 4)
    return ((scaled / spacing).round() * spacing * steps).flatten(1)


def _multiply(x: Tensor, weight: Fp4Rows) -> Tensor:
    tokens = quantise_tokens(x)
    left, right = (rows.codes.view(torch.float4_e2m1fn_x2) for rows in (tokens, weight))
    of_left, of_right = (rows.scales.view(torch.float8_e4m3fn) for rows in (tokens, weight))
    product = torch._scaled_mm(left, right.T, of_left, of_right, out_dtype=x.dtype)
    return apply_factors(product, tokens, weight)


def apply_factors(product: Tensor, tokens: Fp4Rows, weight: Fp4Rows) -> Tensor:
    """Scales, in place, each row by its token's factor and each column by its weight row's."""
    native.apply_factors(
        product=product, tokens=tokens.handle, weight=weight.handle, stream=stream()
    )
    return product
