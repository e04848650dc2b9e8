"""Configs spell their rotary embedding in several ways, which this turns into one."""

from typing import Any

import msgspec

from capyflash.errors import ModelError
from capyflash.weights.families import Family

_DEFAULT_THETA = 10000.0
_TRAINED = "original_max_position_embeddings"


class _Spellings(msgspec.Struct):
    max_position_embeddings: int | None = None
    original_max_position_embeddings: int | None = None
    rope_parameters: dict[str, Any] | None = None
    rope_scaling: dict[str, Any] | None = None
    rope_theta: float | None = _DEFAULT_THETA
    partial_rotary_factor: float | None = None


def with_rope_parameters(config: dict[str, Any], family: Family) -> dict[str, Any]:
    """The config with all rotary settings in `rope_parameters`, and `transformers`' defaults."""
    try:
        spelled = msgspec.convert(
            {"partial_rotary_factor": family.rotary_share, **config}, _Spellings
        )
    except msgspec.ValidationError as error:
        raise ModelError(f"config.json is not valid: {error}; download it again") from None
    rope: dict[str, Any] = {"rope_type": "default", "rope_theta": spelled.rope_theta}
    rope["partial_rotary_factor"] = spelled.partial_rotary_factor or 1.0
    for members in filter(None, (spelled.rope_parameters, spelled.rope_scaling)):
        stated = {name: value for name, value in members.items() if value is not None}
        if (kind := stated.pop("type", "mrope")) != "mrope":
            stated.setdefault("rope_type", kind)
        rope |= stated
    if family.rotary_share is None:
        del rope["partial_rotary_factor"]
    if rope["rope_type"] != "default":
        if "factor" not in rope:
            raise ModelError(f"config.json gives {rope['rope_type']!r} no factor; add one")
        rope.setdefault(_TRAINED, spelled.max_position_embeddings)
        rope[_TRAINED] = spelled.original_max_position_embeddings or rope[_TRAINED]
    old = ("rope_scaling", "rope_theta", "partial_rotary_factor")
    return {k: v for k, v in config.items() if k not in old} | {"rope_parameters": rope}
