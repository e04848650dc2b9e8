"""DFlash and DFlash2: a small model that drafts a whole block from the target's inner states.

Its caches hold keys and values projected from those states. The block's own are written after
them, by position, and overwritten as soon as the target has been there.
"""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from capyflash.comm.group import Group, Reduction
from capyflash.device.extension import activation_dtype
from capyflash.formats.kv_cache import KV_FORMATS
from capyflash.model.config import DflashConfig, dflash_config
from capyflash.model.drafter import Drafter, RoundInputs
from capyflash.model.heads import Head
from capyflash.model.layers import Attention, ColumnProjection, Mlp, Sublayer, load_norm
from capyflash.model.loader import Loader
from capyflash.model.pools import Pools
from capyflash.model.text import Features, TextModel, Tokens
from capyflash.ops.attention import KvCache, store_kv
from capyflash.ops.batch import Batch, Span
from capyflash.ops.block_draft import block_convolution
from capyflash.ops.draft_tree import Selector, score_lattice
from capyflash.ops.linear import linear, linear_parts
from capyflash.ops.norm import add_norm
from capyflash.ops.vendor import expanded

_LATTICE_WIDTH = 16


class BlockAttention(Attention):
    def __init__(self, loader: Loader, block: str, config: DflashConfig, kind: str):
        super().__init__(loader, block, config)
        sliding = kind == "sliding_attention"
        self.window = config.sliding_window if sliding else None
        self.causal = sliding if config.is_causal is None else config.is_causal
        self.context = loader.weight(
            loader.rows(f"{block}/attention/context_key", *self.kv_block)
            + loader.rows(f"{block}/attention/context_value", *self.kv_block)
        )

    def allocate(self, pools: Pools) -> None:
        layout = (self.kv_heads, self.head_size, KV_FORMATS["bf16"])
        if self.window:
            self.cache = pools.ring_cache(*layout, self.window)
        else:
            self.cache = pools.paged_cache(*layout)

    def remember_context(self, context: Tensor, batch: Batch) -> None:
        weight = expanded(self.context, batch.prefill_tokens)
        store_kv(linear(context, weight), 0, self.rotary, batch, self.cache)


