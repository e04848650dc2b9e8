"""Prefill in FP8: each token and each row of weights is E4M3 times a scale of its own."""

import functools

import torch
from torch import Tensor

from capyflash.device.extension import native, stream
from capyflash.formats.matrix import Format
from capyflash.ops.vendor import vendor_gemm
from capyflash.ops.weight import Product, Weight

E4M3_MAX = 448
TINY = 2**-60


class Fp8Prefill:
    """Rows stored as FP8 keep their exact values on a GPU; others are rounded once more."""

    name = "fp8"

    def __init__(self, weight: Weight):
        self._weight = weight
        values = weight.expand() if weight.dense is None else weight.dense
        self.scales = _row_scales(values)
        for segment in weight.segments:
            if segment.format is Format.FP8 and weight.dense is None:
                rows = slice(segment.rows.start, segment.rows.stop)
                self.scales[rows] = weight.factors[rows].clamp(min=TINY)

    def __call__(self) -> Product:
        if (dense := self._weight.dense) is not None:
            rounded = round_to_fp8(dense)
            return lambda x: vendor_gemm(round_to_fp8(x), rounded)
        return functools.partial(_multiply, codes=self.codes(), scales=self.scales)

    def codes(self) -> Tensor:
        weight = self._weight
        codes = self.scales.new_empty((weight.outputs, weight.inputs), dtype=torch.uint8)
        native.expand_fp8(weight=weight.handle, scales=self.scales, out=codes, stream=stream())
        return codes.view(torch.float8_e4m3fn)


def round_to_fp8(x: Tensor) -> Tensor:
    """The values that the GPU multiplies in place of the float32 rows of `x`."""
    scales = _row_scales(x)[:, None]
    return (x / scales).clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn).float() * scales


def _row_scales(x: Tensor) -> Tensor:
    return (torch.linalg.vector_norm(x, torch.inf, dim=1).float() / E4M3_MAX).clamp(min=TINY)


def _multiply(x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    tokens, token_scales = x.new_empty(x.shape, dtype=torch.uint8), scales.new_empty(len(x), 1)
    native.quantise_rows(x=x, out=tokens, scales=token_scales, stream=stream())
    operands = (tokens.view(torch.float8_e4m3fn), codes.T, token_scales, scales[None])
    return torch._scaled_mm(*operands, out_dtype=x.dtype, use_fast_accum=True)
