"""Schemas as people and generators really write them: old drafts, OpenAPI, and near misses."""

import re
from functools import cached_property
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

TYPE_NAMES: dict[type, str] = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_SYNONYMS = {
    **dict.fromkeys(("str", "text", "date", "datetime", "uuid", "path"), "string"),
    **dict.fromkeys(("int", "uint", "long"), "integer"),
    **dict.fromkeys(("float", "double"), "number"),
    **dict.fromkeys(("list", "tuple", "set"), "array"),
    **dict.fromkeys(("dict", "map", "record"), "object"),
    "bool": "boolean",
    "none": "null",
}


def modernised(schema: Any) -> Schema | None:
    """The top level of a schema in today's spelling, with `type` as a list. None fits no value."""
    if isinstance(schema, str):  # The name of a type stands where its schema should.
        schema = {"type": schema}
    if not isinstance(schema, dict):
        return None if schema is False else {}
    if schema.get("not") in ({}, True):
        return None
    if schema.get("nullable") is True:
        return {"anyOf": [schema | {"nullable": False}, {"type": "null"}]}
    modern = {key: value for key, value in schema.items() if value is not None}
    if modern.get("properties") == []:  # PHP and Lua write an empty object so.
        modern["properties"] = {}
    if "const" in schema:
        modern["enum"] = [schema["const"]]
    if "type" in modern:
        modern["type"] = _type_names(modern["type"])
        if not modern["type"] or "any" in modern["type"]:
            del modern["type"]
    if isinstance(modern.get("items"), list):
        modern["prefixItems"], modern["items"] = modern["items"], modern.get("additionalItems", {})
    for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(modern.get(exclusive), bool) and modern.pop(exclusive) and bound in modern:
            modern[exclusive] = modern.pop(bound)
    return modern


def _type_names(declared: Any) -> list[str]:
    """Also from such as `STRING`, `int64`, `List[str]`, `string[]` and `Optional[str]`."""
    names = []
    for entry in declared if isinstance(declared, list) else [declared]:
        spelled = str(entry)[:100].lower()
        if union := re.fullmatch(r"(optional|union)\[(.+)\]", spelled):
            spelled = union[2] + ("|none" if union[1] == "optional" else "")
        for word in re.split("[|,]", re.sub(r"\[.+\]", "", spelled)):
            name = "array" if word.strip().endswith("[]") else word.strip().rstrip("0123456789")
            names.append(_SYNONYMS.get(name, name))
    return names


class References:
    """Finds what a `$ref` points at, within one document."""

    def __init__(self, root: Schema) -> None:
        self._root = root

    def target(self, reference: Any) -> Any:
        """None if there is nothing there."""
        if not isinstance(reference, str):
            return None
        document, _, fragment = reference.partition("#")
        if fragment and not fragment.startswith("/"):
            return self._named.get(f"#{fragment}")
        target = self._named.get(document) if document else self._root
        for step in unquote(fragment).split("/")[1:]:
            key = step.replace("~1", "/").replace("~0", "~")
            if isinstance(target, list):
                target = {str(index): item for index, item in enumerate(target)}
            target = target.get(key) if isinstance(target, dict) else None
        if target is None:
            # A schema that was pasted into another keeps its definitions, but not its root.
            return self._named.get(f"definition {unquote(reference).rpartition('/')[2]}")
        return target

    @cached_property
    def _named(self) -> dict[str, Any]:
        """Every schema that has an id, an anchor or a definition's name."""
        named: dict[str, Any] = {}
        pending: list[Any] = [self._root]
        while pending:
            node = pending.pop()
            if isinstance(node, list):
                pending += node
            elif isinstance(node, dict):
                pending += node.values()
                for key, prefix in (("$id", ""), ("$anchor", "#")):
                    if isinstance(node.get(key), str):
                        named.setdefault(prefix + node[key].removesuffix("#"), node)
                for definitions in map(node.get, ("$defs", "definitions")):
                    for name, schema in (
                        definitions.items() if isinstance(definitions, dict) else ()
                    ):
                        named.setdefault(f"definition {name}", schema)
        return named
