"""What a tool's JSON schema says about the raw text of a parameter."""

import ast
import json
import re
import warnings
from collections.abc import Iterator
from itertools import islice
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

_MAX_BRANCHES = 1000
_MAX_LITERAL_LENGTH = 65536
_TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_CHOICES = ("$ref", "anyOf", "oneOf")
_REMARKS = {"title", "description", "default", "examples", "deprecated", "$defs", "definitions"}

CLASH = "x-clash"
"""In a branch, names a keyword that two of its parts give differently. Only one of them is kept."""
SPELLINGS = {
    "integer": "-?[0-9]+",
    "number": r"-?[0-9]+(\.[0-9]+)?([eE][-+]?[0-9]+)?",
    "boolean": "(?i:true|false)",
    "null": "(?i:null)|None",
    "array": r"\[(?s:.*)\]",
    "object": r"\{(?s:.*)\}",
}
"""Where a parameter may be a string, only these are taken for another type."""


def parameter_types(root: Schema) -> dict[str, frozenset[str]]:
    """The JSON types that each parameter may have; none where the schema does not say."""
    types: dict[str, frozenset[str]] = {}
    for branch in branches(root, root):
        properties = branch.get("properties")
        for name, schema in properties.items() if isinstance(properties, dict) else ():
            named = {option["type"] for option in value_branches(schema, root) if "type" in option}
            types[name] = types.get(name, frozenset()) | named
    return types


def branches(schema: Any, root: Schema) -> list[Schema]:
    """The schema's alternatives, with references followed and at most one type in each."""
    visited = islice(_visit(schema, root, depth=0), _MAX_BRANCHES)
    return [branch for branch in visited if branch is not None]


def value_branches(schema: Any, root: Schema) -> Iterator[Schema]:
    """Those of a parameter. One that has limits but no type is split into all the types."""
    for branch in branches(schema, root):
        if "type" in branch or branch.keys() <= _REMARKS:
            yield branch
        else:
            yield from (branch | {"type": name} for name in _TYPE_NAMES.values())


def _visit(schema: Any, root: Schema, depth: int) -> Iterator[Schema | None]:
    """Yields at every step, if only None, so that the caller's limit bounds the work."""
    yield None
    if schema is True:
        yield {}
    if not isinstance(schema, dict) or depth > 32:
        return
    for key in (*_CHOICES, "allOf"):
        if key in schema:
            options = [referenced(schema[key], root)] if key == "$ref" else schema[key]
            options = options if isinstance(options, list) else []
            shared = {k: v for k, v in schema.items() if k != key}
            if key == "allOf" and len(options) > 1:
                options, shared[key] = options[:1], options[1:]
            for option in options:
                if isinstance(option, dict) or option is True:
                    joined = shared if option is True else _both(shared, option)
                    yield from _visit(joined, root, depth + 1)
            return
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    declared = schema.get("type")
    if isinstance(values, list):
        for name in dict.fromkeys(_TYPE_NAMES.get(type(value)) for value in values):
            of_type = [value for value in values if _TYPE_NAMES.get(type(value)) == name]
            yield schema | {"type": name, "enum": of_type}
    elif isinstance(declared, str | list):
        names = [declared] if isinstance(declared, str) else declared
        yield from (schema | {"type": name} for name in names if isinstance(name, str))
    else:
        yield {key: value for key, value in schema.items() if key != "type"}


def _both(first: Schema, second: Schema) -> Schema:
    """One schema for the values that fit both."""
    joined, later = first | second, []
    for key in first.keys() & second.keys() - _REMARKS:
        a, b = first[key], second[key]
        if a == b:
            continue
        if key == "properties" and isinstance(a, dict) and isinstance(b, dict):
            joined[key] = a | b | {n: {"allOf": [a[n], b[n]]} for n in a if a[n] != b.get(n, a[n])}
        elif key in ("required", "allOf") and isinstance(a, list) and isinstance(b, list):
            joined[key] = a + b
        elif key in _CHOICES:
            later.append({key: a})
        else:
            joined[CLASH] = key
    for part in (first, second):
        limits_others = part.get("additionalProperties", True) is not True
        if limits_others and _names(joined) - _names(part):
            joined[CLASH] = "additionalProperties"
    if later and isinstance(parts := joined.get("allOf", []), list):
        joined["allOf"] = parts + later
    return joined


def _names(schema: Schema) -> set[str]:
    properties = schema.get("properties")
    return set(properties) if isinstance(properties, dict) else set()


def referenced(pointer: Any, root: Schema) -> Any:
    if not isinstance(pointer, str) or not pointer.startswith("#"):
        return None
    target: Any = root
    for step in pointer.split("/")[1:]:
        key = unquote(step).replace("~1", "/").replace("~0", "~")
        target = target.get(key) if isinstance(target, dict) else None
    return target


def typed_json(text: str, types: frozenset[str]) -> str:
    """A parameter's text as JSON. Text that fits no type stays a string, for the tool to judge."""
    as_string = json.dumps(text, ensure_ascii=False)
    others = (SPELLINGS[name] for name in types & SPELLINGS.keys())
    if "string" in types and not any(re.fullmatch(spelling, text) for spelling in others):
        return as_string
    try:
        value = _literal(text.strip())
        if isinstance(value, float) and value.is_integer() and types == {"integer"}:
            value = int(value)
        as_value = json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
        as_value.encode()
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return as_string
    name = _TYPE_NAMES.get(type(value), "array")
    if name == "string":
        return as_string
    fits = name in types or (name == "integer" and "number" in types)
    return as_value if fits or not types else as_string


def _literal(text: str) -> Any:
    """JSON, or the Python spelling that Qwen3.5's template teaches the model."""
    try:
        return json.loads(text.lower() if text.isalpha() else text, strict=False)
    except ValueError:
        if len(text) > _MAX_LITERAL_LENGTH:
            raise
        with warnings.catch_warnings(action="ignore"):
            return ast.literal_eval(text)
