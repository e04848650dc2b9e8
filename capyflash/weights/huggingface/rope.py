"""The several ways in which a config gives its rotary embedding, made one."""

from typing import Any

import msgspec

from capyflash.errors import ModelError

_DEFAULT_THETA = 10000.0
_QWEN3_5_ROTARY_SHARE = 0.25


class _Spellings(msgspec.Struct):
    model_type: str = ""
    max_position_embeddings: Any = None
    rope_parameters: dict[str, Any] | None = None
    rope_scaling: dict[str, Any] | None = None
    rope_theta: Any = None
    partial_rotary_factor: Any = None


def with_rope_parameters(config: dict[str, Any]) -> dict[str, Any]:
    """All of it in `rope_parameters`, with the defaults of `transformers`."""
    try:
        given = msgspec.convert(config, _Spellings)
    except msgspec.ValidationError as error:
        raise ModelError(f"config.json is not valid: {error}; download it again") from None
    rope = {"rope_type": "default", "rope_theta": given.rope_theta or _DEFAULT_THETA}
    if given.partial_rotary_factor or given.model_type.startswith("qwen3_5"):
        rope["partial_rotary_factor"] = given.partial_rotary_factor or _QWEN3_5_ROTARY_SHARE
    for members in filter(None, (given.rope_parameters, given.rope_scaling)):
        stated = {name: value for name, value in members.items() if value is not None}
        if (kind := stated.pop("type", "mrope")) != "mrope":
            stated.setdefault("rope_type", kind)
        rope |= stated
    if rope["rope_type"] != "default":
        rope.setdefault("original_max_position_embeddings", given.max_position_embeddings)
    old = ("rope_scaling", "rope_theta", "partial_rotary_factor")
    return {k: v for k, v in config.items() if k not in old} | {"rope_parameters": rope}
