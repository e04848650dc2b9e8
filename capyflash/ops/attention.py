"""Softmax attention over a paged cache."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from capyflash.device.extension import native, shared_bytes_per_sm, sm_count, stream
from capyflash.device.graphs import between_graphs
from capyflash.formats.kv_cache import PAGE_TOKENS, TILE_TOKENS, Codec, KvFormat, round_trip
from capyflash.ops.attention_bytes import attend_in_bytes
from capyflash.ops.batch import MAX_ROUND_TOKENS, Batch, Kind, Span, kept_columns
from capyflash.ops.norm import Norm
from capyflash.ops.rounded import Activations, Factors, Rounding, handle_of, room_to_round
from capyflash.sizes import ceil_div

HEAD_DIMS = (64, 128, 256)
MAX_DECODE_SPLITS = 96
BYTE_PAGES_AT_ONCE = 384
"""This bounds the copy of the cache that a prefill in 8 bits works on."""

# A third would gain a plain step little, and every split costs a wide round a partial result.
_ROUND_BLOCKS_PER_SM = 2
_ROUND_SCRATCH_BYTES = 16 << 10
_WIDE_ROUND_ROWS, _WIDE_ROUND_SCRATCH_BYTES = 48, 30 << 10
_PREFILL_BLOCK_ROWS = 128
_PREFILL_BLOCK_OVERHEAD_TILES = 6
_TWO_WAVE_SPLITS = 5
"""The most splits for which a span of a short prefill takes two waves of blocks."""
SPLIT_PREFILL_TOKENS = 2048
"""A prefill's tokens times its splits stays under this, which bounds the partial results."""
_PREFILL_RESULTS_PER_HEAD = 2 * SPLIT_PREFILL_TOKENS


