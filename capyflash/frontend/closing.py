"""A JSON schema as the grammar takes it: objects that list properties allow no others."""

from collections.abc import Callable
from typing import Any

from capyflash.frontend.schema import Schema

_DEFINITIONS = ("$defs", "definitions")
_MAPS = ("properties", "patternProperties", *_DEFINITIONS)
_PARTS = ("anyOf", "oneOf", "allOf")
_VALUES = ("items", "prefixItems", "additionalProperties", *_PARTS)


def closed(root: Schema) -> Schema:
    """Parts that describe one object together stay open, or each would forbid the others' keys."""
    joins_definitions = False

    def close(schema: Schema, is_part: bool, definitions_are_parts: bool) -> Schema:
        nonlocal joins_definitions
        sources = sum(key in schema for key in ("properties", "$ref", *_PARTS))
        joined = is_part or sources > 1 or "allOf" in schema
        joins_definitions |= joined and "$ref" in schema

        def close_inner(key: str, inner: Schema) -> Schema:
            part = (joined and key in _PARTS) or (definitions_are_parts and key in _DEFINITIONS)
            return close(inner, part, definitions_are_parts)

        result = _with_inner(schema, close_inner)
        if "properties" in schema and not joined:
            result.setdefault("additionalProperties", False)
        return result

    result = close(root, False, False)
    return close(root, False, True) if joins_definitions else result


def rebased(schema: Schema, root: str) -> Schema:
    """With its references starting from `root`."""
    result = _with_inner(schema, lambda key, inner: rebased(inner, root))
    if isinstance(target := schema.get("$ref"), str) and target.startswith("#"):
        result["$ref"] = root + target[1:]
    return result


def _with_inner(schema: Schema, change: Callable[[str, Schema], Schema]) -> Schema:
    """A copy in which each schema just inside has been changed, by the keyword that holds it."""

    def each(key: str, value: Any) -> Any:
        if isinstance(value, list):
            return [each(key, item) for item in value]
        return change(key, value) if isinstance(value, dict) else value

    result = dict(schema)
    for key, value in schema.items():
        if key in _VALUES:
            result[key] = each(key, value)
        elif key in _MAPS and isinstance(value, dict):
            result[key] = {name: each(key, item) for name, item in value.items()}
    return result
