"""The sublayers. Each holds one rank's heads or channels, and ends in a sum over the ranks."""

import functools
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from capyflash.comm.group import Group, Reduction
from capyflash.device.extension import activation_dtype
from capyflash.formats.kv_cache import Codec
from capyflash.model.loader import Loader
from capyflash.model.pools import Pools
from capyflash.model.rotary import rotary_frequencies, rotary_scale
from capyflash.model.shard import scaled
from capyflash.ops.attention import (
    BYTE_PAGES_AT_ONCE,
    MAX_DECODE_SPLITS,
    SPLIT_PREFILL_TOKENS,
    Rotary,
    attend,
    byte_page_bytes,
    store_kv,
)
from capyflash.ops.batch import Batch
from capyflash.ops.delta_net import (
    HEAD_DIM,
    TAPS,
    DeltaRule,
    DeltaState,
    commit_state,
    delta_net,
    record_floats,
)
from capyflash.ops.linear import (
    Projection,
    linear_before_factors,
    linear_parts,
    rounded_swiglu,
)
from capyflash.ops.norm import Norm
from capyflash.ops.room import Room
from capyflash.ops.rounded import Activations, Rounding, unrounded
from capyflash.ops.vendor import EXPAND_ABOVE_TOKENS, expanded
from capyflash.ops.weight import Weight
from capyflash.weights.architecture import StackConfig, TextConfig

Forward = Callable[[Activations, Batch, Group], Reduction]


def load_norm(loader: Loader, name: str, config: StackConfig, size: int | None = None) -> Norm:
    offset = config.family.norm_offset
    return loader.norm(name, size or config.hidden_size, config.rms_norm_eps, offset)


class Sublayer:
    """`norm` comes before it; the caller fuses that with the previous sublayer's all-reduce."""

    norm: Norm
    input: Weight
    output: Weight
    reads_unrounded = False
    """Whether its input goes anywhere but into the input projection."""

    @property
    def expandable(self) -> tuple[Weight, ...]:
        """The weights that a long prefill unpacks for the vendor's GEMM."""
        return self.input, self.output

    @property
    def has_narrow_copies(self) -> bool:
        """Whether a GPU expands all its weights to 8 bits or fewer."""
        return bool(self.expandable) and all(weight.rounding for weight in self.expandable)

    @property
    def banks(self) -> tuple[Weight, ...]:
        """The weights that hold experts, and stay packed."""
        return ()

    @property
    def read_bytes(self) -> int:
        """The weights that one token meets."""
        return self.input.nbytes + self.output.nbytes

    @property
    def bytes_per_token(self) -> int:
        """An upper estimate of its temporaries on a GPU."""
        return 6 * self.input.outputs

    @property
    def room_bytes(self) -> int:
        return sum(weight.room_bytes for weight in self.expandable)

    def copy_bytes(self, tokens: int) -> int:
        return sum(w.expanded_bytes for w in self.expandable) * (tokens > EXPAND_ABOVE_TOKENS)

    def prefill_bytes(self, tokens: int) -> int:
        return self.copy_bytes(tokens) + tokens * self.bytes_per_token

    def round_bytes(self, tokens: int) -> int:
        return tokens * self.bytes_per_token

    def allocate(self, pools: Pools) -> None:
        """Takes the memory in which it remembers sequences."""

    def commit(self, batch: Batch) -> None:
        """Folds in what the spans commit, for sequences that will have no next round to do so."""

    def __call__(self, x: Tensor, batch: Batch, group: Group) -> Reduction:
        return self.prepare(0)(x, batch, group)

    @functools.cached_property
    def round_norm(self) -> Norm:
        """Its norm in a round, which tiles the tokens if both projections can take them so."""
        return replace(self.norm, tiled=self.input.takes_tiles and self.output.takes_tiles)

    def norm_for(self, prefill_tokens: int) -> Norm:
        """Its norm, which in a long prefill also rounds the tokens for the input projection."""
        if prefill_tokens <= EXPAND_ABOVE_TOKENS or not (rounding := self.input.rounding):
            return self.norm
        return Norm(self.norm.gain, self.norm.eps, rounding, self.reads_unrounded)

    def prepare(
        self, prefill_tokens: int, on: int | None = None, room: Room | None = None
    ) -> Forward:
        """Expands the weights, if a prefill of this length needs that, once for any calls."""
        input, output = (expanded(w, prefill_tokens, on, room) for w in self.expandable)

        def forward(x: Activations, batch: Batch, group: Group) -> Reduction:
            return group.all_reduce(linear_parts(self.mix(x, batch, input), output))

        return forward

    def mix(self, x: Activations, batch: Batch, input: Projection) -> Activations:
        """All that comes before the output projection."""
        raise NotImplementedError

    def _output_rounding(self, batch: Batch) -> Rounding | None:
        return self.output.rounding if batch.prefill_tokens else None


