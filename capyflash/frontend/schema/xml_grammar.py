"""A grammar for one tool's parameters in the XML form. Strings are bare text; the rest is JSON."""

import re
from collections.abc import Iterator
from typing import Any

from llguidance import regex_to_lark

from capyflash.frontend.schema import patterns
from capyflash.frontend.schema.alternatives import Alternative, alternatives
from capyflash.frontend.schema.arguments import SPELLINGS, Signature, ValueType
from capyflash.frontend.schema.lark import ANYTHING, checked, json_rule, literal, styled
from capyflash.frontend.schema.normal_form import NormalForm, SchemaError, unsupported

# A value takes the "<" of the tag after it, so a string may quote its closing tag before any text.
_VALUE_END = literal("\n</parameter>\n<")
_FUNCTION_END = literal("/function>\n")
_KEY = r"/[^<>\n]{1,256}/"
_BRACKETS = {"array": r"\[", "object": r"\{"}
_BRANCHING = ("allOf", "anyOf", "oneOf", "$ref")
_UNENFORCED_AT_THE_ROOT = ("minProperties", "maxProperties", "patternProperties", "enum")

FREE_RULES = [
    rf'free_body: "<" ({_FUNCTION_END} | "parameter=" {_KEY} ">\n" free_values)',
    rf'free_values[lazy]: {ANYTHING} "</parameter>\n</function>\n"',
]
"""`free_body` matches any parameters."""


class XmlBody:
    """Matches from after the function's opening tag to after its closing one."""

    def __init__(self, form: NormalForm, signature: Signature, prefix: str) -> None:
        """The names of its rules begin with `prefix`. Raises `SchemaError`."""
        self._form, self._signature, self._prefix = form, signature, prefix
        self.rules: list[str] = []
        shapes = [
            shape
            for parts in alternatives(form.root, "object", form)
            for shape in self._shape(parts)
        ]
        if not shapes:
            raise SchemaError("no arguments fit the schema")
        self.expression = f'"<" ({" | ".join(shapes)})'

    def _shape(self, parts: Alternative) -> Iterator[str]:
        """The parameters in their declared order, or nothing if no arguments fit."""
        for keyword in _UNENFORCED_AT_THE_ROOT:
            if any(keyword in part for part in parts):
                self._form.give_up(f"{keyword} of the arguments themselves")
        required = [key for part in parts for key in part.get("required", ())]
        declared = [key for part in parts for key in part.get("properties", ())]
        keys, steps = dict.fromkeys(declared + required), []
        for key in keys:
            if not re.fullmatch(r"[^<>\n \"']([^<>\n]{0,254}[^<>\n \"'])?", key):
                raise unsupported(f"a parameter named {key!r}")
            if value := self._value(_schema_of(key, parts), self._signature.type_of(key)):
                opening = literal(f"parameter={key}>\n")
                steps.append(f"({opening} {value}){'' if key in required else '?'}")
            elif key in required:
                return
        # A schema that lists its parameters takes others only if it says so.
        is_open = any("additionalProperties" in part for part in parts)
        is_open |= self._form.best_effort and not any("properties" in part for part in parts)
        if is_open and (value := self._value(_schema_of(None, parts), self._signature.others)):
            others = f"({_KEY} & ~({' | '.join(map(literal, keys))}))" if keys else _KEY
            opening = self._terminal(rf'"parameter=" {others} ">\n"')
            steps.append(f"({opening} {value})*")
        yield " ".join([*steps, _FUNCTION_END])

    def _value(self, schema: Any, value_type: ValueType) -> str | None:
        """A value and its closing tag. None if no value fits."""
        known_rules = len(self.rules)
        try:
            options = list(self._options(schema, value_type)) if schema is not False else []
        except SchemaError as error:
            if "nsatisfiable" in str(error):
                return None
            if not self._form.best_effort:
                raise
            self._form.unenforced.add("a parameter's whole schema")
            del self.rules[known_rules:]
            options = [self._bare_text(ANYTHING)]
        return f"({' | '.join(options)})" if options else None

    def _options(self, schema: Any, value_type: ValueType) -> Iterator[str]:
        document = self._form.standalone(schema)
        checked({"json_schema": styled(document)})
        names = value_type.names
        if not names:
            yield self._bare_text(ANYTHING)
        elif "string" not in names:
            yield f"{json_rule(document)} {_VALUE_END}"
        else:
            texts = [
                _text(p, value_type, self._form) for p in alternatives(schema, "string", self._form)
            ]
            if any(texts):
                yield self._bare_text(" | ".join(filter(None, texts)))
            for name in sorted(names - {"string"}):
                yield from self._json_of_type(schema, name)

    def _json_of_type(self, schema: Any, name: str) -> Iterator[str]:
        # Whatever is an integer is also a number.
        kinds = ("integer", "number") if name == "integer" else (name,)
        for parts in (parts for kind in kinds for parts in alternatives(schema, kind, self._form)):
            limits = [{k: v for k, v in part.items() if k not in _BRANCHING} for part in parts]
            document = self._form.standalone(
                {"type": name, "allOf": [*filter(None, limits)] or [{}]}
            )
            try:
                yield f"{json_rule(document)} {_VALUE_END}"
            except SchemaError as error:
                if "nsatisfiable" not in str(error):
                    raise

    def _bare_text(self, expression: str) -> str:
        if expression != ANYTHING:
            checked({"lark_grammar": f"start: TEXT\nTEXT: {expression}"})
        terminal = self._terminal(expression)
        self.rules.append(f"{terminal.lower()}[lazy]: {terminal} {_VALUE_END}")
        return terminal.lower()

    def _terminal(self, expression: str) -> str:
        name = f"{self._prefix}_{len(self.rules)}".upper()
        self.rules.append(f"{name}: {expression}")
        return name


