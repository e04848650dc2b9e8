"""The types of a tool's arguments. The model writes each value as bare text, which has none."""

import ast
import json
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

from capyflash.frontend.schema.dialects import TYPE_NAMES, References, Schema, modernised

SPELLINGS = {
    "integer": "-?[0-9]+",
    "number": r"-?[0-9]+(\.[0-9]+)?([eE][-+]?[0-9]+)?",
    "boolean": "(?i:true|false)",
    "null": "(?i:null)|None",
    "array": r"\[(?s:.*)\]",
    "object": r"\{(?s:.*)\}",
}
"""Where a parameter may be a string, only these are taken for another type."""

_ANY_SPELLING = re.compile("|".join(SPELLINGS.values()))
_MAX_PYTHON_LITERAL_LENGTH = 65536
_ALL_TYPES = frozenset(TYPE_NAMES.values())
# The extra member survives a union of types, but not an intersection with real ones.
_UNLIMITED = _ALL_TYPES | {"any"}
_LIMITED_TYPES = {
    **dict.fromkeys(("minLength", "maxLength", "pattern", "format"), "string"),
    **dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"), "number"),
    **dict.fromkeys(("items", "prefixItems", "minItems", "maxItems"), "array"),
    **dict.fromkeys(("properties", "additionalProperties", "minProperties"), "object"),
    "multipleOf": "number",
}


@dataclass(frozen=True)
class ValueType:
    names: frozenset[str] = frozenset()
    """The JSON types that the value may have; none if the schema allows anything."""
    lookalikes: frozenset[str] = frozenset()
    """Strings that the schema lists and that are spelled like another type, such as "None"."""

    def admits(self, value: Any) -> bool:
        return not self.names or TYPE_NAMES[type(value)] in self.names

    def must_be_string(self, length: int) -> bool:
        """Whether any text of at least that length is a string."""
        return self.names == {"string"} or (
            self.names == {"string", "null"} and length > len("null")
        )

    def to_json(self, text: str) -> str:
        """Text that fits no type stays a string, for the tool to judge."""
        as_string = json.dumps(text, ensure_ascii=False)
        others = (SPELLINGS[name] for name in self.names & SPELLINGS.keys())
        if "string" in self.names and (
            text in self.lookalikes or not any(re.fullmatch(other, text) for other in others)
        ):
            return as_string
        # Python would read 1,000 as a tuple, and 0x1F or 12 # apples as a number.
        if not (self.names or _ANY_SPELLING.fullmatch(text.strip())):
            return as_string
        try:
            value = parse_value(text.strip())
        except ValueError:
            return as_string
        if isinstance(value, float) and value.is_integer() and not self.admits(value):
            value = int(value)
        if isinstance(value, str) or not self.admits(value):
            return as_string
        return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


UNTYPED, STRING = ValueType(), ValueType(frozenset({"string"}))


@dataclass(frozen=True)
class Signature:
    parameters: Mapping[str, ValueType] = field(default_factory=dict)
    others: ValueType = UNTYPED
    """The type of a parameter that the schema does not name."""
    enforced: bool = False
    """A grammar holds the model to the schema, so the call's markup needs no repair."""

    def type_of(self, key: str) -> ValueType:
        return self.parameters.get(key, self.others)


def read_signature(root: Schema, enforced: bool = False) -> Signature:
    """Never refuses a schema. A parameter that several branches declare may have any one's type."""
    references = References(root)
    declarations: dict[str, list[Any]] = {}
    others: list[Any] = []
    pending, seen = [root], set()
    while pending:
        schema = modernised(pending.pop()) or {}
        for name, declaration in _members(schema.get("properties")).items():
            declarations.setdefault(name, []).append(declaration)
        others += [
            schema.get("additionalProperties"),
            *_members(schema.get("patternProperties")).values(),
        ]
        pending += [part for key in ("allOf", "anyOf", "oneOf") for part in _items(schema.get(key))]
        pending += [schema[key] for key in ("then", "else") if key in schema]
        pending += _members(schema.get("dependentSchemas")).values()
        if id(target := references.target(schema.get("$ref"))) not in seen:
            seen.add(id(target))
            pending.append(target)
    finder = _TypeFinder(references)
    types = {name: finder.of_any(schemas) for name, schemas in declarations.items()}
    return Signature(types, finder.of_any(others), enforced)


