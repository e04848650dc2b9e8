"""A model's dimensions, parsed from the Hugging Face style config of each component.

They give the shape of every parameter, so a model that cannot run can still be inspected.
`capyflash.model.config` checks them against what the kernels can do.
"""

from dataclasses import dataclass
from typing import Annotated, Any, Self, TypeVar

import msgspec

from capyflash.errors import ModelError
from capyflash.weights.families import DFLASH, Family, family_of

Size = Annotated[int, msgspec.Meta(gt=0, le=2**24)]
Count = Annotated[int, msgspec.Meta(gt=0, le=1024)]
Real = Annotated[float, msgspec.Meta(gt=0, lt=1e38)]

DRAFTER_COMPONENTS = ("dflash", "dflash2")

T = TypeVar("T")


class Rope(msgspec.Struct, frozen=True):
    rope_theta: Real | None = None
    partial_rotary_factor: Real | None = None
    mrope_section: list[int] | None = None
    rope_type: str = "default"
    factor: Real = 1.0
    low_freq_factor: Real = 1.0
    high_freq_factor: Real = 4.0
    original_max_position_embeddings: Size = 8192
    beta_fast: Real = 32.0
    beta_slow: Real = 1.0
    attention_factor: Real | None = None
    truncate: bool = True
    mscale_all_dim: float | None = None
    frequency_divisors: list[Real] | None = None
    """One for each rotary pair. A GGUF file stores Llama 3's scaling in this form."""


class StackConfig(msgspec.Struct, frozen=True, kw_only=True):
    """What a language model and a block drafter have in common. A size of 0 was not stated."""

    model_type: str
    hidden_size: Size
    intermediate_size: Size = 0
    num_hidden_layers: Count
    num_attention_heads: Count
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    rms_norm_eps: Real = 1e-6
    hidden_act: str = "silu"
    attention_bias: bool = False
    mlp_bias: bool = False
    layer_types: list[str] | None = None
    rope: Rope = msgspec.field(name="rope_parameters", default=Rope())

    def __post_init__(self) -> None:
        if self.layer_types and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError("layer_types must have one entry for each layer")

    @property
    def family(self) -> Family:
        return family_of(self.model_type)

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
    def rotary_size(self) -> int:
        return int(self.head_size * (self.rope.partial_rotary_factor or 1))

    def _require(self, *sizes: str) -> None:
        for size in sizes:
            if not getattr(self, size):
                raise ValueError(f"it has no {size}")


class TextConfig(StackConfig, frozen=True, kw_only=True):
    vocab_size: Size
    max_position_embeddings: Size
    tie_word_embeddings: bool = False
    use_sliding_window: bool = False
    full_attention_interval: Count = 4
    linear_num_key_heads: Count = 1
    linear_key_head_dim: Count = 128
    linear_num_value_heads: Count = 1
    linear_value_head_dim: Count = 128
    linear_conv_kernel_dim: Count = 4
    num_experts: Count = 0
    num_experts_per_tok: Count = 0
    moe_intermediate_size: Size = 0
    shared_expert_intermediate_size: Size = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.num_experts:
            self._require("moe_intermediate_size", "shared_expert_intermediate_size")
        else:
            self._require("intermediate_size")

    @property
    def layers(self) -> list[str]:
        if self.layer_types or "linear_attention" not in self.family.layer_kinds:
            return super().layers
        return [
            "linear_attention" if (index + 1) % self.full_attention_interval else "full_attention"
            for index in range(self.num_hidden_layers)
        ]


class BlockSettings(msgspec.Struct, frozen=True):
    """Only DFlash2 has the convolutions and the selector."""

    target_layer_ids: Annotated[list[int], msgspec.Meta(min_length=1)]
    mask_token_id: int
    conv_kernel_size: Count = 2
    conv_group_size: Count = 16
    selector_rank: Count = 256
    selector_top_k: Count = 16


class DflashConfig(StackConfig, frozen=True, kw_only=True):
    dflash_config: BlockSettings
    max_position_embeddings: Size | None = None
    sliding_window: Size | None = None
    is_causal: bool | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require("intermediate_size")

    @property
    def family(self) -> Family:
        return DFLASH


class Vision(msgspec.Struct, frozen=True):
    depth: Count
    hidden_size: Size
    intermediate_size: Size
    num_heads: Count
    patch_size: Count
    temporal_patch_size: Count
    spatial_merge_size: Count
    num_position_embeddings: Size


@dataclass(frozen=True)
class Architecture:
    """Every component of a model."""

    text: TextConfig
    mtp: bool
    vision: Vision | None
    drafters: dict[str, DflashConfig]

    @classmethod
    def of(cls, configs: dict[str, dict[str, Any]]) -> Self:
        text = parse_text(configs["text"])
        vision = _parse(configs["vision"], Vision, "vision") if "vision" in configs else None
        drafters = {n: parse_drafter(configs[n], text) for n in DRAFTER_COMPONENTS if n in configs}
        return cls(text, "mtp" in configs, vision, drafters)

    @property
    def drafting(self) -> list[str]:
        """The components that draft tokens."""
        return [*(["mtp"] if self.mtp else []), *self.drafters]


def parse_text(config: dict[str, Any]) -> TextConfig:
    family_of(config.get("model_type"))  # An unknown family explains any other fault best.
    return _parse(config, TextConfig, "model")


def parse_drafter(config: dict[str, Any], target: TextConfig) -> DflashConfig:
    """A `.ninfer` file leaves out the drafter's width, since it is the target's."""
    return _parse({"hidden_size": target.hidden_size, **config}, DflashConfig, "drafter")


def _parse(config: dict[str, Any], schema: type[T], component: str) -> T:
    try:
        return msgspec.convert(config, schema)
    except msgspec.ValidationError as error:
        raise ModelError(
            f"the {component} config is not supported: {error}; use another model"
        ) from None
