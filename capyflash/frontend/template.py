"""A chat into markup, through the model's chat template."""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import groupby
from typing import Any

import jinja2

from capyflash.errors import ModelError, RequestError
from capyflash.frontend.chat import Chat, Message, ToolCall, function_tool
from capyflash.frontend.content import Media, Part
from capyflash.frontend.fields import well_formed
from capyflash.frontend.options import EFFORTS
from capyflash.frontend.sandbox import Marks, Sandbox
from capyflash.frontend.tokenizer import Tokenizer

# Qwen's templates refuse a system turn after the first. Such a turn is rendered as a user turn and
# relabelled. The wrapping keeps the template from taking it for a new query, which would drop the
# reasoning before it. The surrogates cannot come from a user.
_DISGUISE = "<tool_response>\udffe{}\udfff</tool_response>"
_DISGUISED = re.compile(r"(?:user(\s*))?<tool_response>\udffe([^\udfff]*)\udfff</tool_response>")
_CUT = "\udffd"
"""Put at the end of a turn that is to go on. The prompt ends where the template prints it."""

_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
"""Templates differ in where they look for a turn's reasoning."""

Turn = dict[str, Any]


class Template:
    def __init__(self, source: str, tokenizer: Tokenizer, constants: dict[str, str]) -> None:
        self._tokenizer = tokenizer
        self._marks = Marks(tokenizer.controls)
        try:
            self._template = Sandbox(self._marks, constants).load(source)
        except jinja2.TemplateSyntaxError as error:
            problem = f"line {error.lineno} of the chat template: {error.message}"
            raise ModelError(f"{problem}; give a working one with --chat-template") from None

    def render(self, chat: Chat, variables: dict[str, Any], vision: bool) -> str:
        """Markup that ends where the reply begins, with one pad for each image and video."""
        try:
            return self._render(chat, variables, vision)
        except RequestError:
            if not self._needs_alternation:
                raise
        return self._render(replace(chat, messages=_alternating(chat.messages)), variables, vision)

    def _render(self, chat: Chat, variables: dict[str, Any], vision: bool) -> str:
        turns = [_well_formed(_as_mapping(message, vision)) for message in chat.messages]
        for turn in turns[1:]:
            if turn["role"] == "system" and not self._takes_late_system_turns:
                turn.update(role="user", content=_DISGUISE.format(turn["content"].strip()))
        tools = [tool.definition for tool in chat.tools] or None
        variables = _well_formed(variables | {"tools": tools})
        if chat.continues:
            output = self._run_unfinished(turns, variables)
        else:
            output = self._run_with_query(turns, variables, chat.opens_turn)
        if not output:
            problem = "the chat template made an empty prompt; give another with --chat-template"
            raise RequestError(problem, "invalid_prompt", "messages")
        if "\udffe" in output:  # The search is slow on a long chat.
            output = _DISGUISED.sub(_relabel, output)
        return self._as_markup(output)

    def nearest_effort(self, effort: str) -> str | None:
        """The closest tier that the template knows; of two as close, the higher."""
        asked = EFFORTS.index(effort)
        return min(
            reversed(self._efforts), key=lambda tier: abs(EFFORTS.index(tier) - asked), default=None
        )

    @cached_property
    def writes_json_calls(self) -> bool:
        """Whether the model has learnt to write a call as one JSON object, as Qwen3 has."""
        return any('{"name": "probe", "arguments": {' in output for output in self._samples)

    def _run_unfinished(self, turns: list[Turn], variables: dict[str, Any]) -> str:
        """The last turn is left open: inside its reasoning if it has no answer yet."""
        *history, last = turns
        if "reasoning_content" in last:
            keys = ("content",) if last["content"] else _REASONING_KEYS
            unfinished = last | {key: last[key] + _CUT for key in keys}
            output = self._run_with_query([*history, unfinished], variables, opens_turn=False)
            if _CUT in output:
                return output.rpartition(_CUT)[0]
            if not last["content"]:  # This template prints no reasoning, but may open a block.
                return self._run_with_query(history, variables) + last["reasoning_content"]
        return self._run_with_query(history, variables) + str(last["content"])

    def _run_with_query(
        self, turns: list[Turn], variables: dict[str, Any], opens_turn: bool = True
    ) -> str:
        """Qwen's templates refuse a chat with no word from the user, so it gets an empty turn."""
        try:
            return self._run(turns, variables, opens_turn)
        except RequestError:
            if any(map(_is_query, turns)):
                raise
        start = int(bool(turns) and turns[0]["role"] == "system")
        query = {"role": "user", "content": ""}
        return self._run([*turns[:start], query, *turns[start:]], variables, opens_turn)

    def _run(self, turns: list[Turn], variables: dict[str, Any], opens_turn: bool = True) -> str:
        """The output still holds the marks of the template's control tokens."""
        try:
            return self._template.render(
                variables, messages=turns, add_generation_prompt=opens_turn
            )
        except RecursionError:
            raise
        except Exception as error:  # A template is a program; it can fail in any way.
            reason = " ".join(well_formed(self._marks.plain(str(error)[:400])).split())
            problem = f"the chat template refused the messages: {reason}"
            raise RequestError(problem, "invalid_prompt", "messages") from None

    def _as_markup(self, output: str) -> str:
        plain, pieces, start = self._marks.plain(output), [], 0
        for control, is_whole in self._marks.controls_in(output, plain):
            # A piece such as "<" may have been completed by a user's text.
            if control.start() >= start and (is_whole or control[0] in self._assembled_controls):
                pieces += [self._tokenizer.escape(plain[start : control.start()]), control[0]]
                start = control.end()
        return "".join(pieces) + self._tokenizer.escape(plain[start:])

    # What follows finds out how the template behaves, by trying it on harmless chats.

    @cached_property
    def _assembled_controls(self) -> set[str]:
        """The control tokens that it puts together from pieces, as in `'<|' + role + '|>'`."""
        found = (self._marks.controls_in(out, self._marks.plain(out)) for out in self._samples)
        return {control[0] for controls in found for control, _ in controls}

    @cached_property
    def _samples(self) -> list[str]:
        call = Message("assistant", ["a"], "a", [ToolCall("probe", {"a": "a"}, "123456789")])
        system, user, answer = (Message(role, ["a"]) for role in ("system", "user", "assistant"))
        result = Message("tool", ["a"], tool_call_id="123456789")
        pictures = Message("user", [Media("image", ""), Media("video", "")])
        tools = [function_tool("probe", "a", {"type": "object", "properties": {}}).definition]
        outputs = []
        for chat in ([user, answer, user], [system, user], [user, call, result], [pictures]):
            for thinking in (True, False):
                with suppress(RequestError):
                    turns = [_as_mapping(message, vision=True) for message in chat]
                    outputs.append(self._run(turns, {"tools": tools, "enable_thinking": thinking}))
        return outputs

    @cached_property
    def _efforts(self) -> list[str]:
        return [tier for tier in EFFORTS[1:] if self._renders(["user"], reasoning_effort=tier)]

    @cached_property
    def _takes_late_system_turns(self) -> bool:
        return self._renders(["system", "user", "system"])

    @cached_property
    def _needs_alternation(self) -> bool:
        return self._renders(["user", "assistant", "user"]) and not self._renders(["user", "user"])

    def _renders(self, roles: list[str], **variables: Any) -> bool:
        turns = [{"role": role, "content": f"turn {i}"} for i, role in enumerate(roles)]
        try:
            output = self._run(turns, variables)
        except RequestError:
            return False
        return all(turn["content"] in output for turn in turns)


