"""A logit and its token in one integer, which sorts as the logit does, ties to the lower id.

Bit 31 stays clear, so that candidates can travel through the mailbox.
"""

from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

CANDIDATES = 64
NO_CANDIDATE = -(2**63)
NO_TOKEN = 0x7FFFFFFF
"""The id of `NO_CANDIDATE`, and so what is drawn where no token is allowed."""

_Array = TypeVar("_Array", Tensor, np.ndarray)


def encode(logits: Tensor, ids: Tensor | int) -> Tensor:
    return order_bits(logits.view(torch.int32)).long() << 32 | NO_TOKEN - ids


def decode(candidates: Tensor) -> tuple[Tensor, Tensor]:
    logits = order_bits((candidates >> 32).int()).view(torch.float32)
    return logits, NO_TOKEN - (candidates & NO_TOKEN)


def merge_candidates(candidates: Tensor) -> tuple[Tensor, Tensor]:
    """The logits and ids in any number of lists, best first."""
    return decode(candidates[candidates != NO_CANDIDATE].sort(descending=True).values)


def order_bits(bits: _Array) -> _Array:
    """Makes the bits of float32 values sort as signed integers, and back."""
    return bits ^ (bits >> 31 & 0x7FFFFFFF)
