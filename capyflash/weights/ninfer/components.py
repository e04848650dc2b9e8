"""The `components` of a directory, from a model's configs."""

import struct
from typing import Any

import msgspec

from capyflash.errors import ModelError
from capyflash.weights.architecture import Architecture, Drafter, Text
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

_IMPLIED = {"hidden_act": "silu", "attention_bias": False, "mlp_bias": False}
_DRAFTER_CLASSES = {"dflash": "DFlashDraftModel", "dflash2": "DFlash2DraftModel"}


def describe_components(
    configs: dict[str, dict[str, Any]], proposal_rows: int | None, resources: dict[str, str]
) -> dict[str, Component]:
    """`resources` gives the object of each role that is present."""
    model = Architecture.of(configs)
    if model.text.model_type == "llama":
        raise ModelError(
            "a .ninfer file holds only the Qwen3.5 family; run this model with --quantize instead"
        )
    for name in ("text", *model.drafters):
        _check_nothing_is_lost(name, configs[name])
    family = "qwen3_5_moe" if model.text.num_experts else "qwen3_5"
    kept = {"text": _text_config(model.text, family)}
    if model.vision:
        kept["vision"] = {"model_type": f"{family}_vision", **_members(model.vision)}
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


def _check_nothing_is_lost(component: str, config: dict[str, Any]) -> None:
    """The format implies these members, so a model that differs would change without a word."""
    rope = config.get("rope_parameters") or {}
    differing = [name for name, value in _IMPLIED.items() if config.get(name, value) != value]
    if rope.get("rope_type", "default") != "default" or "rope_theta" not in rope:
        differing.append("rope_parameters")
    if differing:
        raise ModelError(
            f"a .ninfer file cannot hold the {differing[0]} of this {component} config; "
            "run the model from its folder"
        )


def _text_config(text: Text, family: str) -> dict[str, Any]:
    config = _members(text)
    del config["full_attention_interval"]
    if text.num_experts:
        config.pop("intermediate_size", None)
    return config | {
        "architectures": ["Qwen3_5MoeForCausalLM" if text.num_experts else "Qwen3_5ForCausalLM"],
        "model_type": f"{family}_text",
        "layer_types": text.layers,
    }


def _drafter_config(component: str, drafter: Drafter) -> dict[str, Any]:
    config = {"architectures": [_DRAFTER_CLASSES[component]], **_members(drafter)}
    if component == "dflash2" and drafter.is_causal is False:
        del config["is_causal"]  # implied
    return config


def _members(config: msgspec.Struct) -> dict[str, Any]:
    """Those that are set, with real numbers rounded to float32."""
    members: dict[str, Any] = {}
    for name, value in msgspec.structs.asdict(config).items():
        if isinstance(value, msgspec.Struct):
            members[name] = _members(value)
        elif isinstance(value, float):
            (members[name],) = struct.unpack("f", struct.pack("f", value))
        elif value is not None:
            members[name] = value
    return members