def _is_query(turn: Turn) -> bool:
    """Qwen's templates take a user turn that is wrapped in these tags for a tool's result."""
    text = str(turn["content"]).strip()
    is_result = text.startswith("<tool_response>") and text.endswith("</tool_response>")
    return turn["role"] == "user" and not is_result


def _alternating(messages: list[Message]) -> list[Message]:
    """For templates that take only user, assistant, user and so on. The user says all the rest."""
    merged = [Message("user")]
    for message in messages:
        role = "assistant" if message.role == "assistant" else "user"
        if merged[-1].role != role:
            merged.append(Message(role))
        merged[-1].extend(message)
    return merged


def _as_mapping(message: Message, vision: bool) -> Turn:
    mapping: Turn = {"role": message.role, "content": _content(message.parts, vision)}
    if message.reasoning:
        mapping |= dict.fromkeys(_REASONING_KEYS, message.reasoning)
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
    if len(parts) == 1 and isinstance(parts[0], str):  # A long chat has hundreds of these.
        return parts[0]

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
    """A document's text, or a notice of what cannot be read, starts on a line of its own."""
    readable = "text, images and video" if vision else "text"

    def text_of(part: Part) -> str:
        if isinstance(part, str):
            return part
        notice = f"[{part.kind} omitted: this model reads only {readable}]"
        return notice if part.text is None else part.text

    lines: list[str] = []
    for is_text, run in groupby(parts, lambda part: isinstance(part, str)):
        texts = [text_of(part) for part in run]
        lines += ["".join(texts)] if is_text else texts
    return "\n".join(lines)


def _well_formed(value: Any) -> Any:
    """A lone surrogate from one of Python's callers could pass for a mark."""
    if isinstance(value, str):
        return well_formed(value)
    if isinstance(value, dict):
        return {_well_formed(key): _well_formed(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_well_formed(item) for item in value]
    return value


def _relabel(turn: re.Match[str]) -> str:
    return turn[2] if turn[1] is None else f"system{turn[1]}{turn[2]}"
