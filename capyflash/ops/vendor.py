"""Products by the vendor's GEMM: all of them on the CPU, and a GPU's in a long prefill."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor

from capyflash.ops.weight import Weight

EXPAND_ABOVE_TOKENS = 128
"""Up to here the decode kernel beats writing a copy for the vendor's GEMM to read."""


def vendor_gemm(x: Tensor, dense: Tensor) -> Tensor:
    if not x.is_cuda and torch.backends.mkldnn.is_available():
        # For float32 torch would call MKL, which is half as fast on AMD processors.
        return torch.ops.mkldnn._linear_pointwise(x.contiguous(), dense, None, "none", [], "")
    return F.linear(x, dense)


@contextmanager
def expanded(weights: tuple[Weight, ...], prefill_tokens: int) -> Iterator[None]:
    """Holds copies in the vendor's layout meanwhile, if the prefill is long enough for that."""
    try:
        for weight in weights if prefill_tokens > EXPAND_ABOVE_TOKENS else ():
            if weight.lossy:
                weight.product = weight.lossy()
            elif weight.dense is None:
                weight.product = functools.partial(vendor_gemm, dense=weight.expand())
        yield
    finally:
        for weight in weights:
            weight.product = None
