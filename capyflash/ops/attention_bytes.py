"""Attention with both of its products in bytes: the torch version of `attend(eight_bits=True)`.

Queries, keys and values are rounded to int8 with one scale each, in the rotation in which the
cache holds them. The softmax is exact. Its weights, times their values' scales, are rounded to
uint8 with one scale for each query and page. Small weights far from a large one are thus not lost.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from capyflash.formats.kv_cache import PAGE_TOKENS, KvFormat, as_bytes, rotated

_QUERIES_AT_ONCE = 32  # This bounds the memory of the scores.


def attend_in_bytes(
    q: Tensor, k: Tensor, v: Tensor, visible: Tensor, first_key: int, format: KvFormat
) -> Tensor:
    """Takes and gives `[heads, tokens, head_dim]`. The keys start at the position `first_key`."""
    padding = (first_key % PAGE_TOKENS, -(first_key + k.shape[1]) % PAGE_TOKENS)
    k, v = (F.pad(x, (0, 0, *padding))[:, None] for x in (k, v))
    visible = F.pad(visible, padding)
    keys = torch.mul(*as_bytes(rotated(k), format.key))
    values, value_scales = as_bytes(rotated(v) if format.rotate_values else v, format.value)
    queries = _rounded(rotated(q), 127).unflatten(0, (len(k), -1)) / q.shape[-1] ** 0.5

    parts = []
    for some, seen in zip(
        queries.split(_QUERIES_AT_ONCE, 2), visible.split(_QUERIES_AT_ONCE), strict=True
    ):
        stop = (int(seen.any(0).nonzero()[-1]) // PAGE_TOKENS + 1) * PAGE_TOKENS
        scores = (some @ keys[:, :, :stop].mT).masked_fill_(~seen[:, :stop], -torch.inf)
        weights = scores.softmax(-1).mul_(value_scales[:, :, :stop].mT)
        weights = _rounded(weights.unflatten(-1, (-1, PAGE_TOKENS)), 255).flatten(-2)
        parts.append(weights @ values[:, :, :stop])
    out = torch.cat(parts, 2).flatten(0, 1)
    return rotated(out) if format.rotate_values else out


def _rounded(x: Tensor, top: int) -> Tensor:
    step = x.abs().amax(-1, keepdim=True).clamp(min=1e-30) / top
    return (x / step).round_().mul_(step)
