"""The several ways in which a config gives its rotary embedding, made one."""

from typing import Any

import msgspec

from capyflash.errors import ModelError

_DEFAULT_THETA = 10000.0
_QWEN3_5_ROTARY_SHARE = 0.25
_TRAINED = "original_max_position_embeddings"


class _Spellings(msgspec.Struct):
    model_type: str = ""
    max_position_embeddings: int | None = None
    original_max_position_embeddings: int | None = None
    rope_parameters: dict[str, Any] | None = None
    rope_scaling: dict[str, Any] | None = None
    rope_theta: float | None = _DEFAULT_THETA
    partial_rotary_factor: float | None = _QWEN3_5_ROTARY_SHARE


def with_rope_parameters(config: dict[str, Any]) -> dict[str, Any]:
    """All of it in `rope_parameters`, with the defaults of `transformers`."""
    try:
        given = msgspec.convert(config, _Spellings)
    except msgspec.ValidationError as error:
        raise ModelError(f"config.json is not valid: {error}; download it again") from None
    rope: dict[str, Any] = {"rope_type": "default", "rope_theta": given.rope_theta}
    rope["partial_rotary_factor"] = given.partial_rotary_factor or 1.0
    for members in filter(None, (given.rope_parameters, given.rope_scaling)):
        stated = {name: value for name, value in members.items() if value is not None}
        if (kind := stated.pop("type", "mrope")) != "mrope":
            stated.setdefault("rope_type", kind)
        rope |= stated
    if not given.model_type.startswith("qwen3_5"):  # The others rotate whole heads regardless.
        del rope["partial_rotary_factor"]
    if rope["rope_type"] != "default":
        if "factor" not in rope:
            raise ModelError(f"config.json gives {rope['rope_type']!r} no factor; add one")
        rope.setdefault(_TRAINED, given.max_position_embeddings)
        rope[_TRAINED] = given.original_max_position_embeddings or rope[_TRAINED]
    old = ("rope_scaling", "rope_theta", "partial_rotary_factor")
    return {k: v for k, v in config.items() if k not in old} | {"rope_parameters": rope}
