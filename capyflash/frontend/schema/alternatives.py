"""A schema in normal form as a flat list of alternatives, for the grammars that we write."""

from itertools import product
from math import prod
from typing import Any

from capyflash.frontend.schema.dialects import Schema
from capyflash.frontend.schema.normal_form import DEFINITIONS, NormalForm, unsupported

_MAX_ALTERNATIVES = 10_000

Alternative = tuple[Schema, ...]
"""A value must meet the limits of each of these, leaving aside their branches and references."""


def alternatives(schema: Any, type_name: str, form: NormalForm) -> list[Alternative]:
    """All the ways in which a value of one type can fit the schema."""
    of_definition: dict[str, list[Alternative]] = {}

    def expand(schema: Any) -> list[Alternative]:
        if schema is False or type_name not in schema.get("type", [type_name]):
            return []
        factors: list[list[Alternative]] = [[(schema,)], *map(expand, schema.get("allOf", ()))]
        for key in ("anyOf", "oneOf"):
            if key in schema:
                factors.append([found for option in schema[key] for found in expand(option)])
        if "$ref" in schema:
            factors.append(follow(schema["$ref"].removeprefix(DEFINITIONS)))
        if prod(map(len, factors)) > _MAX_ALTERNATIVES:
            raise unsupported(f"a schema with over {_MAX_ALTERNATIVES} alternatives")
        merged = ({id(p): p for parts in choice for p in parts} for choice in product(*factors))
        return [tuple(parts.values()) for parts in merged]

    def follow(name: str) -> list[Alternative]:
        if name not in of_definition:
            of_definition[name] = []  # A loop of references adds no alternative.
            of_definition[name] = expand(form.definitions[name])
        return of_definition[name]

    return expand(schema)
