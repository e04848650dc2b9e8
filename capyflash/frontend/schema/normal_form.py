"""Any schema as one that llguidance takes: only keywords that limit, and plain references."""

from typing import Any

from capyflash.frontend.schema import patterns
from capyflash.frontend.schema.closed import INNER_SCHEMAS, closed
from capyflash.frontend.schema.dialects import TYPE_NAMES, References, Schema, modernised

DEFINITIONS = "#/$defs/"

_COPIED = (
    *("type", "enum", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"),
)
_UNSUPPORTED = (
    *("not", "if", "contains", "dependencies", "dependentRequired", "dependentSchemas"),
    *("unevaluatedItems", "unevaluatedProperties", "$dynamicRef", "$recursiveRef"),
)
# llguidance enforces these. Any other format is only a remark, as the standard has it.
_FORMATS = (
    *("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"),
)


class SchemaError(Exception):
    def __init__(self, reason: str, code: str = "invalid_json_schema") -> None:
        super().__init__(reason)
        self.code = code


def unsupported(what: str) -> SchemaError:
    return SchemaError(f"{what} is not supported", "unsupported_json_schema")


class NormalForm:
    """A schema, and the definitions that its references name. False fits no value."""

    def __init__(self, root: Schema, best_effort: bool = False) -> None:
        """With `best_effort`, what cannot be enforced is left out instead of raising."""
        self.best_effort = best_effort
        self.unenforced: set[str] = set()
        """The keywords that were left out, or enforced only in part."""
        self.definitions: dict[str, Any] = {}
        self._references = References(root)
        self._names: dict[int, str] = {}
        self._pending: list[tuple[str, Any]] = []
        self._uses: dict[str, set[str]] = {}
        self.root = self._convert(root)
        while self._pending:
            name, target = self._pending.pop()
            self.definitions[name] = self._convert(target)
            self._uses[name] = _names_used(self.definitions[name])

    def standalone(self, schema: Any) -> Schema:
        """A part of this schema as a document, with its objects closed."""
        needed, pending = set(), _names_used(schema)
        while pending:
            needed |= pending
            pending = {used for name in pending for used in self._uses[name]} - needed
        definitions = {name: self.definitions[name] for name in sorted(needed)}
        return closed(({"allOf": [False]} if schema is False else schema) | {"$defs": definitions})

    def give_up(self, keyword: str) -> None:
        if not self.best_effort:
            raise unsupported(keyword)
        self.unenforced.add(keyword)

    def _convert(self, raw: Any) -> Any:
        if (schema := modernised(raw)) is None:
            return False
        result = {key: schema[key] for key in _COPIED if key in schema}
        for keyword in _UNSUPPORTED:
            if keyword in schema:
                self.give_up(keyword)
        if schema.get("uniqueItems"):
            # No grammar can say this. It is how a set is declared, and sets drop their repeats.
            self.unenforced.add("uniqueItems")
        for key in ("items", "additionalProperties"):
            if key in schema:
                result[key] = self._convert(schema[key])
        for key in ("properties", "patternProperties"):
            if key in schema:
                members = _expect(schema, key, dict).items()
                result[key] = {name: self._convert(member) for name, member in members}
        for key in ("prefixItems", "allOf", "anyOf", "oneOf"):
            if key in schema:
                result[key] = [self._convert(part) for part in _expect(schema, key, list | tuple)]
        for key in result.keys() & {"anyOf", "oneOf"}:
            result[key] = _with_constants_merged(result[key])
        if required := _required(schema):
            result["required"] = required
        if "propertyNames" in schema:
            self._limit_keys(result, schema["propertyNames"])
        return result | self._text_limits(schema) | self._reference(schema)

    def _reference(self, schema: Schema) -> Schema:
        if "$ref" not in schema:
            return {}
        if (target := self._references.target(schema["$ref"])) is None:
            raise SchemaError(f"$ref {schema['$ref']!r} points at nothing")
        if id(target) not in self._names:
            self._names[id(target)] = str(len(self._names))
            self._pending.append((self._names[id(target)], target))
        return {"$ref": DEFINITIONS + self._names[id(target)]}

    def _text_limits(self, schema: Schema) -> Schema:
        limits: Schema = {}
        if (name := schema.get("format")) in _FORMATS:
            limits["format"] = name
        elif isinstance(name, str) and name in patterns.FORMATS:
            limits["pattern"] = patterns.FORMATS[name]
        if "pattern" in schema:
            pattern = _expect(schema, "pattern", str)
            limits["pattern"] = patterns.without_lookarounds(pattern)
            # Beside a format, a pattern is a generator's own, and its lookarounds are fine points.
            is_decimal = pattern.startswith(patterns.PYDANTIC_DECIMAL_START)
            if limits["pattern"] != pattern and (is_decimal or name):
                self.unenforced.add("a lookaround in pattern")
            elif limits["pattern"] != pattern:
                self.give_up("a lookaround in pattern")
            if is_decimal:
                limits["pattern"] = patterns.DECIMAL
        return limits

    def _limit_keys(self, result: Schema, raw: Any) -> None:
        """Says what `propertyNames` says with the keywords that llguidance has."""
        names = modernised(raw)
        if names and "$ref" in names:
            names = modernised(self._references.target(names["$ref"]))
        if names is None:
            names = {"enum": []}
        limits: Schema = {
            key: names[key] for key in ("enum", "minLength", "maxLength") if key in names
        }
        limits |= self._text_limits(names)
        if names.keys() & {"allOf", "anyOf", "oneOf", *_UNSUPPORTED} or (
            limits and result.keys() & {"properties", "patternProperties"}
        ):
            self.give_up("propertyNames")
        elif limits:
            values = result.get("additionalProperties", {})
            if "enum" in limits:
                result["properties"] = {str(key): values for key in _expect(limits, "enum", list)}
            else:
                result["patternProperties"] = {self._key_pattern(limits): values}
            result["additionalProperties"] = False

    def _key_pattern(self, limits: Schema) -> str:
        length = f"^(?s:.{{{limits.get('minLength', 0)},{limits.get('maxLength', '')}}})$"
        pattern = limits.get("pattern") or patterns.FORMATS.get(limits.get("format", ""))
        if (pattern and limits.keys() & {"minLength", "maxLength"}) or (
            "format" in limits and not pattern
        ):
            self.unenforced.add("propertyNames")
        return str(pattern or length)


def _expect(schema: Schema, key: str, kind: Any) -> Any:
    if not isinstance(schema[key], kind):
        raise SchemaError(f"{key} is malformed")
    return schema[key]


def _required(schema: Schema) -> list[str]:
    """Draft 3, and many authors since, put `"required": true` in the property itself."""
    listed = schema.get("required", [])
    listed = [] if isinstance(listed, bool) else listed
    if not (isinstance(listed, list | tuple) and all(isinstance(name, str) for name in listed)):
        raise SchemaError("required is malformed")
    properties = schema.get("properties", {}).items()
    flagged = (n for n, p in properties if isinstance(p, dict) and p.get("required") is True)
    return list(dict.fromkeys([*listed, *flagged]))


def _with_constants_merged(options: list[Any]) -> list[Any]:
    """Hundreds of titled constants, the usual way to label choices, are cheaper as one `enum`."""
    constants: list[Any] = []
    others = []
    for option in options:
        if option and option.keys() <= {"enum", "type"} and _is_own_list(option):
            constants += option["enum"]
        elif option is not False:
            others.append(option)
    return ([{"enum": constants}] if constants else []) + others or [False]


def _is_own_list(option: Schema) -> bool:
    """Whether the option's type takes nothing away from its list of values."""
    values = option.get("enum")
    if not isinstance(values, list):
        return False
    return "type" not in option or all(
        TYPE_NAMES.get(type(value)) in option["type"] for value in values
    )


def _names_used(schema: Any) -> set[str]:
    names, pending = set(), [schema]
    while pending:
        node = pending.pop()
        if isinstance(node, list):
            pending += node
        elif isinstance(node, dict):
            if isinstance(node.get("$ref"), str):
                names.add(node["$ref"].removeprefix(DEFINITIONS))
            maps = (node.get(key, {}).values() for key in ("properties", "patternProperties"))
            pending += [member for members in maps for member in members]
            pending += map(node.get, INNER_SCHEMAS)
    return names
