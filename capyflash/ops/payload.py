"""A rank's share of a prefill sum in nine bits a value: int8, and a BF16 scale for each 16."""

import torch
from torch import Tensor

from capyflash.device.extension import native, stream

_GROUP = 16


def pack_payload(part: Tensor) -> Tensor:
    """Bytes: all the codes, then all the scales, then room to keep a second payload aligned."""
    groups = part.numel() // _GROUP
    size = (_GROUP + 2) * groups
    payload = part.new_empty(size + -size % 16, dtype=torch.uint8)
    if part.is_cuda:
        native.pack_payload(x=part, out=payload, stream=stream())
        return payload
    values, (codes, scales) = part.reshape(groups, _GROUP), _planes(payload, groups)
    scales[:] = (values.abs().amax(1, keepdim=True) / 127).clamp(min=2**-60)
    codes[:] = (values * scales.float().reciprocal()).round().clamp(-127, 127)
    return payload


def add_payloads(first: Tensor, second: Tensor, shape: torch.Size) -> Tensor:
    """Their sum as activations, with the same bits in either order."""
    groups = shape.numel() // _GROUP
    if first.is_cuda:
        out = first.new_empty(shape, dtype=torch.bfloat16)
        native.add_payloads(first=first, second=second, out=out, stream=stream())
        return out
    planes = (_planes(payload, groups) for payload in (first, second))
    return torch.add(*(codes * scales.float() for codes, scales in planes)).view(shape)


def _planes(payload: Tensor, groups: int) -> tuple[Tensor, Tensor]:
    codes, scales, _ = payload.tensor_split((_GROUP * groups, (_GROUP + 2) * groups))
    return codes.view(torch.int8).view(groups, _GROUP), scales.view(torch.bfloat16)[:, None]