class _TypeFinder:
    """Works on sets of types rather than on branches, so its time is linear in the schema."""

    def __init__(self, references: References) -> None:
        self._references = references
        self._of_target: dict[int, ValueType] = {}

    def of_any(self, schemas: list[Any]) -> ValueType:
        typed = []
        for schema in schemas:
            found = self._find(schema)
            limited = {_LIMITED_TYPES.get(keyword) for keyword in _members(schema)} - {None}
            if found.names == _ALL_TYPES and limited == {"string"}:
                typed.append(STRING)  # Its author left out the type, but surely meant this one.
            elif "any" not in found.names:
                typed.append(found)
        return _either(typed)

    def _find(self, raw: Any) -> ValueType:
        if (schema := modernised(raw)) is None:
            return ValueType()
        limits = []
        declared = _ALL_TYPES.intersection(written := schema.get("type", ()))
        # Beside a name that we do not know, as in `Address | None`, null is not the only type.
        if declared - {"null"} or set(written) == {"null"}:
            limits.append(ValueType(_with_integer(declared)))
        if values := _items(schema.get("enum")):
            names = frozenset(TYPE_NAMES.get(type(value), "array") for value in values)
            strings = (value for value in values if isinstance(value, str))
            lookalikes = frozenset(filter(_ANY_SPELLING.fullmatch, strings))
            limits.append(ValueType(_with_integer(names), lookalikes))
        if "$ref" in schema:
            limits.append(self._follow(self._references.target(schema["$ref"])))
        limits += map(self._find, _items(schema.get("allOf")))
        for options in filter(None, map(_items, map(schema.get, ("anyOf", "oneOf")))):
            limits.append(_either([self._find(option) for option in options]))
        anything = _ALL_TYPES if schema.keys() & _LIMITED_TYPES else _UNLIMITED
        return reduce(_both, limits) if limits else ValueType(anything)

    def _follow(self, target: Any) -> ValueType:
        if id(target) not in self._of_target:
            self._of_target[id(target)] = ValueType()  # A loop of references adds no type.
            self._of_target[id(target)] = self._find(target)
        return self._of_target[id(target)]


def _with_integer(names: frozenset[str]) -> frozenset[str]:
    """A number such as 2.0 may be written as 2."""
    return names | {"integer"} if "number" in names else names


def _either(types: list[ValueType]) -> ValueType:
    names, lookalikes = (t.names for t in types), (t.lookalikes for t in types)
    return ValueType(frozenset().union(*names), frozenset().union(*lookalikes))


def _both(first: ValueType, second: ValueType) -> ValueType:
    """Where the two contradict each other, the first is believed."""
    return ValueType(
        first.names & second.names or first.names, first.lookalikes | second.lookalikes
    )


def _members(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _items(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else []


class _JsonWords(ast.NodeTransformer):
    """Models mix JSON's true, false and null into Python literals."""

    def visit_Name(self, node: ast.Name) -> ast.expr:
        words = {"true": True, "false": False, "null": None}
        return ast.Constant(words[node.id]) if node.id in words else node


def parse_value(text: str) -> Any:
    """JSON, or the Python spelling that Qwen3.5's template teaches. Raises `ValueError`."""
    try:
        try:
            value = json.loads(text.lower() if text.isalpha() else text, strict=False)
        except ValueError:
            if len(text) > _MAX_PYTHON_LITERAL_LENGTH:
                raise
            with warnings.catch_warnings(action="ignore"):
                value = ast.literal_eval(_JsonWords().visit(ast.parse(text.strip(), mode="eval")))
        # The round trip refuses what JSON cannot carry: sets, infinities and lone surrogates.
        return json.loads(json.dumps(value, ensure_ascii=False, allow_nan=False).encode())
    except (TypeError, SyntaxError, RecursionError, MemoryError):
        raise ValueError("neither JSON nor a Python literal") from None
