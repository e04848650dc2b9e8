"""Products with a `Weight`, accumulated in float32.

On a packed weight a token's result has the same bits whatever other tokens the call holds.
"""

from enum import IntEnum

import torch
import torch.nn.functional as F
from torch import Tensor

from capyflash.device.extension import activation_dtype, kernels, sm_count, stream
from capyflash.formats.packing import COLUMN_UNIT
from capyflash.ops.vendor import vendor_gemm
from capyflash.ops.weight import Weight
from capyflash.sizes import ceil_div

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
    if weight.product:
        return weight.product(x)
    if weight.dense is not None:
        return vendor_gemm(x, weight.dense)
    return _gemm(x, weight, x.new_empty(len(x), weight.outputs), _Epilogue.BF16)


def linear_parts(x: Tensor, weight: Weight) -> Tensor:
    """`[parts, tokens, outputs]` that add up to `x @ weight.T`.

    A matrix with few rows cannot fill the GPU, so its columns are cut too, and whichever kernel
    reads the result adds the parts on its way.
    """
    if _by_vendor(weight):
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
    if _by_vendor(weight):
        return out.copy_(linear(x, weight))
    return _gemm(x, weight, out, _Epilogue.FLOAT)


def linear_swiglu(x: Tensor, weight: Weight) -> Tensor:
    """`silu(gate) * up` of a weight whose gate and up rows are interleaved."""
    if _by_vendor(weight):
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


def _by_vendor(weight: Weight) -> bool:
    return weight.product is not None or weight.dense is not None


def _gemm(x: Tensor, weight: Weight, out: Tensor, epilogue: _Epilogue, parts: int = 1) -> Tensor:
    rows, sms = out.flatten(0, -2), sm_count(x.device)
    kernels().gemm(weight.native, x, len(x), rows, int(epilogue), parts, sms, stream())
    return out