def _schema_of(key: str | None, parts: Alternative) -> Any:
    """What all the parts say of one parameter, or of those that they do not name."""
    schemas = [p.get("properties", {}).get(key, p.get("additionalProperties", {})) for p in parts]
    if any(schema is False for schema in schemas):
        return False
    schemas = [schema for schema in schemas if schema] or [{}]
    return schemas[0] if len(schemas) == 1 else {"allOf": schemas}


def _text(parts: Alternative, value_type: ValueType, form: NormalForm) -> str:
    """A bare string. It must not seem to end before it is valid, or the parser would end it."""
    least = max(int(part.get("minLength", 0)) for part in parts)
    most = min((int(part["maxLength"]) for part in parts if "maxLength" in part), default=None)
    formats = {part["format"] for part in parts if "format" in part}
    regexes = [part["pattern"] for part in parts if "pattern" in part]
    if not regexes:
        regexes = [patterns.FORMATS[name] for name in sorted(formats & patterns.FORMATS.keys())]
        form.unenforced |= {f"format {name}" for name in formats - patterns.FORMATS.keys()}
    matches = [f"/{regex_to_lark(patterns.for_whole_text(regex), 'dw')}/" for regex in regexes]
    if most is not None and most < least:
        return ""

    if lists := [part["enum"] for part in parts if "enum" in part]:
        common = set.intersection(*({v for v in values if isinstance(v, str)} for values in lists))
        fitting = sorted(v for v in common if least <= len(v) <= (len(v) if most is None else most))
        choices = f"({' | '.join(map(literal, fitting))})"
        return f"({' & '.join([choices, *matches])})" if fitting else ""
    if not matches:
        seems_to_end = rf'{ANYTHING} "\n" ("<" ("/" {ANYTHING})?)?'
        rest = "" if most is None else most - least
        limits = [f"((/(?s:.{{{least}}})/ & ~({seems_to_end})) /(?s:.{{0,{rest}}})/)"]
    elif most is not None:  # A count crossed with the exclusion below has too many states.
        limits = [*matches, f"/[^<]{{{least},{most}}}/"]
    else:
        limits = [*matches, f"/(?s:.{{{least},}})/", f'~({ANYTHING} "</parameter>" {ANYTHING})']
    if others := sorted(value_type.names - {"string", "null"}):
        limits.append(_unlike(others))
    return f"({' & '.join(limits)})"


def _unlike(types: list[str]) -> str:
    """Strings that the parser will not take for one of these types, whose limits they may break."""
    # The lexer never goes back, so a bracket must decide at once.
    brackets = "".join(_BRACKETS.get(name, "") for name in types)
    first_line = rf"/([^\n{brackets}][^\n]*)?/"
    if words := "|".join(SPELLINGS[name] for name in types if name not in _BRACKETS):
        first_line += f" & ~(/{words}/)"
    return rf"(({first_line}) /(\n(?s:.*))?/)"
