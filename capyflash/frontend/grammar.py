"""Output formats and tool definitions as one llguidance grammar."""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from llguidance import LLMatcher, LLParserLimits, regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from capyflash.errors import RequestError
from capyflash.frontend.calls import CLOSE_TAG, OPEN_TAG
from capyflash.frontend.chat import Tool
from capyflash.frontend.fields import invalid
from capyflash.frontend.options import Options, OutputFormat
from capyflash.frontend.schema import CLASH, SPELLINGS, Schema, branches, value_branches
from capyflash.frontend.strict_schema import closed, rebased

MAX_GRAMMAR_BYTES = 256 * 1024
LIMITS = LLParserLimits(verbose_errors=False)

# Spaced as the template writes JSON. Where white space is free, a model can emit it for ever.
_JSON_STYLE = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    "coerce_one_of": True,
}
_UNENFORCED_AT_THE_ROOT = {"minProperties", "maxProperties", "patternProperties", "enum"}
# Otherwise each mask looks ahead through all the text that the grammar forces, however long.
_NO_FORCING = '%llguidance {"no_forcing": true}'
_ANYTHING = "/(?s:.*)/"
_BRACKETS = {"array": r"\[", "object": r"\{"}
_VALUE_END = json.dumps("\n</parameter>\n")


@dataclass(frozen=True)
class Grammar:
    source: str
    param: str
    """The field of the request to blame if it cannot be followed."""
    after_reasoning: bool
    only_calls: bool
    """The answer is free until a call opens."""


def build_grammar(
    tools: list[Tool], options: Options, controls: Mapping[str, int], after_reasoning: bool
) -> Grammar:
    required = options.tool_choice == "required"
    output = None if required else options.output_format
    parts: dict[str, dict[str, Any]] = {}
    if output:
        parts["answer"] = _answer(output)
    if tools:
        parts["calls"] = _calls(tools, controls, options.parallel_tool_calls)
    top = {"lark_grammar": f"{_NO_FORCING}\nstart: " + " | ".join(f"@{name}" for name in parts)}
    source = json.dumps({"grammars": [top, *({"name": n} | part for n, part in parts.items())]})
    param = output.param if output else "tools"
    return Grammar(source, param, after_reasoning, only_calls=not (required or output))


def refusal(param: str, reason: str, code: str = "invalid_grammar") -> RequestError:
    if code == "invalid_json_schema" and ("nimplemented" in reason or "nsupported" in reason):
        code = "unsupported_json_schema"
    if reason.startswith("NoExtension"):
        reason = "no text can go on from here and end"
    return invalid(param, f"cannot be enforced: {' '.join(reason[:300].split())}", code)


def _answer(output: OutputFormat) -> dict[str, Any]:
    _check_size(output.definition, output.param)
    if output.kind == "json":
        schema = {"json_schema": closed(output.definition) | {"x-guidance": _JSON_STYLE}}
        return _checked(schema, output.param, "invalid_json_schema")
    if output.kind == "regex":
        lark = f"start: /{regex_to_lark(output.definition, 'dw')}/"
    elif output.kind == "choice":
        lark = f"start: CHOICE\nCHOICE: {' | '.join(map(_literal, output.definition))}"
    else:
        try:
            lark = any_to_lark(output.definition)
        except Exception as error:  # The converter raises nothing narrower.
            raise refusal(output.param, str(error)) from None
    return _checked({"lark_grammar": lark}, output.param, "invalid_grammar")


def _calls(tools: list[Tool], controls: Mapping[str, int], several: bool) -> dict[str, Any]:
    _check_size([tool.parameters for tool in tools if tool.strict], "tools")
    rules = [
        "start: call" + (r' ("\n" call)*' if several else ""),
        rf'call: <[{controls[OPEN_TAG]}]> "\n<function=" function <[{controls[CLOSE_TAG]}]>',
        "function: " + " | ".join(f"function_{i}" for i in range(len(tools))),
        r'free_body: "</function>\n" | "<parameter=" /[^<>\n]{1,256}/ ">\n" free_values',
        rf'free_values[lazy]: {_ANYTHING} "</parameter>\n</function>\n"',
    ]
    for index, tool in enumerate(tools):
        body = _strict_body(tool.parameters, rules) if tool.strict else "free_body"
        name = _literal(tool.name + ">\n")
        rules.append(f"function_{index}: {name} {body}")
    return _checked({"lark_grammar": "\n".join(rules)}, "tools", "invalid_json_schema")


