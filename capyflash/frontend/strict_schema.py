"""A JSON schema as the grammar takes it: objects that list properties allow no others."""

from collections.abc import Callable
from typing import Any

from capyflash.frontend.schema import Schema, referenced

_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_PARTS = ("anyOf", "oneOf", "allOf")
_VALUES = ("items", "prefixItems", "additionalProperties", *_PARTS)


def closed(root: Schema) -> Schema:
    """Parts that describe one object together stay open, or each would forbid the others' keys."""
    joined = _joined(root)

    def close(schema: Schema) -> Schema:
        result = _with_inner(schema, close)
        if "properties" in schema and id(schema) not in joined:
            result.setdefault("additionalProperties", False)
        return result

    return close(root)


def rebased(schema: Schema, root: str) -> Schema:
    """With its references starting from `root`."""
    result = _with_inner(schema, lambda inner: rebased(inner, root))
    if isinstance(target := schema.get("$ref"), str) and target.startswith("#"):
        result["$ref"] = root + target[1:]
    return result


def _joined(root: Schema) -> set[int]:
    """The ids of the schemas that describe an object more than once, and of all their parts."""
    pending: list[Any] = []

    def find(schema: Schema) -> Schema:
        parts = schema.get("allOf")
        others = sum(key in schema for key in ("properties", "$ref", "anyOf", "oneOf"))
        if others + (len(parts) if isinstance(parts, list) else 0) > 1:
            pending.append(schema)
        return _with_inner(schema, find)

    find(root)
    joined: set[int] = set()
    while pending:
        schema = pending.pop()
        if isinstance(schema, list):
            pending += schema
        elif isinstance(schema, dict) and id(schema) not in joined:
            joined.add(id(schema))
            pending += [referenced(schema.get("$ref"), root), *map(schema.get, _PARTS)]
    return joined


def _with_inner(schema: Schema, change: Callable[[Schema], Schema]) -> Schema:
    """A copy in which each schema just inside has been changed."""

    def each(value: Any) -> Any:
        if isinstance(value, list):
            return [each(item) for item in value]
        return change(value) if isinstance(value, dict) else value

    result = dict(schema)
    for key, value in schema.items():
        if key in _VALUES:
            result[key] = each(value)
        elif key in _MAPS and isinstance(value, dict):
            result[key] = {name: each(item) for name, item in value.items()}
    return result
