"""A model's dimensions, checked, from its Hugging Face style config."""

import math
from typing import Annotated, Any, Literal, TypeVar

import msgspec
import torch
from msgspec.structs import replace
from torch import Tensor

from capyflash.errors import ModelError, SettingsError
from capyflash.ops import attention, delta_net
from capyflash.ops.block_draft import MAX_SELECTOR_CANDIDATES
from capyflash.ops.experts import MAX_CHOSEN, MAX_EXPERTS

Size = Annotated[int, msgspec.Meta(gt=0, le=2**24)]
Count = Annotated[int, msgspec.Meta(gt=0, le=1024)]
Positive = Annotated[float, msgspec.Meta(gt=0)]

MAX_HIDDEN_SIZE = 8192
_MODEL_TYPES = ("qwen3_5_text", "qwen3_5", "qwen3_5_moe_text", "qwen3_5_moe", "llama")


class Rope(msgspec.Struct, frozen=True):
    rope_theta: Positive
    partial_rotary_factor: Positive | None = None
    rope_type: Literal["default", "llama3", "yarn"] = "default"
    factor: Positive = 1.0
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    original_max_position_embeddings: Size = 8192
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    attention_factor: Positive | None = None
    mrope_section: list[int] | None = None
    truncate: bool = True
    mscale_all_dim: float | None = None

    def __post_init__(self) -> None:
        _need(self.truncate and not self.mscale_all_dim, "YaRN with truncation and no mscale")

    @property
    def is_yarn(self) -> bool:
        return self.rope_type == "yarn"