def _strict_body(root: Schema, rules: list[str]) -> str:
    """The parameters in their declared order. Adds the rules that it names to `rules`."""
    _checked({"json_schema": root | {"x-guidance": _JSON_STYLE}}, "tools", "invalid_json_schema")
    shapes = []
    for shape in branches(root, root):
        _check_enforced(shape, _UNENFORCED_AT_THE_ROOT)
        properties, required = shape.get("properties") or {}, shape.get("required") or []
        if not (isinstance(properties, dict) and isinstance(required, list)):
            raise refusal("tools", "properties or required is malformed", "invalid_json_schema")
        if not all(isinstance(key, str) and key in properties for key in required):
            raise refusal("tools", "a required parameter has no schema", "invalid_json_schema")
        steps = []
        for key, schema in properties.items():
            options = list(value_branches(schema, root))
            types = {option.get("type", "string") for option in options}
            values = [_value(option, types, root, rules) for option in options]
            if not values:
                raise refusal("tools", f"no value fits {key!r}", "invalid_json_schema")
            opening = _literal(f"<parameter={key}>\n")
            steps.append(f"({opening} ({' | '.join(values)})){'' if key in required else '?'}")
        shapes.append(" ".join([*steps, r'"</function>\n"']))
    if not shapes:
        raise refusal("tools", "no arguments fit the schema", "invalid_json_schema")
    return f"({' | '.join(shapes)})"


def _check_enforced(branch: Schema, unenforced: Collection[str] = ()) -> None:
    if CLASH in branch:
        reason = f"parts that it joins differ in {branch[CLASH]}"
        raise refusal("tools", reason, "unsupported_json_schema")
    for keyword in sorted(branch.keys() & unenforced):
        raise refusal("tools", f"{keyword} of the arguments themselves", "unsupported_json_schema")


def _value(schema: Schema, types: set[str], root: Schema, rules: list[str]) -> str:
    """One alternative of a parameter, with its closing tag. Strings are raw; the rest is JSON."""
    _check_enforced(schema)
    if schema.get("type", "string") != "string":
        if "$ref" in json.dumps(schema):
            schema = rebased(schema, "#/$defs/root") | {
                "$defs": {"root": rebased(root, "#/$defs/root")}
            }
        return f"%json {json.dumps(closed(schema) | {'x-guidance': _JSON_STYLE})} {_VALUE_END}"
    text = _string(schema)
    if others := sorted(types - {"string", "null"}):
        text = f"({text}) & {_unlike(others)}"
    name = f"string_{len(rules)}"
    rules.append(f"{name.upper()}: {text}")
    rules.append(f"{name}[lazy]: {name.upper()} {_VALUE_END}")
    return name


def _unlike(types: list[str]) -> str:
    """Strings that the parser will not give one of these types, whose limits they need not meet."""
    # The lexer never goes back, so a bracket must decide at once.
    brackets = "".join(_BRACKETS.get(name, "") for name in types)
    first_line = rf"/([^\n{brackets}][^\n]*)?/"
    if words := "|".join(SPELLINGS[name] for name in types if name not in _BRACKETS):
        first_line += f" & ~(/{words}/)"
    return rf"(({first_line}) /(\n(?s:.*))?/)"


def _string(schema: Schema) -> str:
    """A raw string. Until it is valid it must not seem to end, or the parser would end it there."""
    _checked({"json_schema": schema | {"type": "string"}}, "tools", "invalid_json_schema")
    if "enum" in schema:
        return " | ".join(map(_literal, schema["enum"]))
    least, most = int(schema.get("minLength", 0)), schema.get("maxLength")
    if "pattern" not in schema:
        seems_to_end = rf'{_ANYTHING} "\n" ("<" ("/" {_ANYTHING})?)?'
        rest = "" if most is None else int(most) - least
        return f"(/(?s:.{{{least}}})/ & ~({seems_to_end})) /(?s:.{{0,{rest}}})/"
    pattern = schema["pattern"]
    before = "" if pattern.startswith("^") else "(?s:.*)"
    body, anchors = re.subn(r"(?<!\\)((?:\\\\)*)\$\Z", r"\1", pattern.removeprefix("^"))
    matches = f"/{before}({regex_to_lark(body, 'dw')}){'' if anchors else '(?s:.*)'}/"
    if most is not None:  # A count crossed with the exclusion below has too many states.
        return f"{matches} & /[^<]{{{least},{int(most)}}}/"
    return f'{matches} & /(?s:.{{{least},}})/ & ~({_ANYTHING} "</parameter>" {_ANYTHING})'


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def _check_size(definition: Any, param: str) -> None:
    if len(json.dumps(definition, ensure_ascii=False).encode()) > MAX_GRAMMAR_BYTES:
        raise refusal(param, f"it is over {MAX_GRAMMAR_BYTES // 1024} KiB", "grammar_too_large")


def _checked(part: dict[str, Any], param: str, code: str) -> dict[str, Any]:
    source = json.dumps({"grammars": [part]})
    failed, messages = LLMatcher.validate_grammar_with_warnings(source, limits=LIMITS)
    if failed:
        raise refusal(param, messages[0], code)
    return part