@dataclass(frozen=True)
class KvCache:
    """One layer's keys and values. Memory never written must hold zeros.

    With a `table` (int32 `[seq_ids, pages]`), row `table[seq_id, page]` of `memory` is one page.
    Without, row `seq_id` is a ring of pages, for a layer that sees only a window.
    """

    memory: Tensor
    """uint8, with strided rows."""
    table: Tensor | None
    heads: int
    head_dim: int
    format: KvFormat

    @staticmethod
    def page_bytes(heads: int, head_dim: int, format: KvFormat, device: torch.device) -> int:
        packed = format.key.row_bytes(head_dim) + format.value.row_bytes(head_dim)
        return PAGE_TOKENS * heads * (8 * head_dim if device.type == "cpu" else packed)

    @functools.cached_property
    def handle(self) -> "native.KvCache":
        return native.KvCache(
            memory=self.memory,
            table=self.table,
            heads=self.heads,
            head_dim=self.head_dim,
            key=getattr(native.Codec, self.format.key.name),
            value=getattr(native.Codec, self.format.value.name),
            rotate_values=self.format.rotate_values,
        )

    @functools.cached_property
    def tile_bytes(self) -> int:
        codecs = (self.format.key, self.format.value)
        return TILE_TOKENS * sum(codec.row_bytes(self.head_dim) for codec in codecs)

    @functools.cached_property
    def _rows(self) -> Tensor:
        return self.memory.view(torch.float32).unflatten(1, (-1, 2, self.heads, self.head_dim))

    def write(self, seq_id: int, start: int, rows: Tensor) -> None:
        """Stores `[tokens, 2, heads, head_dim]` on the CPU."""
        self._rows[self._locate(seq_id, start, start + len(rows))] = rows

    def read(self, seq_id: int, start: int, stop: int) -> Tensor:
        if self.table is None:
            return self._rows[self._locate(seq_id, start, stop)]
        pages = self.table[seq_id, : ceil_div(stop, PAGE_TOKENS)]
        return self._rows.index_select(0, pages).flatten(0, 1)[start:stop]

    def _locate(self, seq_id: int, start: int, stop: int) -> tuple[Tensor | int, Tensor]:
        positions = torch.arange(start, stop)
        if self.table is None:
            return seq_id, positions % self._rows.shape[1]
        return self.table[seq_id, positions // PAGE_TOKENS], positions % PAGE_TOKENS


@dataclass(frozen=True)
class Rotary:
    """What happens to a query or key head: an optional norm, then rotate-half RoPE.

    The first `2 * len(frequencies)` values of a head rotate and are multiplied by `scale`.
    """

    frequencies: Tensor
    scale: float = 1.0
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    offsets: Tensor | None = None
    """int32 `[seq_ids, tokens, 3]`: pair `i` turns by its token's index plus offset `i % 3`."""


def store_kv(
    qkv: Tensor,
    query_heads: int,
    rotary: Rotary,
    batch: Batch,
    cache: KvCache,
    factors: Factors | None = None,
) -> Tensor:
    """Writes the batch's keys and values to the cache and returns its queries, for `attend` only.

    The columns of `qkv` start with all queries, all keys, all values. A tree's column is stored at
    its span's start plus its index, until `keep_paths` moves it. On the GPU, `qkv` may still lack
    `factors`.
    """
    queries = qkv.new_empty(len(qkv), query_heads, cache.head_dim)
    if qkv.is_cuda:
        native.store_kv(
            qkv=qkv,
            factors=handle_of(factors),
            query_gain=rotary.query_norm.gain if rotary.query_norm else None,
            key_gain=rotary.key_norm.gain if rotary.key_norm else None,
            eps=rotary.key_norm.eps if rotary.key_norm else 0.0,
            frequencies=rotary.frequencies,
            rope_scale=rotary.scale,
            offsets=rotary.offsets,
            spans=batch.spans,
            width=batch.width,
            prefill=batch.is_prefill,
            skipped=batch.skipped,
            cache=cache.handle,
            queries=queries,
            stream=stream(),
        )
        return queries
    heads = qkv.unflatten(1, (-1, cache.head_dim))
    for span, rows in batch:
        q, k, v, _ = heads[rows].tensor_split(
            (query_heads, query_heads + cache.heads, query_heads + 2 * cache.heads), dim=1
        )
        if rotary.query_norm and rotary.key_norm:
            q, k = rotary.query_norm(q), rotary.key_norm(k)
        rotated = _rope(torch.cat((q, k), dim=1), span, _depths(batch, rows), rotary)
        queries[rows] = rotated[:, :query_heads]
        k = round_trip(rotated[:, query_heads:], cache.format.key, rotate=True)
        v = round_trip(v, cache.format.value, cache.format.rotate_values)
        cache.write(span.seq_id, span.start, torch.stack((k, v), dim=1))
    return queries


def keep_paths(batch: Batch, caches: Sequence[KvCache]) -> None:
    """Moves the path that each span's previous round kept of its tree to where a chain would be.

    On the GPU a product must run between this and `attend`, which reads old keys early.
    """
    if batch.spans.is_cuda:
        handles = [cache.handle for cache in caches]
        native.keep_paths(spans=batch.spans, caches=handles, stream=stream())
        return
    for span in (Span(*values) for values in batch.spans.tolist()):
        if span.skipped:
            first, columns = span.start - span.commit, kept_columns(span)
            for cache in caches:
                tree = cache.read(span.seq_id, first, first + columns[-1] + 1)
                cache.write(span.seq_id, first, tree[columns])


def _depths(batch: Batch, rows: slice) -> Tensor:
    if batch.skipped is None:
        return torch.arange(rows.stop - rows.start)
    return torch.tensor([len(path) - 1 for path in batch.paths(rows)])


def _rope(x: Tensor, span: Span, depths: Tensor, rotary: Rotary) -> Tensor:
    half, positions = len(rotary.frequencies), span.start + depths[:, None]
    if rotary.offsets is not None:
        positions = positions + rotary.offsets[span.seq_id, positions, torch.arange(half) % 3]
    angles = positions[:, None] * rotary.frequencies
    cos, sin = rotary.scale * angles.cos(), rotary.scale * angles.sin()
    low, high, rest = x.tensor_split((half, 2 * half), dim=-1)
    return torch.cat((low * cos - high * sin, high * cos + low * sin, rest), dim=-1)


def attend(
    queries: Tensor,
    gate: Tensor | None,
    batch: Batch,
    cache: KvCache,
    window: int | None = None,
    causal: bool = True,
    eight_bits: bool = False,
    factors: Factors | None = None,
    rounding: Rounding | None = None,
) -> Activations:
    """`softmax(q kᵀ / sqrt(head_dim)) v * sigmoid(gate)`, as `[tokens, heads * head_dim]`.

    A query sees the keys up to its own, or if not causal up to its span's last, that are less
    than `window` behind it. Of a tree it sees only its own path. Padding gives zeros. In a prefill
    on the GPU, the gate may be the last columns of a product that still lacks `factors`, and the
    result of one span can come with a `rounding`.

    In a round on the GPU, a token's result has the bits of plain decoding along its path, whatever
    the batch and its width.

    `eight_bits` lets a long prefill over a quantised cache round as `attention_bytes.py` says.
    """
    is_long = batch.kind is Kind.LONG_PREFILL
    eight_bits &= is_long and cache.format.key is not Codec.BF16
    if queries.is_cuda:
        shape = (len(queries), queries.shape[1] * queries.shape[2])
        result = room_to_round(rounding, *shape, queries) or queries.new_empty(shape)
        plain, rounded = (result, None) if isinstance(result, Tensor) else (None, result.handle)
        handles = (None if gate is None else handle_of(factors), rounded)
        launch = functools.partial(_launch, batch, cache, window, causal, eight_bits, *handles)
        if is_long:  # Its launches follow the length of the cache.
            between_graphs(launch, queries, gate, plain)
        else:
            launch(queries, gate, plain)
        return result
    out = torch.zeros_like(queries)
    for span, rows in batch:
        first, stop = max(0, span.start - window + 1) if window else 0, span.start + span.count
        k, v = cache.read(span.seq_id, first, stop).permute(1, 2, 0, 3)
        q, needs_mask = queries[rows].transpose(0, 1), span.count > 1 or eight_bits
        mask = _visible(batch, rows, span.start - first, window, causal) if needs_mask else None
        if eight_bits and mask is not None:
            attended = attend_in_bytes(q, k, v, mask, first, cache.format)
        else:
            attended = F.scaled_dot_product_attention(
                q[None], k[None], v[None], mask, enable_gqa=True
            )[0]
        out[rows] = attended.transpose(0, 1)
    return out.flatten(1) if gate is None else out.flatten(1) * gate.sigmoid()


def _launch(
    batch: Batch,
    cache: KvCache,
    window: int | None,
    causal: bool,
    eight_bits: bool,
    factors: "native.Factors | None",
    rounded: "native.Rounded | None",
    queries: Tensor,
    gate: Tensor | None,
    out: Tensor | None,
) -> None:
    tokens, heads, head_dim = queries.shape
    splits = _divide(batch, heads, cache, queries.device)
    results = splits.spans_at_once * splits.span_results + tokens * splits.row_results
    first = max(0, batch.start - window + 1) if window else 0
    pages = range(first // PAGE_TOKENS, ceil_div(batch.start + tokens, PAGE_TOKENS))
    native.attend(
        queries=queries,
        gate=gate,
        factors=factors,
        spans=batch.spans,
        width=batch.width,
        prefill=batch.is_prefill,
        skipped=batch.skipped,
        cache=cache.handle,
        window=window or 0,
        causal=causal,
        byte_pages=_room_for(pages, cache) if eight_bits else None,
        first_page=pages.start,
        stop_page=pages.stop,
        splits=splits.count,
        blocks=splits.blocks,
        spans_at_once=splits.spans_at_once,
        span_results=splits.span_results,
        row_results=splits.row_results,
        partials=queries.new_empty(results, head_dim),
        log_sums=queries.new_empty(results, dtype=torch.float32),
        out=out,
        rounded=rounded,
        stream=stream(),
    )


def byte_page_bytes(head_dim: int) -> int:
    """One KV head's page as the 8-bit tensor cores take it: codes, and three floats a token."""
    return PAGE_TOKENS * (2 * head_dim + 12)


def _room_for(pages: range, cache: KvCache) -> Tensor:
    """Pages are turned into bytes in runs of equal length."""
    at_once = ceil_div(len(pages), ceil_div(len(pages), BYTE_PAGES_AT_ONCE))
    return cache.memory.new_empty(at_once, cache.heads, byte_page_bytes(cache.head_dim))


def _visible(batch: Batch, rows: slice, history: int, window: int | None, causal: bool) -> Tensor:
    """Whether each of a span's tokens sees each of `history` earlier keys and the span's own."""
    depths = _depths(batch, rows)
    behind = depths[:, None] - torch.cat((torch.arange(-history, 0), depths))
    mask = behind >= (0 if causal else -len(depths))
    if batch.skipped is not None:
        mask[:, history:] = False
        for column, path in enumerate(batch.paths(rows)):
            mask[column, history:][path] = True
    return mask & (behind < window) if window else mask


@dataclass(frozen=True)
class _Splits:
    """The `Splits` of `csrc/attention/attention.h`."""

    count: int
    blocks: int
    spans_at_once: int
    span_results: int
    row_results: int


def _divide(batch: Batch, heads: int, cache: KvCache, device: torch.device) -> _Splits:
    if batch.kind is Kind.SHORT_PREFILL:
        # Only `spans_at_once` may depend on the batch, as it alone changes no span's bits.
        room = _PREFILL_RESULTS_PER_HEAD - _TWO_WAVE_SPLITS * MAX_ROUND_TOKENS
        most_blocks = room * heads // _PREFILL_BLOCK_ROWS
        blocks = min(sm_count(device), most_blocks)
        at_once = min(batch.sequences, most_blocks // blocks)
        return _Splits(0, blocks, at_once, blocks * _PREFILL_BLOCK_ROWS, _TWO_WAVE_SPLITS * heads)
    if batch.kind is Kind.ROUND:
        count = decode_splits(cache, device)
        blocks = _round_blocks(count, batch.width * heads // cache.heads, cache, device)
    else:
        sms = sm_count(device)
        count = blocks = _prefill_splits(batch.width, batch.start, heads, cache.heads, sms)
    return _Splits(count, blocks, batch.sequences, 0, count * heads)


def decode_splits(cache: KvCache, device: torch.device) -> int:
    """Split `s` takes every tile `s` modulo this, so it cannot depend on a sequence's length."""
    fitting = shared_bytes_per_sm(device) // (2 * cache.tile_bytes + _ROUND_SCRATCH_BYTES)
    blocks = min(fitting, _ROUND_BLOCKS_PER_SM) * sm_count(device)
    return max(1, min(MAX_DECODE_SPLITS, blocks // cache.heads))


def _round_blocks(splits: int, rows: int, cache: KvCache, device: torch.device) -> int:
    """The blocks that share a KV head's splits. Wide blocks are slow to start, and few fit."""
    if cache.head_dim < 256 or rows <= _WIDE_ROUND_ROWS // 2:
        return splits
    fitting = shared_bytes_per_sm(device) // (2 * cache.tile_bytes + _WIDE_ROUND_SCRATCH_BYTES)
    resident = max(1, min(fitting, _ROUND_BLOCKS_PER_SM)) * sm_count(device)

    def duration(blocks: int) -> int:
        waves = ceil_div(blocks * cache.heads * ceil_div(rows, _WIDE_ROUND_ROWS), resident)
        return waves * (4 * ceil_div(splits, blocks) + 1)

    return min(range(1, splits + 1), key=duration)


def _prefill_splits(tokens: int, start: int, heads: int, kv_heads: int, sms: int) -> int:
    blocks = kv_heads * ceil_div(tokens * heads // kv_heads, _PREFILL_BLOCK_ROWS)
    tiles = (start + tokens // 2) // TILE_TOKENS

    def duration(splits: int) -> float:
        waves = ceil_div(blocks * splits, sms)
        return waves * (tiles / splits + _PREFILL_BLOCK_OVERHEAD_TILES)

    return min(range(1, max(1, min(32, SPLIT_PREFILL_TOKENS // tokens)) + 1), key=duration)
