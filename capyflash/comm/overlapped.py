"""Sums that travel while the caller computes, even if they are small enough for one kernel."""

import torch
from torch import Tensor

from capyflash.comm.group import Group, Reduction
from capyflash.ops.norm import add_norm, sum_parts


class OverlappedSums(Group):
    """For the halves of a prefill chunk, over a group that `overlaps`. No graph can hold them."""

    def __init__(self, group: Group):
        self._group, self.mixed = group, group.mixed

    def agree(self, x: Tensor) -> Tensor:
        return self._group.agree(x)

    def all_reduce(self, parts: Tensor) -> Reduction:
        share = parts if parts.dtype == torch.bfloat16 else sum_parts(parts)
        receive = self._group.swap(share)
        return lambda residual, norm: add_norm(share, residual, norm, peer=receive())
