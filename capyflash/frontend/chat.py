"""A conversation, whatever protocol carried it, and its most common spelling: OpenAI's."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from capyflash.frontend.fields import Fields, invalid, parse_json, quoted

_ROLES = ("system", "developer", "user", "assistant", "tool", "function")
_CACHE_MARKS = ("cache_control", "prompt_cache_breakpoint")
_MEDIA_KINDS = {
    **dict.fromkeys(("image", "image_url", "imageurl", "input_image"), "image"),
    **dict.fromkeys(("video", "video_url", "videourl", "input_video"), "video"),
    **dict.fromkeys(("file", "document", "input_file"), "document"),
    **dict.fromkeys(("audio", "audio_url", "input_audio"), "audio"),
}


@dataclass(frozen=True)
class Media:
    kind: str
    param: str
    """Where the request holds it."""
    source: str | bytes | None = field(default=None, repr=False)
    """A path, a URL, a data URI or a file's contents. It is checked only if it is read."""

    @property
    def visual(self) -> bool:
        return self.kind in ("image", "video")


Part = str | Media


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]
    id: str | None = None


@dataclass
class Message:
    role: str
    """system, user, assistant or tool."""
    parts: list[Part] = field(default_factory=list)
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    tool_call_id: str | None = None

    @property
    def media(self) -> list[Media]:
        return [part for part in self.parts if isinstance(part, Media)]


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: dict[str, Any]
    shown: dict[str, Any]
    """What the template prints, in the client's key order."""
    strict: bool = False


@dataclass
class Chat:
    messages: list[Message]
    tools: list[Tool] = field(default_factory=list)
    continues: bool = False
    """The last message is the start of the reply."""

    def refuse_unreadable(self, vision: bool) -> None:
        """Otherwise the model is shown a notice in its place, which keeps an agent's chat alive."""
        for part in (part for message in self.messages for part in message.media):
            if not part.visual:
                problem = f"is {part.kind} content, which cannot be read; remove it"
                raise invalid(part.param, problem, "invalid_media")
            if not vision:
                problem = f"is {part.kind} content, which needs --vision"
                raise invalid(part.param, problem, "vision_disabled")

    def visuals(self) -> list[Media]:
        """The images and videos, in order."""
        for index, message in enumerate(self.messages, 1):
            if message.role == "system" or (self.continues and index == len(self.messages)):
                for part in (part for part in message.media if part.visual):
                    problem = "cannot be in a system turn or a continued one; move it to the user's"
                    raise invalid(part.param, problem, "invalid_media")
        return [part for message in self.messages for part in message.media if part.visual]


def read_chat(body: Fields) -> Chat:
    messages = [_read_message(message) for message in body.objects("messages")]
    if not messages:
        raise body.invalid("messages", "must be a non-empty array")
    tools = [_read_tool(tool) for tool in body.objects("tools")]
    return Chat(in_call_order(messages), tools)


def _read_message(message: Fields) -> Message:
    role = message.choice("role", _ROLES)
    role = {"developer": "system", "function": "tool"}.get(role, role)
    calls = [_read_call(call) for call in message.objects("tool_calls")]
    if calls and role != "assistant":
        raise message.invalid("tool_calls", "belongs only in an assistant message")
    if "content" not in message and role in ("system", "user"):
        raise message.invalid("content", "is required")
    reasoning = message.text(message.first_of("reasoning_content", "reasoning")) or ""
    parts = read_parts(message, "content")
    return Message(role, parts, reasoning, calls, message.text("tool_call_id"))


def _read_call(call: Fields) -> ToolCall:
    function = call.object("function") if "function" in call else call
    arguments = read_arguments(function.get("arguments"))
    return ToolCall(function.required_text("name"), arguments, call.text("id"))


def _read_tool(tool: Fields) -> Tool:
    tool.choice("type", ["function"], default="function")
    function = tool.object("function") if "function" in tool else tool
    hidden = (*_CACHE_MARKS, "type")
    shown = {k: v for k, v in function.raw.items() if v is not None and k not in hidden}
    parameters = function.object("parameters").raw
    strict = bool(function.flag("strict"))
    return Tool(tool_name(function), parameters, {"type": "function", "function": shown}, strict)


def function_tool(
    name: str, description: str | None, parameters: dict[str, Any], strict: bool = False
) -> Tool:
    described = {} if description is None else {"description": description}
    function = {"name": name, **described, "parameters": parameters}
    return Tool(name, parameters, {"type": "function", "function": function}, strict)


def tool_name(tool: Fields) -> str:
    name = tool.required_text("name")
    if not 0 < len(name) <= 256 or name != name.strip() or any(c in name for c in "<>\n"):
        raise tool.invalid("name", "must be 1 to 256 characters on one line, without < or >")
    return name


def read_arguments(value: Any) -> dict[str, Any]:
    """An earlier call's arguments. Broken ones are kept: a refusal would end that chat for good."""
    if value is None or value == "":
        return {}
    try:
        parsed = parse_json(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        parsed = None
    return parsed if isinstance(parsed, dict) else {"invalid_arguments": value}


def read_parts(owner: Fields, key: str) -> list[Part]:
    """Content that is a string, or an array of strings and typed parts."""
    content = owner.get(key)
    if isinstance(content, str):
        return [content]
    if content is not None and not isinstance(content, list):
        raise owner.invalid(key, "must be a string or an array of parts")
    return [
        part if isinstance(part, str) else read_part(Fields(part, f"{owner.param(key)}[{i}]"))
        for i, part in enumerate(content or [])
    ]


def read_part(part: Fields) -> Part:
    kind = part.text("type") or "text"
    if kind in ("text", "input_text", "output_text"):
        return part.required_text("text")
    if kind == "refusal":
        return part.required_text("refusal")
    if kind in _MEDIA_KINDS:
        return Media(_MEDIA_KINDS[kind], part.path, _read_source(part, _MEDIA_KINDS[kind]))
    raise part.invalid("type", f"{quoted(kind)} is not a known kind of content")


def _read_source(part: Fields, kind: str) -> str | bytes | None:
    """From any protocol's spelling. Only Python's callers can give bytes or a path object."""
    source = part.get(part.first_of(kind, f"{kind}_url", f"{kind}url", "source", "url", "path"))
    if isinstance(source, dict):
        data = source.get("data")
        source = f"data:;base64,{data}" if isinstance(data, str) else source.get("url")
    if isinstance(source, os.PathLike):
        return os.fsdecode(os.path.abspath(source))
    return source if isinstance(source, str | bytes) else None


def separated(parts: Iterable[Part]) -> list[Part]:
    """For protocols whose texts are blocks of their own, not runs of one text."""
    pieces: list[Part] = []
    for part in filter(None, parts):
        if pieces and isinstance(pieces[-1], str) and isinstance(part, str):
            pieces.append("\n")
        pieces.append(part)
    return pieces


def in_call_order(messages: list[Message]) -> list[Message]:
    """Sorts each run of tool results: the prompt has no ids, so only order ties them to calls."""
    order: dict[str | None, int] = {}
    keys, run = [], 0
    for index, message in enumerate(messages):
        if message.role != "tool":
            run = index
            order = {call.id: i for i, call in enumerate(message.tool_calls) if call.id}
        rank = order.get(message.tool_call_id, len(order)) if message.role == "tool" else -1
        keys.append((run, rank, index))
    return [messages[index] for *_, index in sorted(keys)]
