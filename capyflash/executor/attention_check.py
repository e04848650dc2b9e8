"""The trial that attention on 8-bit tensor cores must pass at start."""

import logging

import torch
from torch import Tensor

from capyflash.device.extension import activation_dtype
from capyflash.formats.kv_cache import PAGE_TOKENS, Codec, KvFormat
from capyflash.ops.attention import KvCache, Rotary, attend, store_kv
from capyflash.ops.batch import Batch, Kind, Span
from capyflash.ops.rounded import unrounded
from capyflash.sizes import ceil_div

log = logging.getLogger(__name__)

_TOKENS, _HEADS = 140, 2
_TOLERANCE = 0.02


def eight_bit_attention_works(format: KvFormat, head_dim: int, device: torch.device) -> bool:
    """Whether the cache is quantised, and the device agrees with the CPU's rounding over it."""
    if format.key is Codec.BF16:
        return False
    generator = torch.Generator().manual_seed(0)
    # Sizes differ from group to group, so that a scale in the wrong place shows.
    groups = torch.randn(_TOKENS, (_HEADS + 2) * head_dim // 16, 16, generator=generator)
    sizes = 0.5 + torch.rand(*groups.shape[:2], 1, generator=generator)
    qkv = (groups * sizes).flatten(1).bfloat16()
    want = _attend(qkv, format, head_dim, torch.device("cpu"))
    try:
        error = float((_attend(qkv, format, head_dim, device) - want).norm() / want.norm())
    except (RuntimeError, ValueError) as failure:
        log.warning("%s cannot run 8-bit attention (%s); using 16 bits", device, failure)
        return False
    if not error < _TOLERANCE:
        log.warning("8-bit attention on %s is off by %.2g; using 16 bits", device, error)
    return error < _TOLERANCE


def _attend(qkv: Tensor, format: KvFormat, head_dim: int, device: torch.device) -> Tensor:
    size = ceil_div(_TOKENS, PAGE_TOKENS) * KvCache.page_bytes(1, head_dim, format, device)
    memory = torch.zeros(1, size, dtype=torch.uint8, device=device)
    cache = KvCache(memory, None, 1, head_dim, format)
    spans = torch.tensor([Span(0, 0, _TOKENS)], dtype=torch.int32, device=device)
    batch = Batch(spans, _TOKENS, Kind.LONG_PREFILL)
    rotary = Rotary(torch.zeros(8, device=device))
    queries = store_kv(qkv.to(device, activation_dtype(device)), _HEADS, rotary, batch, cache)
    return unrounded(attend(queries, None, batch, cache, eight_bits=True)).float().cpu()