class StackConfig(msgspec.Struct, frozen=True, kw_only=True):
    """What a target model and a block drafter have in common."""

    model_type: str
    hidden_size: Size
    intermediate_size: Size = 0
    num_hidden_layers: Count
    num_attention_heads: Count
    num_key_value_heads: Count | None = None
    head_dim: Size | None = None
    rms_norm_eps: Positive = 1e-6
    hidden_act: Literal["silu"] = "silu"
    attention_bias: bool = False
    mlp_bias: bool = False
    layer_types: list[str] | None = None
    rope: Rope = msgspec.field(name="rope_parameters")

    def __post_init__(self) -> None:
        _need(not (self.attention_bias or self.mlp_bias), "no bias in its projections")
        _need(self.head_size in attention.HEAD_DIMS, "a head_dim of 64, 128 or 256")
        _need(self.num_attention_heads % self.kv_heads == 0, "whole groups of query heads")
        _need(
            self.hidden_size % 16 == self.intermediate_size % 16 == 0,
            "a hidden_size and intermediate_size that are multiples of 16",
        )
        _need(self.hidden_size <= MAX_HIDDEN_SIZE, f"a hidden_size of at most {MAX_HIDDEN_SIZE}")
        _need(
            self.rotary_size % 16 == 0 < self.rotary_size <= self.head_size,
            "a multiple of 16 rotary dimensions",
        )
        _need(
            bool(self.rope.partial_rotary_factor) or not self.is_qwen3_5, "a partial_rotary_factor"
        )
        _need(len(self.layers) == self.num_hidden_layers, "one of layer_types for each layer")

    @property
    def layers(self) -> list[str]:
        return self.layer_types or ["full_attention"] * self.num_hidden_layers

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def is_qwen3_5(self) -> bool:
        """Its attention has an output gate, and its norms multiply by `1 + weight`."""
        return self.model_type.startswith("qwen3_5")

    @property
    def rotary_size(self) -> int:
        return int(self.head_size * (self.rope.partial_rotary_factor or 1))

    @property
    def rotary_scale(self) -> float:
        rope = self.rope
        return (rope.attention_factor or 1 + 0.1 * math.log(rope.factor)) if rope.is_yarn else 1.0

    def frequencies(self) -> Tensor:
        """Both kinds of scaling slow the slow pairs down by `factor` and keep the fast ones."""
        rope, pairs = self.rope, torch.arange(self.rotary_size // 2).float()
        theta = rope.rope_theta
        frequencies = 1.0 / theta ** (2 * pairs / self.rotary_size)
        turns = rope.original_max_position_embeddings / (2 * math.pi)
        if rope.rope_type == "llama3":
            band = rope.high_freq_factor - rope.low_freq_factor
            kept = (turns * frequencies - rope.low_freq_factor) / band
        elif rope.is_yarn:
            fast, slow = (
                len(pairs) * math.log(turns / n, theta) for n in (rope.beta_fast, rope.beta_slow)
            )
            first, last = max(math.floor(fast), 0), min(math.ceil(slow), self.rotary_size - 1)
            kept = 1 - (pairs - first) / max(last - first, 1e-3)
        else:
            return frequencies
        kept = kept.clamp(0, 1)
        return frequencies * (kept + (1 - kept) / rope.factor)


class TextConfig(StackConfig, frozen=True, kw_only=True):
    vocab_size: Size
    max_position_embeddings: Size
    tie_word_embeddings: bool = False
    full_attention_interval: Count = 4
    linear_num_key_heads: Count = 1
    linear_num_value_heads: Count = 1
    linear_key_head_dim: int = delta_net.HEAD_DIM
    linear_value_head_dim: int = delta_net.HEAD_DIM
    linear_conv_kernel_dim: int = delta_net.TAPS
    num_experts: Count = 0
    num_experts_per_tok: Count = 0
    moe_intermediate_size: Size = 0
    shared_expert_intermediate_size: Size = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if "moe" in self.model_type or self.num_experts:
            self._check_experts()
        else:
            _need(self.intermediate_size > 0, "an intermediate_size")
        _need(
            set(self.layers) <= {"full_attention", "linear_attention"},
            "layers of full_attention or linear_attention",
        )
        _need(
            self.linear_key_head_dim == self.linear_value_head_dim == delta_net.HEAD_DIM
            and self.linear_conv_kernel_dim == delta_net.TAPS
            and self.linear_num_value_heads % self.linear_num_key_heads == 0,
            "whole groups of DeltaNet heads of size 128, with a convolution of 4",
        )

    def _check_experts(self) -> None:
        _need(
            0 < self.num_experts_per_tok <= min(self.num_experts, MAX_CHOSEN)
            and self.num_experts <= MAX_EXPERTS,
            f"at most {MAX_EXPERTS} experts, and 1 to {MAX_CHOSEN} of them for a token",
        )
        _need(
            0 < self.moe_intermediate_size == self.shared_expert_intermediate_size,
            "a shared expert as wide as the others",
        )
        _need(
            self.moe_intermediate_size % 16 == self.hidden_size % 32 == 0,
            "experts that are a multiple of 16 wide, in a hidden_size that is a multiple of 32",
        )

    @property
    def layers(self) -> list[str]:
        if self.layer_types or not self.is_qwen3_5:
            return super().layers
        return [
            "linear_attention" if (i + 1) % self.full_attention_interval else "full_attention"
            for i in range(self.num_hidden_layers)
        ]


class BlockSettings(msgspec.Struct, frozen=True):
    target_layer_ids: Annotated[list[int], msgspec.Meta(min_length=1)]
    mask_token_id: int
    conv_kernel_size: Count = 2
    conv_group_size: Count = 16
    selector_rank: Count = 256
    selector_top_k: Annotated[int, msgspec.Meta(gt=0, le=MAX_SELECTOR_CANDIDATES)] = 16


class DflashConfig(StackConfig, frozen=True, kw_only=True):
    dflash_config: BlockSettings
    sliding_window: Size | None = None
    is_causal: bool | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        _need(self.intermediate_size > 0, "an intermediate_size")
        kinds = {"full_attention", *(["sliding_attention"] if self.sliding_window else [])}
        _need(set(self.layers) <= kinds, "full layers, or sliding ones with a sliding_window")


def text_config(raw: dict[str, Any], yarn_factor: float = 1.0) -> TextConfig:
    if raw.get("model_type") not in _MODEL_TYPES:
        raise ModelError(
            f"the architecture {raw.get('model_type')!r} is not supported; "
            "use a Qwen3.5, Qwen3.6, Qwen3.8 or Llama model"
        )
    config = _convert(raw, TextConfig, "the model")
    if yarn_factor == 1:
        return config
    if config.rope.factor != 1:
        raise SettingsError("the model scales its positions already; drop --rope-yarn-factor")
    trained = config.max_position_embeddings
    rope = replace(
        config.rope, rope_type="yarn", factor=yarn_factor, original_max_position_embeddings=trained
    )
    return replace(config, rope=rope, max_position_embeddings=int(yarn_factor * trained))


def dflash_config(raw: dict[str, Any], target: TextConfig) -> DflashConfig:
    config = _convert({"hidden_size": target.hidden_size, **raw}, DflashConfig, "the drafter")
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


_Config = TypeVar("_Config", bound=StackConfig)


def _convert(raw: dict[str, Any], kind: type[_Config], owner: str) -> _Config:
    try:
        return msgspec.convert(raw, kind)
    except msgspec.ValidationError as error:
        raise ModelError(
            f"the config of {owner} is not supported: {error}; use another model"
        ) from None


def _need(condition: bool, what: str) -> None:
    if not condition:
        raise ValueError(f"capyflash needs {what}")
