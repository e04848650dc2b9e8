"""Products by the vendor's GEMM: all of them on the CPU, and a GPU's in a long prefill."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from capyflash.ops.room import Room
from capyflash.ops.weight import Product, Weight

EXPAND_ABOVE_TOKENS = 128
"""Up to here the decode kernel beats writing a copy for the vendor's GEMM to read."""


def vendor_gemm(x: Tensor, dense: Tensor) -> Tensor:
    if not x.is_cuda and torch.backends.mkldnn.is_available():
        # For float32 torch would call MKL, which is half as fast on AMD processors.
        return torch.ops.mkldnn._linear_pointwise(x.contiguous(), dense, None, "none", [], "")
    return F.linear(x, dense)


def expanded(
    weight: Weight, prefill_tokens: int, on: int | None = None, room: Room | None = None
) -> Weight | Product:
    """What a prefill of this length multiplies by: the weight itself, or for a long one a product
    that holds a copy in the vendor's layout. The copy is in the `room`, or else is freed with
    the product.

    A lossy copy is written `on` that stream, if one is given.
    """
    if prefill_tokens <= EXPAND_ABOVE_TOKENS:
        return weight
    if weight.lossy:
        return weight.lossy(on, room)
    if weight.dense is not None:
        return weight
    return functools.partial(vendor_gemm, dense=weight.expand(room))
