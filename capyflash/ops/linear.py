"""Products with a `Weight`, or with what `expanded` made of one, accumulated in float32.

On a packed weight a token's result has the same bits whatever other tokens the call holds.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from capyflash.device.extension import activation_dtype, native, sm_count, stream
from capyflash.formats.packing import COLUMN_UNIT
from capyflash.ops.rounded import Activations, Factors, RoundedProduct, Rounding, unrounded
from capyflash.ops.tiles import is_tiled, new_activations
from capyflash.ops.vendor import vendor_gemm
from capyflash.ops.weight import Product, Weight
from capyflash.sizes import ceil_div

GATE_INTERLEAVE = 16
"""A SwiGLU weight alternates this many gate rows with as many up rows."""

MAX_PARTS = 8
_BLOCKS_PER_SM = 4
_LEAST_UNITS_PER_PART = 8

Projection = Weight | Product


def linear(x: Activations, weight: Projection) -> Tensor:
    """`x @ weight.T` as activations."""
    if isinstance(weight, RoundedProduct):
        return weight(x)
    x = unrounded(x)
    if not isinstance(weight, Weight):
        return weight(x)
    if weight.dense is not None:
        return vendor_gemm(x, weight.dense)
    return _gemm(x, weight, x.new_empty(len(x), weight.outputs), native.Epilogue.BF16)


def linear_before_factors(x: Activations, weight: Projection) -> tuple[Tensor, Factors | None]:
    """`linear` for a reader that can apply factors, as NVFP4's long prefills need."""
    if isinstance(weight, RoundedProduct):
        return weight.before_factors(x)
    return linear(x, weight), None


def linear_parts(x: Activations, weight: Projection) -> Tensor:
    """`[parts, tokens, outputs]` that add up to `x @ weight.T`.

    A matrix with few rows cannot fill the GPU, so its columns are cut too, and whichever kernel
    reads the result adds the parts on its way.
    """
    if not isinstance(weight, Weight) or weight.dense is not None:
        return linear(x, weight)[None]
    x = unrounded(x)
    parts = count_parts(weight.tiles, weight.inputs, sm_count(x.device))
    out = x.new_empty((parts, len(x), weight.outputs), dtype=torch.float32)
    _gemm(x, weight, out.flatten(0, 1), native.Epilogue.FLOAT, parts)
    return out


def count_parts(tiles: int, inputs: int, sms: int) -> int:
    filling = ceil_div(_BLOCKS_PER_SM * sms, tiles)
    return max(1, min(filling, MAX_PARTS, inputs // COLUMN_UNIT // _LEAST_UNITS_PER_PART))


def linear_logits(x: Tensor, weight: Weight, out: Tensor | None = None) -> Tensor:
    """`x @ weight.T` in float32. The rows of `out` may be strided."""
    if out is None:
        out = x.new_empty((len(x), weight.outputs), dtype=torch.float32)
    if weight.dense is not None:
        return out.copy_(linear(x, weight))
    return _gemm(x, weight, out, native.Epilogue.FLOAT)


def linear_swiglu(x: Activations, weight: Projection) -> Tensor:
    """`silu(gate) * up` of a weight whose gate and up rows are interleaved; tiled if `x` is."""
    if not isinstance(weight, Weight) or weight.dense is not None:
        return swiglu(linear(x, weight))
    x = unrounded(x)
    out = new_activations(x, len(x), weight.outputs // 2, is_tiled(x))
    return _gemm(x, weight, out, native.Epilogue.SWIGLU)


def rounded_swiglu(x: Activations, weight: Projection, rounding: Rounding | None) -> Activations:
    """`linear_swiglu`, rounded for the next product where that spares it a pass."""
    if rounding and isinstance(weight, RoundedProduct):
        return weight.swiglu(x, rounding)
    return linear_swiglu(x, weight)


def swiglu(gate_up: Tensor) -> Tensor:
    if not gate_up.is_cuda:
        gate, up = gate_up.unflatten(1, (-1, 2, GATE_INTERLEAVE)).unbind(2)
        return (F.silu(gate) * up).flatten(1)
    out = gate_up.new_empty(len(gate_up), gate_up.shape[1] // 2)
    native.swiglu(gate_up=gate_up, out=out, stream=stream())
    return out


def embed(tokens: Tensor, weight: Weight, first_id: int) -> Tensor:
    """Row `token - first_id` for each token, as one part; zeros where there is no such row."""
    if weight.dense is not None:
        rows = tokens.flatten() - first_id
        held = (rows >= 0) & (rows < weight.outputs)
        return (weight.dense[rows * held] * held[:, None])[None]
    shape = (1, tokens.numel(), weight.inputs)
    out = tokens.new_empty(shape, dtype=activation_dtype(tokens.device))
    native.embed(weight=weight.handle, tokens=tokens, first_id=first_id, out=out, stream=stream())
    return out


def _gemm(
    x: Tensor, weight: Weight, out: Tensor, epilogue: "native.Epilogue", parts: int = 1
) -> Tensor:
    native.gemm(
        weight=weight.handle,
        x=x,
        out=out,
        epilogue=epilogue,
        parts=parts,
        sms=sm_count(x.device),
        stream=stream(),
    )
    return out
