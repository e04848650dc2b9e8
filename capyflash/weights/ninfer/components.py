"""The `components` of a directory, from a model's configs."""

import struct
from typing import Any

import msgspec

from capyflash.errors import ModelError
from capyflash.weights.architecture import Architecture, DflashConfig, StackConfig, TextConfig
from capyflash.weights.families import QWEN3_5
from capyflash.weights.huggingface.folder import mtp_config
from capyflash.weights.ninfer.directory import Component, Proposal

RESOURCE_ROLES = {
    "text": (
        "tokenizer.json",
        "tokenizer_config.json",
        "chat_template.jinja",
        "generation_config.json",
    ),
    "vision": ("preprocessor_config.json", "video_preprocessor_config.json"),
}

# The members of each config that the format keeps, in its order.
_STACK = (
    "model_type", "num_hidden_layers", "num_attention_heads", "num_key_value_heads", "head_dim",
    "intermediate_size", "max_position_embeddings", "rms_norm_eps", "layer_types",
)  # fmt: skip
_ROPE = ("rope_theta", "partial_rotary_factor", "mrope_section")
_TEXT = (
    "hidden_size", "vocab_size", "tie_word_embeddings", "linear_num_key_heads",
    "linear_key_head_dim", "linear_num_value_heads", "linear_value_head_dim",
    "linear_conv_kernel_dim", "num_experts", "num_experts_per_tok", "moe_intermediate_size",
    "shared_expert_intermediate_size",
)  # fmt: skip
_IMPLIED = {"hidden_act": "silu", "attention_bias": False, "mlp_bias": False}
_DRAFTER_CLASSES = {"dflash": "DFlashDraftModel", "dflash2": "DFlash2DraftModel"}


def describe_components(
    configs: dict[str, dict[str, Any]], proposal_rows: int | None, resources: dict[str, str]
) -> dict[str, Component]:
    """`resources` gives the object of each role that is present."""
    model = Architecture.of(configs)
    if model.text.family is not QWEN3_5:
        raise ModelError(
            "a .ninfer file holds only the Qwen3.5 family; run this model with --quantize instead"
        )
    for name, config in {"text": model.text, **model.drafters}.items():
        _check_nothing_is_lost(name, config)
    model_type = "qwen3_5_moe" if model.text.num_experts else "qwen3_5"
    kept = {"text": _text_config(model.text, model_type)}
    if model.vision:
        kept["vision"] = {"model_type": f"{model_type}_vision", **_members(model.vision)}
    if model.mtp:
        kept["mtp"] = mtp_config(kept["text"])
    kept |= {name: _drafter_config(name, drafter) for name, drafter in model.drafters.items()}
    return {
        name: Component(
            config,
            target=None if name == "text" else "text",
            resources={r: resources[r] for r in RESOURCE_ROLES.get(name, ()) if r in resources},
            proposal=Proposal("indexed", proposal_rows)
            if name == "text" and proposal_rows
            else None,
        )
        for name, config in kept.items()
    }


def _check_nothing_is_lost(component: str, config: StackConfig) -> None:
    """The format does not store these members, so a model with other values would be changed."""
    differing = [name for name, value in _IMPLIED.items() if getattr(config, name) != value]
    rope = config.rope
    if rope.rope_type != "default" or rope.rope_theta is None or rope.frequency_divisors:
        differing.append("rope_parameters")
    if differing:
        raise ModelError(
            f"a .ninfer file cannot hold the {differing[0]} of this {component} config; "
            "run the model from its folder"
        )


def _text_config(text: TextConfig, model_type: str) -> dict[str, Any]:
    config = _stack_config(text) | _members(text, *_TEXT)
    if text.num_experts:
        config.pop("intermediate_size", None)
    return config | {
        "architectures": ["Qwen3_5MoeForCausalLM" if text.num_experts else "Qwen3_5ForCausalLM"],
        "model_type": f"{model_type}_text",
        "layer_types": text.layers,
    }


def _drafter_config(component: str, drafter: DflashConfig) -> dict[str, Any]:
    block_members = () if component == "dflash2" else ("target_layer_ids", "mask_token_id")
    config = {
        "architectures": [_DRAFTER_CLASSES[component]],
        **_stack_config(drafter),
        "dflash_config": _members(drafter.dflash_config, *block_members),
        **_members(drafter, "sliding_window", "is_causal"),
    }
    if component == "dflash2" and drafter.is_causal is False:
        del config["is_causal"]  # The format implies it.
    return config


def _stack_config(config: StackConfig) -> dict[str, Any]:
    return _members(config, *_STACK) | {"rope_parameters": _members(config.rope, *_ROPE)}


def _members(config: msgspec.Struct, *names: str) -> dict[str, Any]:
    """The named members, or all, with real numbers rounded to float32. Unset ones are left out."""
    defaults = {field.name: field.default for field in msgspec.structs.fields(config)}
    members: dict[str, Any] = {}
    for name in names or defaults:
        value = getattr(config, name)
        unset_size = type(value) is int and value == defaults[name] == 0
        if isinstance(value, float):
            (members[name],) = struct.unpack("f", struct.pack("f", value))
        elif value is not None and not unset_size:
            members[name] = value
    return members
