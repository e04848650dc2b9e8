"""`--tp-ar-payload int8`: a prefill's large sums, in little over half the bytes."""

from torch import Tensor

from capyflash.comm.group import Group, Reduction
from capyflash.ops.batch import MAX_ROUND_TOKENS
from capyflash.ops.norm import add_norm, sum_parts
from capyflash.ops.payload import add_payloads, pack_payload


class Int8Sums(Group):
    """A rank rounds its own share too, so that both end with the same bits."""

    def __init__(self, group: Group):
        self._group, self.ranks, self.mixed = group, group.ranks, group.mixed

    def agree(self, x: Tensor) -> Tensor:
        return self._group.agree(x)

    def all_reduce(self, parts: Tensor) -> Reduction:
        if parts.shape[1] <= MAX_ROUND_TOKENS:
            return self._group.all_reduce(parts)
        part = parts if len(parts) == 1 else sum_parts(parts)
        shape, own = part.shape, pack_payload(part)
        receive = self._group.swap(own)
        return lambda residual, norm: add_norm(add_payloads(own, receive(), shape), residual, norm)
