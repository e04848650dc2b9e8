"""Output formats and tool definitions as one llguidance grammar."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from capyflash.errors import RequestError
from capyflash.frontend.calls.markup import CLOSE_TAG, OPEN_TAG
from capyflash.frontend.chat import Tool
from capyflash.frontend.fields import invalid
from capyflash.frontend.options import Options, OutputFormat
from capyflash.frontend.schema.arguments import read_signature
from capyflash.frontend.schema.lark import checked, json_rule, literal, styled
from capyflash.frontend.schema.normal_form import NormalForm, SchemaError
from capyflash.frontend.schema.xml_grammar import FREE_RULES, XmlBody

MAX_GRAMMAR_BYTES = 256 * 1024

_WHOLE_SCHEMA = "a tool's whole schema"
# Otherwise each mask looks ahead through all the text that the grammar forces, however long.
_NO_FORCING = '%llguidance {"no_forcing": true}'
_JSON_PIECE = re.compile(
    r'"(?:[^"\\]|\\.)*+"?|[ \t\r\n]*+([][{},:])[ \t\r\n]*|[ \t\r\n]+', re.DOTALL
)


@dataclass(frozen=True)
class Grammar:
    source: str
    param: str
    """The field of the request to blame if it cannot be followed."""
    after_reasoning: bool
    only_calls: bool
    """The answer is free until a call opens."""
    unenforced: frozenset[str]
    """What the schemas ask for and the grammar does not ensure."""
    prefill: str = ""
    """The start of the answer, which the prompt already holds."""


def build_grammar(
    tools: list[Tool],
    options: Options,
    controls: Mapping[str, int],
    after_reasoning: bool,
    json_calls: bool,
    prefill: str,
) -> Grammar:
    """With `json_calls`, calls take the JSON form instead of the XML one."""
    forced = options.tool_choice == "required"
    output = None if forced else options.output_format
    parts: dict[str, dict[str, Any]] = {}
    unenforced: set[str] = set()
    if output:
        parts["answer"] = _answer(output, unenforced)
    if tools:
        with _blaming("tools"):
            layout = (controls, options.parallel_tool_calls)
            try:
                parts["calls"] = _Calls(tools, forced, json_calls, unenforced).grammar(*layout)
            except SchemaError:
                if not forced:
                    raise
                # Together the schemas may pass a limit that each one meets.
                parts["calls"] = _Calls(tools, False, json_calls, unenforced).grammar(*layout)
                unenforced.add(_WHOLE_SCHEMA)
    top = {"lark_grammar": f"{_NO_FORCING}\nstart: " + " | ".join(f"@{name}" for name in parts)}
    source = json.dumps({"grammars": [top, *({"name": n} | part for n, part in parts.items())]})
    param = output.param if output else "tools"
    if output is None:
        prefill = ""  # Any text may come before a call.
    elif output.kind == "json":
        prefill = _respaced(prefill)
    only_calls = not (forced or output)
    return Grammar(source, param, after_reasoning, only_calls, frozenset(unenforced), prefill)


def _respaced(start: str) -> str:
    """The start of a JSON text, with the only spacing that the grammar takes."""

    def respace(piece: re.Match[str]) -> str:
        if piece[1] is None:
            return piece[0]
        # A space that would follow the last character is left for the model to write.
        return piece[1] + " " * (piece[1] in ",:" and piece.end(1) < len(piece.string))

    return _JSON_PIECE.sub(respace, start.lstrip(" \t\r\n"))


def refusal(param: str, reason: str, code: str = "invalid_grammar") -> RequestError:
    if reason.startswith("NoExtension"):
        reason = "no text can go on from here and end"
    return invalid(param, f"cannot be enforced: {' '.join(reason[:300].split())}", code)


def _answer(output: OutputFormat, unenforced: set[str]) -> dict[str, Any]:
    if _size(output.definition) > MAX_GRAMMAR_BYTES:
        raise _too_large(output.param)
    if output.kind == "json":
        with _blaming(output.param):
            form = NormalForm(output.definition)
            unenforced |= form.unenforced
            return checked({"json_schema": styled(form.standalone(form.root))})
    with _blaming(output.param, "invalid_grammar"):
        return checked({"lark_grammar": _as_lark(output)})


def _as_lark(output: OutputFormat) -> str:
    if output.kind == "regex":
        return f"start: /{regex_to_lark(output.definition, 'dw')}/"
    if output.kind == "choice":
        return f"start: CHOICE\nCHOICE: {' | '.join(map(literal, output.definition))}"
    try:
        return any_to_lark(output.definition)
    except (AttributeError, ImportError, NameError):
        raise
    except Exception as error:  # The converter raises nothing narrower for a bad grammar.
        raise SchemaError(str(error)) from None


class _Calls:
    """A strict tool's schema is enforced or refused; a forced call's, as far as it can be."""

    def __init__(
        self, tools: list[Tool], forced: bool, as_json: bool, unenforced: set[str]
    ) -> None:
        self._as_json = as_json
        self._unenforced = unenforced
        self._rules = [] if as_json else [*FREE_RULES]
        self._room = MAX_GRAMMAR_BYTES - sum(_size(t.parameters) for t in tools if t.strict)
        if self._room < 0:
            raise _too_large("tools")
        self._functions = [self._function(t, f"tool{i}", forced) for i, t in enumerate(tools)]

    def grammar(self, controls: Mapping[str, int], several: bool) -> dict[str, Any]:
        opening = literal('\n{"name": ' if self._as_json else "\n<function=")
        rules = [
            "start: call" + (r' ("\n" call)*' if several else ""),
            f"call: <[{controls[OPEN_TAG]}]> {opening} function <[{controls[CLOSE_TAG]}]>",
            f"function: {' | '.join(self._functions)}",
        ]
        return checked({"lark_grammar": "\n".join(rules + self._rules)})

    def _function(self, tool: Tool, rule: str, forced: bool) -> str:
        body = self._arguments(tool, rule) if tool.strict else None
        if forced and body is None:
            body = self._best_effort(tool, rule)
        if self._as_json:
            name = literal(f'{json.dumps(tool.name, ensure_ascii=False)}, "arguments": ')
            self._rules.append(rf'{rule}: {name} {body or json_rule({"type": "object"})} "}}\n"')
        else:
            name = literal(f"{tool.name}>\n")
            self._rules.append(f"{rule}: {name} {body or 'free_body'}")
        return rule

    def _best_effort(self, tool: Tool, rule: str) -> str | None:
        if (size := _size(tool.parameters)) <= self._room:
            self._room -= size
            with suppress(SchemaError, RecursionError):
                return self._arguments(tool, rule)
        self._unenforced.add(_WHOLE_SCHEMA)
        return None

    def _arguments(self, tool: Tool, rule: str) -> str:
        form = NormalForm(tool.parameters, best_effort=not tool.strict)
        if self._as_json:
            expression = json_rule(form.standalone(form.root) | {"type": "object"})
        else:
            body = XmlBody(form, read_signature(tool.parameters), rule)
            expression = body.expression
            self._rules += body.rules
        self._unenforced |= form.unenforced
        return expression


@contextmanager
def _blaming(param: str, code: str | None = None) -> Iterator[None]:
    try:
        yield
    except SchemaError as error:
        raise refusal(param, str(error), code or error.code) from None


def _size(definition: Any) -> int:
    return len(json.dumps(definition, ensure_ascii=False).encode(errors="replace"))


def _too_large(param: str) -> RequestError:
    return refusal(param, f"it is over {MAX_GRAMMAR_BYTES // 1024} KiB", "grammar_too_large")
