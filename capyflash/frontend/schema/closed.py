"""Closes the objects of a schema: one that lists its properties then allows no others."""

from collections.abc import Callable
from typing import Any

from capyflash.frontend.schema.dialects import References, Schema

_MAPS = ("properties", "patternProperties", "$defs")
_PARTS = ("anyOf", "oneOf", "allOf")
INNER_SCHEMAS = ("items", "prefixItems", "additionalProperties", *_PARTS)


def closed(root: Schema) -> Schema:
    """Parts that describe one object together stay open, or each would forbid the others' keys."""
    combined = _combined(root)

    def close(schema: Schema) -> Schema:
        result = _with_inner(schema, close)
        if "properties" in schema and id(schema) not in combined:
            result.setdefault("additionalProperties", False)
        return result

    return close(root)


def _combined(root: Schema) -> set[int]:
    """The ids of the schemas that describe an object more than once, and of all their parts."""
    pending: list[Any] = []

    def find(schema: Schema) -> Schema:
        parts = schema.get("allOf")
        others = sum(key in schema for key in ("properties", "$ref", "anyOf", "oneOf"))
        if others + (len(parts) if isinstance(parts, list) else 0) > 1:
            pending.append(schema)
        return _with_inner(schema, find)

    find(root)
    references = References(root)
    combined: set[int] = set()
    while pending:
        schema = pending.pop()
        if isinstance(schema, list):
            pending += schema
        elif isinstance(schema, dict) and id(schema) not in combined:
            combined.add(id(schema))
            pending += [references.target(schema.get("$ref")), *map(schema.get, _PARTS)]
    return combined


def _with_inner(schema: Schema, change: Callable[[Schema], Schema]) -> Schema:
    """A copy in which each schema just inside has been changed."""

    def each(value: Any) -> Any:
        if isinstance(value, list):
            return [each(item) for item in value]
        return change(value) if isinstance(value, dict) else value

    result = dict(schema)
    for key, value in schema.items():
        if key in INNER_SCHEMAS:
            result[key] = each(value)
        elif key in _MAPS and isinstance(value, dict):
            result[key] = {name: each(item) for name, item in value.items()}
    return result
