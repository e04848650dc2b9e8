"""Storing keys and values in each format, and attending to them."""

import random
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from capyflash.doctor.kernels.deviation import Deviation, near
from capyflash.doctor.kernels.samples import CPU, GPU, Spans, activations, batch_of, normal
from capyflash.formats.kv_cache import KV_FORMATS, PAGE_TOKENS
from capyflash.ops.attention import KvCache, Rotary, attend, keep_paths, store_kv
from capyflash.ops.batch import Batch, Kind
from capyflash.ops.norm import Norm
from capyflash.ops.rounded import unrounded

Heads = tuple[int, int, int]
"""Query heads, KV heads and the size of one."""

_SLOTS = 3


class Layer:
    """The same parameters and page table on any device."""

    def __init__(
        self,
        device: torch.device,
        shape: Heads,
        format: str = "bf16",
        window: int | None = None,
        causal: bool = True,
        pages: int = 40,
        eight_bits: bool = False,
    ):
        self.heads, kv_heads, size = shape
        self.device, self.options = device, (window, causal, eight_bits)
        self.columns = 2 * (self.heads + kv_heads) * size
        generator = torch.Generator().manual_seed(1)
        page = KvCache.page_bytes(kv_heads, size, KV_FORMATS[format], device)
        rows = _SLOTS if window else _SLOTS * pages
        width = page * (window // PAGE_TOKENS + 2) if window else page
        order = torch.randperm(_SLOTS * pages, generator=generator)
        table = None if window else order.view(_SLOTS, -1).int().to(device)
        memory = torch.zeros(rows, width + 256, dtype=torch.uint8, device=device)[:, 256:]
        self.cache = KvCache(memory, table, kv_heads, size, KV_FORMATS[format])
        pairs = 32 if size == 256 else size // 2
        gains = (1 + torch.rand(2, size, generator=generator)).to(device)
        query_norm, key_norm = (Norm(gain, 1e-6) if size > 64 else None for gain in gains)
        frequencies = (1e7 ** (-torch.arange(pairs) / pairs)).to(device)
        # As pictures give. They follow the token's place, so they keep rounds batch-invariant.
        shifts = torch.randint(-9, 9, (_SLOTS, pages * PAGE_TOKENS, 3), generator=generator)
        offsets = shifts.int().to(device) if size == 256 else None
        self.rotary = Rotary(frequencies, 1.1, query_norm, key_norm, offsets)

    def __call__(self, qkv: Tensor, spans: Spans, prefill: bool = False) -> Tensor:
        return self.run(qkv, batch_of(spans, len(qkv) // len(spans), self.device, prefill))

    def short_prefill(self, qkv: Tensor, spans: Spans) -> Tensor:
        batch = batch_of(spans, len(qkv), self.device)
        return self.run(qkv, replace(batch, kind=Kind.SHORT_PREFILL))

    def round_of_trees(self, qkv: Tensor, spans: Spans, trees: list[list[int]]) -> Tensor:
        table = [[*tree, 0] for tree in trees]  # The engine's rows are strided too.
        skipped = torch.tensor(table, dtype=torch.int32, device=self.device)[:, :-1]
        batch = replace(batch_of(spans, len(trees[0]), self.device), skipped=skipped)
        keep_paths(batch, [self.cache])
        if self.device.type == "cuda":
            torch.cuda.synchronize()  # In a model, a product stands between the two.
        return self.run(qkv, batch)

    def run(self, qkv: Tensor, batch: Batch) -> Tensor:
        qkv = activations(qkv, self.device)
        queries = store_kv(qkv, self.heads, self.rotary, batch, self.cache)
        gate = qkv[:, -queries[0].numel() :] if self.cache.head_dim == 256 else None
        return unrounded(attend(queries, gate, batch, self.cache, *self.options))


def random_tree(columns: int, generator: random.Random) -> list[int]:
    """A row of `Batch.skipped`. Parents are mostly recent, so that paths are long."""
    paths = [1]
    for column in range(1, columns):
        parent = max(0, column - generator.choice((1, 1, 1, 2, 3, columns)))
        paths.append(paths[parent] | 1 << column)
    return [(2 << column) - 1 & ~path for column, path in enumerate(paths)]


def prefill_then_rounds(shape: Heads, format: str, long: int = 300) -> Iterator[Deviation]:
    ours, torchs = (Layer(device, shape, format) for device in (GPU, CPU))
    limit = 0.015 if format == "bf16" else 0.008
    chunks = ((0, 0, 129), (0, 129, long), (2, 0, 1), (0, 129 + long, 37))
    steps: list[tuple[Spans, int, bool]] = [([span], span[2], True) for span in chunks]
    steps.append(([(0, 166 + long, 1)], 1, False))
    for width in (4, 8, 20):
        steps.append(([(2, 1, width), (0, 167 + long, width - 2), (1, 0, 0)], width, False))
    for spans, width, prefill in steps:
        qkv = normal(len(spans) * width, ours.columns)
        got, want = ours(qkv, spans, prefill), torchs(qkv, spans, prefill)
        case = f"{'prefill' if prefill else 'round'} of {width}"
        yield near(case, got, want, limit)

    # The last three spans are a sequence's two pieces, with an unused one between them.
    spans = [(0, 166 + long, 5), (1, 0, 20), (0, 0, 0), (1, 20, 3)]
    qkv = normal(32, ours.columns)
    got, want = (layer.short_prefill(qkv, spans) for layer in (ours, torchs))
    yield near("short prefill", got, want, limit)

    generator, span = random.Random(0), (1, 23, 12, 0, 0)
    for case in ("tree", "tree after a tree"):
        qkv, tree = normal(12, ours.columns), random_tree(12, generator)
        got, want = (layer.round_of_trees(qkv, [span], [tree]) for layer in (ours, torchs))
        yield near(case, got, want, limit)
        kept = 12 - tree[-1].bit_count()
        span = (1, span[1] + kept, 12, kept, tree[-1])


def prefill_in_bytes(shape: Heads, format: str, long: int = 150) -> Iterator[Deviation]:
    ours, torchs = (Layer(device, shape, format, eight_bits=True) for device in (GPU, CPU))
    for span in ((1, 0, long), (1, long, 37), (2, 0, 1)):
        qkv = normal(span[2], ours.columns)
        got, want = (layer(qkv, [span], prefill=True) for layer in (ours, torchs))
        yield near(f"prefill of {span[2]}", got, want, 0.009)


def window_in_a_ring(causal: bool) -> Iterator[Deviation]:
    ours, torchs = (Layer(device, (8, 2, 128), "bf16", 100, causal) for device in (GPU, CPU))
    for start in range(0, 480, 16):
        qkv, spans = normal(16, ours.columns), [(1, start, 16)]
        yield near(f"block at {start}", ours(qkv, spans), torchs(qkv, spans), 0.015)
