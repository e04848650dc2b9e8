"""Whether the kernels can run a model of these dimensions."""

from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from capyflash.errors import ModelError, SettingsError
from capyflash.ops import attention, delta_net
from capyflash.ops.draft_tree import LATTICE_WIDTH
from capyflash.ops.experts import MAX_CHOSEN, MAX_EXPERTS
from capyflash.weights.architecture import (
    DflashConfig,
    StackConfig,
    TextConfig,
    parse_drafter,
    parse_text,
)

MAX_HIDDEN_SIZE = 8192

Needs = Iterator[tuple[bool, str]]
"""Whether each need is met, and the words that name it to a user."""


def text_config(raw: dict[str, Any], yarn_factor: float = 1.0) -> TextConfig:
    """The config of a model that can run, with its positions stretched by `yarn_factor`."""
    config = parse_text(raw)
    _check("model", _text_needs(config))
    if yarn_factor == 1:
        return config
    if config.rope.factor != 1 or config.rope.frequency_divisors:
        raise SettingsError("the model scales its positions already; drop --rope-yarn-factor")
    trained = config.max_position_embeddings
    rope = replace(
        config.rope, rope_type="yarn", factor=yarn_factor, original_max_position_embeddings=trained
    )
    return replace(config, rope=rope, max_position_embeddings=int(yarn_factor * trained))


def dflash_config(raw: dict[str, Any], target: TextConfig) -> DflashConfig:
    """The config of a drafter that can run, and that was made for `target`."""
    config = parse_drafter(raw, target)
    _check("drafter", _drafter_needs(config))
    block = config.dflash_config
    for matches, what in (
        (config.hidden_size == target.hidden_size, f"hidden_size {config.hidden_size}"),
        (0 <= block.mask_token_id < target.vocab_size, f"mask_token_id {block.mask_token_id}"),
        (
            all(0 <= i < target.num_hidden_layers for i in block.target_layer_ids),
            f"target_layer_ids {block.target_layer_ids}",
        ),
    ):
        if not matches:
            raise ModelError(f"the drafter's {what} does not fit this model; use one made for it")
    return config


def _check(component: str, needs: Needs) -> None:
    for met, what in needs:
        if not met:
            raise ModelError(
                f"the {component} config is not supported: capyflash needs {what}; "
                "use another model"
            )


def _stack_needs(config: StackConfig) -> Needs:
    family, rope = config.family, config.rope
    yield config.hidden_act == "silu", f"a hidden_act of 'silu', not {config.hidden_act!r}"
    yield not (config.attention_bias or config.mlp_bias), "no bias in its projections"
    yield config.head_size in attention.HEAD_DIMS, "a head_dim of 64, 128 or 256"
    yield config.num_attention_heads % config.kv_heads == 0, "whole groups of query heads"
    yield (
        config.hidden_size % 16 == config.intermediate_size % 16 == 0,
        "a hidden_size and intermediate_size that are multiples of 16",
    )
    yield config.hidden_size <= MAX_HIDDEN_SIZE, f"a hidden_size of at most {MAX_HIDDEN_SIZE}"
    yield (
        set(config.layers) <= set(family.layer_kinds),
        f"layers of {' or '.join(family.layer_kinds)}",
    )
    yield rope.rope_theta is not None, "a rope_theta"
    yield (
        rope.rope_type in ("default", "llama3", "yarn"),
        f"a rope_type of 'default', 'llama3' or 'yarn', not {rope.rope_type!r}",
    )
    yield rope.truncate and not rope.mscale_all_dim, "YaRN with truncation and no mscale"
    yield bool(rope.partial_rotary_factor or not family.rotary_share), "a partial_rotary_factor"
    yield (
        not rope.frequency_divisors or len(rope.frequency_divisors) == config.rotary_size // 2,
        "one of frequency_divisors for each rotary pair",
    )
    yield (
        config.rotary_size % 16 == 0 < config.rotary_size <= config.head_size,
        "a multiple of 16 rotary dimensions",
    )


def _text_needs(config: TextConfig) -> Needs:
    yield from _stack_needs(config)
    yield bool(config.layer_types) or not config.use_sliding_window, "no sliding window"
    yield (
        config.linear_key_head_dim == config.linear_value_head_dim == delta_net.HEAD_DIM
        and config.linear_conv_kernel_dim == delta_net.TAPS
        and config.linear_num_value_heads % config.linear_num_key_heads == 0,
        "whole groups of DeltaNet heads of size 128, with a convolution of 4",
    )
    if not config.num_experts:
        return
    yield (
        0 < config.num_experts_per_tok <= min(config.num_experts, MAX_CHOSEN)
        and config.num_experts <= MAX_EXPERTS,
        f"at most {MAX_EXPERTS} experts, and 1 to {MAX_CHOSEN} of them for a token",
    )
    yield (
        config.moe_intermediate_size == config.shared_expert_intermediate_size,
        "a shared expert as wide as the others",
    )
    yield (
        config.moe_intermediate_size % 16 == config.hidden_size % 32 == 0,
        "experts that are a multiple of 16 wide, in a hidden_size that is a multiple of 32",
    )


def _drafter_needs(config: DflashConfig) -> Needs:
    yield from _stack_needs(config)
    yield (
        bool(config.sliding_window) or "sliding_attention" not in config.layers,
        "a sliding_window for its sliding layers",
    )
    yield (
        config.dflash_config.selector_top_k <= LATTICE_WIDTH,
        f"a selector_top_k of at most {LATTICE_WIDTH}",
    )