class Convolution:
    """DFlash2's mixing of neighbouring tokens, before and after a sublayer."""

    def __init__(self, loader: Loader, name: str, config: DflashConfig):
        hidden, block = config.hidden_size, config.dflash_config
        lags = block.conv_kernel_size
        self.base = loader.keep(loader.checkpoint.tensor(f"{name}/base_kernel", (2, lags, hidden)))
        shape = (2 * lags * hidden // block.conv_group_size, hidden)
        self.projection = loader.weight(loader.rows(f"{name}/kernel_projection", shape))

    def around(self, sublayer: Sublayer, x: Tensor, batch: Batch, group: Group) -> Reduction:
        offsets = linear_parts(x, self.projection)
        x = block_convolution(x[None], offsets, self.base, 0, batch.width)[0]
        total, _ = sublayer(x, batch, group)(None, sublayer.norm)
        mixed = block_convolution(total[None], offsets, self.base, 1, batch.width)
        return functools.partial(add_norm, mixed)


class Dflash(Drafter):
    def __init__(self, loader: Loader, target: TextModel, head: Head, name: str):
        config = dflash_config(loader.checkpoint.configs[name], target.config)
        hidden, block = config.hidden_size, config.dflash_config
        self.name, self.target, self.head = name, target, head
        self.tap_layers, self.mask_token = block.target_layer_ids, block.mask_token_id
        shape = (hidden, len(self.tap_layers) * hidden)
        self.features = ColumnProjection(loader, f"{name}/feature_projection", shape)
        self.context_norm = load_norm(loader, f"{name}/context_norm", config)
        self.final_norm = load_norm(loader, f"{name}/final_norm", config)
        self.attentions: list[BlockAttention] = []
        self.sublayers: list[tuple[Sublayer, Convolution | None]] = []
        for index, kind in enumerate(config.layers):
            layer = f"{name}/layers/{index}"
            self.attentions.append(BlockAttention(loader, layer, config, kind))
            pair = {"attention": self.attentions[-1], "mlp": Mlp(loader, layer, config)}
            for role, sublayer in pair.items():
                mixing = f"{layer}/{role}_conv" if name == "dflash2" else None
                convolution = Convolution(loader, mixing, config) if mixing else None
                self.sublayers.append((sublayer, convolution))
        self.codebooks: tuple[Tensor, Tensor] | None = None
        self.lattice_width = _LATTICE_WIDTH
        if name == "dflash2":
            self._load_selector(loader, config)

    def _load_selector(self, loader: Loader, config: DflashConfig) -> None:
        name, block = f"{self.name}/candidate_selector", config.dflash_config
        shape = (block.selector_rank, config.hidden_size)
        self.selector_input = loader.weight(loader.rows(f"{name}/hidden_projection", shape))
        shape = (self.target.config.vocab_size, block.selector_rank)
        predecessor, successor = (
            loader.keep(
                loader.checkpoint.tensor(f"{name}/{book}_codebook", shape),
                activation_dtype(loader.device),
            )
            for book in ("predecessor", "successor")
        )
        self.codebooks, self.lattice_width = (predecessor, successor), block.selector_top_k

    @property
    def tree_caches(self) -> list[KvCache]:
        return [attention.cache for attention in self.attentions]

    def allocate(self, pools: Pools) -> None:
        for attention in self.attentions:
            attention.allocate(pools)

    def spans(self, verify: Span, new_tokens: int, depth: int) -> list[Span]:
        return [Span(verify.seq_id, verify.start, depth + 1 if depth else 0)]

    def draft(self, inputs: RoundInputs, group: Group) -> None:
        batch = Batch(inputs.passes[0], inputs.depth + 1)
        block = F.pad(inputs.tokens[:, :1], (0, inputs.depth), value=self.mask_token)
        pending, residual = self.target.embed(Tokens(block), group), None
        for sublayer, convolution in self.sublayers:
            residual, x = pending(residual, sublayer.norm)
            if convolution:
                pending = convolution.around(sublayer, x, batch, group)
            else:
                pending = sublayer(x, batch, group)
        _, x = pending(residual, self.final_norm)
        x = x.unflatten(0, (-1, batch.width))[:, 1:].flatten(0, 1)
        draws = inputs.draws(range(inputs.depth))
        candidates = self.head.candidates(x, draws, group, self.lattice_width)
        selector = None
        if self.codebooks:
            selector = Selector(linear_parts(x, self.selector_input), *self.codebooks)
        lattice = score_lattice(
            candidates, self.lattice_width, selector, self.head.token_count, draws
        )
        inputs.grow(lattice, group)

    def observe_round(
        self, inputs: RoundInputs, verified: Batch, features: Features, group: Group
    ) -> None:
        context = self._context(features, group)
        for attention in self.attentions:
            attention.remember_context(context, verified)

    def observe_prefill(
        self,
        span: Span,
        tokens: Tokens,
        features: Features,
        group: Group,
        batch_of: Callable[[Span], Batch],
    ) -> None:
        context = self._context(features, group, span.count)
        for attention in self.attentions:
            # Tokens that a ring cannot hold would race with those that replace them.
            count = min(span.count, attention.window or span.count)
            batch = batch_of(Span(span.seq_id, span.start + span.count - count, count))
            attention.remember_context(context[-count:], batch)

    def _context(self, features: Features, group: Group, prefill_tokens: int = 0) -> Tensor:
        taps = features.taps[0] if len(features.taps) == 1 else torch.cat(features.taps, dim=1)
        taps = taps.to(features.hidden.dtype)
        return self.features(taps, group, prefill_tokens)(None, self.context_norm)[1]