class Mlp(Sublayer):
    def __init__(self, loader: Loader, block: str, config: StackConfig):
        hidden, width = config.hidden_size, config.intermediate_size
        mine = loader.cut_columns(f"{block}/mlp/down", (hidden, width), "MLP channels")
        gate, up = (loader.rows(f"{block}/mlp/{n}", (width, hidden), mine) for n in ("gate", "up"))
        self.norm = load_norm(loader, f"{block}/post_attention_norm", config)
        self.input = loader.swiglu_weight(gate, up)
        self.output = loader.weight(loader.rows(f"{block}/mlp/down", (hidden, width), None, mine))

    @property
    def bytes_per_token(self) -> int:
        return 3 * self.input.outputs

    def mix(self, x: Activations, batch: Batch, input: Projection) -> Activations:
        return rounded_swiglu(x, input, self.output.rounding)


class Attention(Sublayer):
    window: int | None = None
    causal = True
    eight_bits = False
    """Whether a long prefill attends on the 8-bit tensor cores."""

    def __init__(self, loader: Loader, block: str, config: StackConfig):
        name, hidden, size = f"{block}/attention", config.hidden_size, config.head_size
        kv_heads = loader.shard.cut(config.kv_heads, what="KV heads")
        heads = scaled(kv_heads, config.num_attention_heads // config.kv_heads)
        self.heads, self.kv_heads, self.head_size = len(heads), len(kv_heads), size
        self.gated = config.family.output_gate
        self.kv_block = ((config.kv_heads * size, hidden), scaled(kv_heads, size))
        query_block = ((config.num_attention_heads * size, hidden), scaled(heads, size))

        self.norm = load_norm(loader, f"{block}/input_norm", config)
        self.input = loader.weight(
            loader.rows(f"{name}/query", *query_block)
            + loader.rows(f"{name}/key", *self.kv_block)
            + loader.rows(f"{name}/value", *self.kv_block)
            + (loader.rows(f"{name}/gate", *query_block) if self.gated else [])
        )
        shape = (hidden, config.num_attention_heads * size)
        self.output = loader.weight(loader.rows(f"{name}/output", shape, None, scaled(heads, size)))
        self.rotary = Rotary(loader.keep(rotary_frequencies(config)), rotary_scale(config))
        if config.family.head_norms:
            query, key = (
                load_norm(loader, f"{name}/{n}_norm", config, size) for n in ("query", "key")
            )
            self.rotary = replace(self.rotary, query_norm=query, key_norm=key)

    def allocate(self, pools: Pools) -> None:
        self.cache = pools.paged_cache(self.kv_heads, self.head_size, pools.kv_format)
        self.rotary = replace(self.rotary, offsets=pools.position_offsets)

    def remember(self, x: Activations, batch: Batch, input: Projection) -> None:
        """Only caches the keys and values of `x`."""
        projected, factors = linear_before_factors(x, input)
        store_kv(projected, self.heads, self.rotary, batch, self.cache, factors)

    def mix(self, x: Activations, batch: Batch, input: Projection) -> Activations:
        projected, factors = linear_before_factors(x, input)
        queries = store_kv(projected, self.heads, self.rotary, batch, self.cache, factors)
        gate = projected[:, -self.heads * self.head_size :] if self.gated else None
        options = (self.window, self.causal, self.eight_bits)
        return attend(
            queries, gate, batch, self.cache, *options, factors, self._output_rounding(batch)
        )

    def scratch_bytes(self, tokens: int) -> int:
        """What `attend` takes in a prefill."""
        partials = self._partial_bytes(max(tokens, 2 * SPLIT_PREFILL_TOKENS))
        in_bytes = self.cache.format.key is not Codec.BF16 and tokens > EXPAND_ABOVE_TOKENS
        pages = in_bytes * BYTE_PAGES_AT_ONCE * self.kv_heads * byte_page_bytes(self.head_size)
        return partials + pages

    def prefill_bytes(self, tokens: int) -> int:
        return super().prefill_bytes(tokens) + self.scratch_bytes(tokens)

    def round_bytes(self, tokens: int) -> int:
        return super().round_bytes(tokens) + self._partial_bytes(tokens * MAX_DECODE_SPLITS)

    def _partial_bytes(self, splits: int) -> int:
        """Each split of each token's keys leaves a 16-bit result, and a float32 log of its sum."""
        return splits * self.heads * (2 * self.head_size + 4)


class DeltaNet(Sublayer):
    reads_unrounded = True

    def __init__(self, loader: Loader, block: str, config: TextConfig):
        name, hidden, read = f"{block}/gdn", config.hidden_size, loader.checkpoint.tensor
        all_keys, all_values = config.linear_num_key_heads, config.linear_num_value_heads
        key_heads = loader.shard.cut(all_keys, what="DeltaNet heads")
        value_heads = scaled(key_heads, all_values // all_keys)
        key_block = ((all_keys * HEAD_DIM, hidden), scaled(key_heads, HEAD_DIM))
        value_block = ((all_values * HEAD_DIM, hidden), scaled(value_heads, HEAD_DIM))

        self.norm = load_norm(loader, f"{block}/input_norm", config)
        self.input = loader.weight(
            loader.rows(f"{name}/query", *key_block)
            + loader.rows(f"{name}/key", *key_block)
            + loader.rows(f"{name}/value", *value_block)
            + loader.rows(f"{name}/z", *value_block)
        )
        shape = (hidden, all_values * HEAD_DIM)
        self.output = loader.weight(loader.rows(f"{name}/output", shape, None, value_block[1]))

        keys, values = (slice(heads.start, heads.stop) for heads in (key_heads, value_heads))
        taps = read(f"{name}/convolution", (TAPS, (2 * all_keys + all_values) * HEAD_DIM))
        q, k, v = taps.reshape(TAPS, -1, HEAD_DIM).split((all_keys, all_keys, all_values), dim=1)
        gates = [read(f"{name}/{n}_projection", (all_values, hidden))[values] for n in "ab"]
        self.rule = DeltaRule(
            key_heads=len(key_heads),
            value_heads=len(value_heads),
            gates=loader.keep(torch.cat(gates), activation_dtype(loader.device)),
            convolution=loader.keep(
                torch.cat((q[:, keys], k[:, keys], v[:, values]), 1).flatten(1)
            ),
            decay_rate=loader.keep(-read(f"{name}/a_log", (all_values,))[values].exp()),
            dt_bias=loader.keep(read(f"{name}/dt_bias", (all_values,))[values]),
            norm=loader.norm(f"{name}/norm", HEAD_DIM, config.rms_norm_eps, offset=False),
        )

    def allocate(self, pools: Pools) -> None:
        heads = self.rule.value_heads
        self.state = DeltaState(
            matrix=pools.states.take((heads, HEAD_DIM, HEAD_DIM), pools.state_dtype),
            history=pools.states.take(
                (pools.chain_width + TAPS - 1, self.rule.channels), activation_dtype(pools.device)
            ),
            records=pools.scratch.take(
                (pools.round_width, heads, record_floats(pools.device)), torch.float32
            ),
        )

    def commit(self, batch: Batch) -> None:
        commit_state(self.rule, batch, self.state)

    def mix(self, x: Activations, batch: Batch, input: Projection) -> Activations:
        projected, factors = linear_before_factors(x, input)
        rounding = self._output_rounding(batch)
        return delta_net(unrounded(x), projected, self.rule, batch, self.state, factors, rounding)


class ColumnProjection:
    """A projection of an input that every rank has whole; each multiplies its own columns."""

    def __init__(self, loader: Loader, name: str, shape: tuple[int, int]):
        mine = loader.cut_columns(name, shape, "channels")
        self.weight = loader.weight(loader.rows(name, shape, None, mine))
        self._columns = slice(mine.start, mine.stop)

    def __call__(self, x: Tensor, group: Group, prefill_tokens: int = 0) -> Reduction:
        weight = expanded(self.weight, prefill_tokens)
        return group.all_reduce(linear_parts(x[:, self._columns], weight))
