"""The memory that sequences live in."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from capyflash.device.host_memory import zero_bytes
from capyflash.formats.kv_cache import PAGE_TOKENS, KvFormat
from capyflash.ops.attention import KvCache
from capyflash.sizes import ceil_div

_ALIGNMENT = 256


class Arena:
    """Rows of bytes that layers divide among themselves, so that one copy moves a whole row.

    With no rows it only counts, which is how its width is found.
    """

    def __init__(self, rows: int, width: int, device: torch.device):
        self.memory = zero_bytes(rows, width, device)
        self.used = 0

    def take(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """`[rows, *shape]`."""
        start, size = self.used, math.prod(shape) * dtype.itemsize
        self.used += size + -size % _ALIGNMENT
        if not len(self.memory):
            return self.memory.new_empty((0, *shape), dtype=dtype)
        return self.memory[:, start : start + size].view(dtype).unflatten(1, shape)


@dataclass(frozen=True)
class Pools:
    pages: Arena
    """Keys and values of 64 tokens, for every layer."""
    states: Arena
    """For each sequence, all that its past leaves behind besides pages. Rows for the device's
    snapshots follow, so that kernels can write those too."""
    scratch: Arena
    """For each sequence, what belongs to the running request: its last round and its sampler."""
    table: Tensor
    """int32 `[seq_ids, pages of a full context]`."""
    round_width: int
    chain_width: int
    """Stored states have room for a round of this width, though they need none."""
    kv_format: KvFormat
    state_dtype: torch.dtype
    position_offsets: Tensor | None
    """With vision, how far pictures move each sequence's rotary positions; see `Rotary`."""

    @property
    def device(self) -> torch.device:
        return self.table.device

    def paged_cache(self, heads: int, head_dim: int, format: KvFormat) -> KvCache:
        size = KvCache.page_bytes(heads, head_dim, format, self.device)
        return KvCache(self.pages.take((size,), torch.uint8), self.table, heads, head_dim, format)

    def ring_cache(self, heads: int, head_dim: int, format: KvFormat, window: int) -> KvCache:
        pages = ceil_div(window + self.round_width, PAGE_TOKENS)
        size = pages * KvCache.page_bytes(heads, head_dim, format, self.device)
        return KvCache(self.states.take((size,), torch.uint8), None, heads, head_dim, format)
