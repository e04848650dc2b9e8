"""The model's chat template, run in a sandbox on shielded text."""

import json
import re
from collections.abc import Callable, Iterable
from datetime import datetime
from functools import cached_property
from itertools import groupby
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from capyflash.errors import ModelError, RequestError
from capyflash.frontend.chat import Chat, Media, Message, Part
from capyflash.frontend.options import EFFORTS
from capyflash.frontend.tokenizer import Tokenizer

# Qwen's templates refuse a system turn after the first. Such a turn is rendered as a user turn and
# relabelled. The wrapping keeps the template from taking it for a new query, which would drop the
# reasoning before it. The surrogates cannot come from a user.
_DISGUISE = "<tool_response>\udffe{}\udfff</tool_response>"
_DISGUISED = re.compile(r"(?:user(\s*))?<tool_response>\udffe([^\udfff]*)\udfff</tool_response>")


class Template:
    def __init__(self, source: str, tokenizer: Tokenizer, constants: dict[str, str]) -> None:
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=[_Generation, "jinja2.ext.loopcontrols"],
        )
        sandbox.filters["tojson"] = _to_json
        sandbox.globals.update(constants, raise_exception=_refuse, strftime_now=_format_now)
        try:
            self._template = sandbox.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            problem = f"line {error.lineno} of the chat template: {error.message}"
            raise ModelError(f"{problem}; give a working one with --chat-template") from None
        self._tokenizer = tokenizer

    def render(self, chat: Chat, variables: dict[str, Any], vision: bool) -> str:
        """Markup that ends where the reply begins, with one pad for each image and video."""
        shield = self._tokenizer.shield
        messages = [_shielded(_as_mapping(message, vision), shield) for message in chat.messages]
        begun = messages.pop()["content"] if chat.continues else ""
        for message in messages[1:]:
            if message["role"] == "system" and not self._takes_late_system_turns:
                message.update(role="user", content=_DISGUISE.format(message["content"].strip()))
        tools = [_shielded(tool.definition, shield) for tool in chat.tools]
        markup = self._run(messages, _shielded(variables, shield) | {"tools": tools or None})
        if not markup:
            problem = "the chat template made an empty prompt; give another with --chat-template"
            raise RequestError(problem, "invalid_prompt", "messages")
        return _DISGUISED.sub(_relabel, markup) + begun

    def nearest_effort(self, effort: str) -> str | None:
        """The closest tier that the template knows; of two as close, the higher."""
        asked = EFFORTS.index(effort)
        return min(
            reversed(self._efforts), key=lambda tier: abs(EFFORTS.index(tier) - asked), default=None
        )

    @cached_property
    def _efforts(self) -> list[str]:
        return [tier for tier in EFFORTS[1:] if self._renders(["user"], reasoning_effort=tier)]

    @cached_property
    def _takes_late_system_turns(self) -> bool:
        return self._renders(["system", "user", "system"])

    def _renders(self, roles: list[str], **variables: Any) -> bool:
        messages = [{"role": role, "content": f"turn {i}"} for i, role in enumerate(roles)]
        try:
            markup = self._run(messages, variables)
        except RequestError:
            return False
        return all(message["content"] in markup for message in messages)

    def _run(self, messages: list[dict[str, Any]], variables: dict[str, Any]) -> str:
        try:
            return self._template.render(variables, messages=messages, add_generation_prompt=True)
        except RecursionError:
            raise
        except Exception as error:  # A template is a program; it can fail in any way.
            reason = " ".join(self._tokenizer.unshield(str(error))[:400].split())
            problem = f"the chat template refused the messages: {reason}"
            raise RequestError(problem, "invalid_prompt", "messages") from None


def _as_mapping(message: Message, vision: bool) -> dict[str, Any]:
    mapping: dict[str, Any] = {"role": message.role, "content": _content(message.parts, vision)}
    if message.reasoning:
        mapping["reasoning_content"] = message.reasoning
    if message.tool_call_id:
        mapping["tool_call_id"] = message.tool_call_id
    if message.tool_calls:
        mapping["tool_calls"] = [
            {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
            for c in message.tool_calls
        ]
    return mapping


def _content(parts: list[Part], vision: bool) -> str | list[dict[str, str]]:
    """A string wherever that is enough, since a template for text may take nothing else."""

    def seen_kind(part: Part) -> str:
        return part.kind if vision and isinstance(part, Media) and part.visual else "text"

    if all(seen_kind(part) == "text" for part in parts):
        return _text(parts, vision)
    items = []
    for kind, run in groupby(parts, seen_kind):
        if kind == "text":
            items.append({"type": kind, "text": _text(run, vision)})
        else:
            items += [{"type": kind} for _ in run]
    return items


def _text(parts: Iterable[Part], vision: bool) -> str:
    """A medium becomes a notice on a line of its own."""
    readable = "text, images and video" if vision else "text"
    lines = []
    for is_text, run in groupby(parts, lambda part: isinstance(part, str)):
        texts = [
            p if isinstance(p, str) else f"[{p.kind} omitted: this model reads only {readable}]"
            for p in run
        ]
        lines += ["".join(texts)] if is_text else texts
    return "\n".join(lines)


def _shielded(value: Any, shield: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return shield(value)
    if isinstance(value, dict):
        return {_shielded(key, shield): _shielded(item, shield) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_shielded(item, shield) for item in value]
    return value


def _relabel(turn: re.Match[str]) -> str:
    return turn[2] if turn[1] is None else f"system{turn[1]}{turn[2]}"


def _to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which the model never saw in training."""
    text = json.dumps(value, ensure_ascii=False, **layout)
    if ensure_ascii:  # All but the shield's stand-ins.
        return re.sub("[^\0-\x7f\ud800-\udfff]+", lambda run: json.dumps(run[0])[1:-1], text)
    return text


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _format_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)


class _Generation(Extension):
    """`{% generation %}` marks what to train on; here it is only its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)
