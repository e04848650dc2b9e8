"""Prefill in FP8: each token and each row of weights is E4M3 times a scale of its own."""

import torch
from torch import Tensor

from capyflash.device.extension import native, stream
from capyflash.formats.matrix import Format
from capyflash.ops.room import Room
from capyflash.ops.rounded import (
    LEAST_PEAK,
    MAX_COLUMNS,
    Activations,
    RoundedProduct,
    Rounding,
    round_tokens,
)
from capyflash.ops.vendor import vendor_gemm
from capyflash.ops.weight import Product, Weight

E4M3_MAX = 448


class Fp8Prefill:
    """Rows stored as FP8 keep their exact values on a GPU; others are rounded once more."""

    name: Rounding = "fp8"

    def __init__(self, weight: Weight):
        self._weight = weight
        values = weight.expand() if weight.dense is None else weight.dense
        self.scales = _row_scales(values)
        for segment in weight.segments:
            if segment.format is Format.FP8 and weight.dense is None:
                rows = slice(segment.rows.start, segment.rows.stop)
                self.scales[rows] = weight.factors[rows].clamp(min=LEAST_PEAK)
        self._scales_as_row = self.scales[None]

    @staticmethod
    def takes(weight: Weight) -> bool:
        return weight.inputs <= MAX_COLUMNS

    def __call__(self, on: int | None = None, room: Room | None = None) -> Product:
        if (dense := self._weight.dense) is not None:
            rounded = round_to_fp8(dense)
            return lambda x: vendor_gemm(round_to_fp8(x), rounded)
        return Fp8Product(self.codes(on, room), self._scales_as_row)

    def codes(self, on: int | None = None, room: Room | None = None) -> Tensor:
        weight, beside = self._weight, room or self.scales
        codes = beside.new_empty((weight.outputs, weight.inputs), dtype=torch.float8_e4m3fn)
        native.expand_fp8(
            weight=weight.handle, scales=self.scales, out=codes, stream=on or stream()
        )
        return codes


class Fp8Product(RoundedProduct):
    """The vendor's GEMM, which applies the scales itself."""

    def __init__(self, codes: Tensor, scales: Tensor):
        self._codes, self._scales = codes.T, scales

    def __call__(self, x: Activations) -> Tensor:
        tokens = round_tokens(x, "fp8")
        operands = (tokens.codes, self._codes, tokens.factors, self._scales)
        return torch._scaled_mm(*operands, out_dtype=torch.bfloat16, use_fast_accum=True)


def round_to_fp8(x: Tensor) -> Tensor:
    """The values that the GPU multiplies in place of the float32 rows of `x`."""
    scales = _row_scales(x)[:, None]
    return (x / scales).clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn).float() * scales


def _row_scales(x: Tensor) -> Tensor:
    return (torch.linalg.vector_norm(x, torch.inf, dim=1).float() / E4M3_MAX).clamp(min=LEAST_PEAK)
