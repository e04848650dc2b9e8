"""The members of each component's config that a `.ninfer` file keeps, checked.

They give the shape of every parameter. Whether a model can run is for `capyflash.model` to say.
"""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self, TypeVar

import msgspec

from capyflash.errors import ModelError

Size = Annotated[int, msgspec.Meta(gt=0, le=2**24)]
Count = Annotated[int, msgspec.Meta(gt=0, le=512)]
Real = Annotated[float, msgspec.Meta(gt=0, lt=1e38)]

DRAFTER_COMPONENTS = ("dflash", "dflash2")

T = TypeVar("T")


class Rope(msgspec.Struct, frozen=True):
    rope_theta: Real | None = None
    partial_rotary_factor: Real | None = None
    mrope_section: list[int] | None = None


class Stack(msgspec.Struct, frozen=True, kw_only=True):
    """What a language model and a block drafter have in common."""

    model_type: str
    num_hidden_layers: Count
    num_attention_heads: Count
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    intermediate_size: Size | None = None
    max_position_embeddings: Size
    rms_norm_eps: Real = 1e-6
    layer_types: list[str] | None = None
    rope_parameters: Rope | None = None

    def __post_init__(self) -> None:
        if self.layer_types is not None and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError("layer_types must have one entry for each layer")


class Text(Stack, frozen=True, kw_only=True):
    model_type: Literal["qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text", "llama"]
    hidden_size: Size
    vocab_size: Size
    tie_word_embeddings: bool = False
    full_attention_interval: Count = 4
    linear_num_key_heads: Count = 1
    linear_key_head_dim: Count = 128
    linear_num_value_heads: Count = 1
    linear_value_head_dim: Count = 128
    linear_conv_kernel_dim: Count = 4
    num_experts: Count | None = None
    num_experts_per_tok: Count | None = None
    moe_intermediate_size: Size | None = None
    shared_expert_intermediate_size: Size | None = None

    @property
    def layers(self) -> list[str]:
        interval = 1 if self.model_type == "llama" else self.full_attention_interval
        return self.layer_types or [
            "linear_attention" if (index + 1) % interval else "full_attention"
            for index in range(self.num_hidden_layers)
        ]


class Vision(msgspec.Struct, frozen=True):
    depth: Count
    hidden_size: Size
    intermediate_size: Size
    num_heads: Count
    patch_size: Count
    temporal_patch_size: Count
    spatial_merge_size: Count
    num_position_embeddings: Size


class Block(msgspec.Struct, frozen=True):
    target_layer_ids: Annotated[list[int], msgspec.Meta(min_length=1)]
    mask_token_id: int
    conv_kernel_size: Count | None = None
    conv_group_size: Size | None = None
    selector_rank: Size | None = None
    selector_top_k: Count | None = None


class Drafter(Stack, frozen=True, kw_only=True):
    dflash_config: Block
    sliding_window: Size | None = None
    is_causal: bool | None = None


@dataclass(frozen=True)
class Architecture:
    text: Text
    mtp: bool
    vision: Vision | None
    drafters: dict[str, Drafter]

    @classmethod
    def of(cls, configs: dict[str, dict[str, Any]]) -> Self:
        def read(component: str, kind: type[T]) -> T:
            try:
                return msgspec.convert(configs[component], kind)
            except msgspec.ValidationError as error:
                raise ModelError(
                    f"the {component} config is not supported: {error}; "
                    "use a Qwen3.5, Qwen3.6, Qwen3.8 or Llama model"
                ) from None

        return cls(
            read("text", Text),
            "mtp" in configs,
            read("vision", Vision) if "vision" in configs else None,
            {name: read(name, Drafter) for name in DRAFTER_COMPONENTS if name in configs},
        )

    @property
    def drafting(self) -> list[str]:
        """The components that draft tokens."""
        return [*(["mtp"] if self.mtp else []), *self.drafters]
