"""Products with a `Weight`, accumulated in float32.

On a packed weight a token's result has the same bits whatever other tokens the call holds.
"""

from enum import IntEnum

import torch
import torch.nn.functional as F
from torch import Tensor

from capyflash.ops.native import activation_dtype, ceil_div, kernels, sm_count, stream
from capyflash.ops.packing import COLUMN_UNIT
from capyflash.ops.weight import Weight

GATE_INTERLEAVE = 16
"""A SwiGLU weight alternates this many gate rows with as many up rows."""

MAX_PARTS = 8
_BLOCKS_PER_SM = 4
_LEAST_UNITS_PER_PART = 8


class _Epilogue(IntEnum):
    BF16 = 0
    FLOAT = 1
    SWIGLU = 2


def linear(x: Tensor, weight: Weight) -> Tensor:
    """`x @ weight.T` in x's dtype."""
    if weight.dense is not None:
        return vendor_gemm(x, weight.dense, weight.fp8_scales)
    return _gemm(x, weight, x.new_empty(len(x), weight.outputs), _Epilogue.BF16)


def linear_parts(x: Tensor, weight: Weight) -> Tensor:
    """`[parts, tokens, outputs]` that add up to `x @ weight.T`.

    A matrix with few rows cannot fill the GPU, so its columns are cut too, and whichever kernel
    reads the result adds the parts on its way.
    """
    if weight.dense is not None:
        return linear(x, weight)[None]
    parts = count_parts(weight.tiles, weight.inputs, sm_count(x.device))
    out = x.new_empty((parts, len(x), weight.outputs), dtype=torch.float32)
    return _gemm(x, weight, out, _Epilogue.FLOAT, parts)


def count_parts(tiles: int, inputs: int, sms: int) -> int:
    wanted = ceil_div(_BLOCKS_PER_SM * sms, tiles)
    return max(1, min(wanted, MAX_PARTS, inputs // COLUMN_UNIT // _LEAST_UNITS_PER_PART))


def linear_logits(x: Tensor, weight: Weight, out: Tensor | None = None) -> Tensor:
    """`x @ weight.T` in float32. The rows of `out` may be strided."""
    if out is None:
        out = x.new_empty((len(x), weight.outputs), dtype=torch.float32)
    if weight.dense is not None:
        return out.copy_(linear(x, weight))
    return _gemm(x, weight, out, _Epilogue.FLOAT)


def linear_swiglu(x: Tensor, weight: Weight) -> Tensor:
    """`silu(gate) * up` of a weight whose gate and up rows are interleaved."""
    if weight.dense is not None:
        return swiglu(linear(x, weight))
    return _gemm(x, weight, x.new_empty(len(x), weight.outputs // 2), _Epilogue.SWIGLU)


def swiglu(gate_up: Tensor) -> Tensor:
    if not gate_up.is_cuda:
        gate, up = gate_up.unflatten(1, (-1, 2, GATE_INTERLEAVE)).unbind(2)
        return (F.silu(gate) * up).flatten(1)
    out = gate_up.new_empty(len(gate_up), gate_up.shape[1] // 2)
    kernels().swiglu(gate_up, out, out.numel(), stream())
    return out


def embed(tokens: Tensor, weight: Weight, first_id: int) -> Tensor:
    """Row `token - first_id` for each token, as one part; zeros where there is no such row."""
    if weight.dense is not None:
        rows = tokens.flatten() - first_id
        held = (rows >= 0) & (rows < weight.outputs)
        return (weight.dense[rows * held] * held[:, None])[None]
    shape = (1, tokens.numel(), weight.inputs)
    out = tokens.new_empty(shape, dtype=activation_dtype(tokens.device))
    kernels().embed(weight.native, tokens, *tokens.shape, first_id, out, stream())
    return out


def fp8_products_work(device: torch.device) -> bool:
    """Whether the vendor's FP8 GEMM exists on this GPU, and agrees with BF16's."""
    x, dense = (
        torch.randn(256, 512, device=device, generator=torch.Generator(device).manual_seed(n))
        for n in (0, 1)
    )
    x, dense = x.bfloat16(), dense.to(torch.float8_e4m3fn)
    scales = torch.linspace(1, 4, len(dense), device=device)
    try:
        got = vendor_gemm(x, dense, scales)
    except RuntimeError:
        return False
    want = F.linear(x, dense.bfloat16()) * scales
    return bool((got - want).norm() < 0.05 * want.norm())


def vendor_gemm(x: Tensor, dense: Tensor, fp8_scales: Tensor | None = None) -> Tensor:
    """With scales, each token of `x` is rounded to E4M3 too."""
    if not x.is_cuda and torch.backends.mkldnn.is_available():
        # For float32 torch would call MKL, which is half as fast on AMD processors.
        return torch.ops.mkldnn._linear_pointwise(x.contiguous(), dense, None, "none", [], "")
    if fp8_scales is None:
        return F.linear(x, dense)
    codes, scales = x.new_empty(x.shape, dtype=torch.uint8), fp8_scales.new_empty(len(x), 1)
    kernels().quantise_rows(x, *x.shape, codes, scales, stream())
    operands = (codes.view(torch.float8_e4m3fn), dense.T, scales, fp8_scales[None])
    return torch._scaled_mm(*operands, out_dtype=x.dtype, use_fast_accum=True)


def _gemm(x: Tensor, weight: Weight, out: Tensor, epilogue: _Epilogue, parts: int = 1) -> Tensor:
    rows = out.flatten(0, -2)
    kernels().gemm(weight.native, x, len(x), rows, int(epilogue), parts, stream())
    return out
