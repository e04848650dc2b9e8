"""A conversation, whatever protocol carried it, and its most common spelling: OpenAI's."""
# ruff: noqa: RUF012 (msgspec copies a mutable default for each instance)

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from msgspec import Meta

from capyflash.frontend.documents import document_text
from capyflash.frontend.fields import JsonObject, invalid, parse_json, quoted, validate

_CACHE_MARKS = ("cache_control", "prompt_cache_breakpoint")
_REASONING_TYPES = ("thinking", "reasoning", "reasoning_text", "redacted_thinking")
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
    text: str | None = field(default=None, repr=False)
    """What a document of plain text says."""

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

    def extend(self, other: "Message") -> None:
        """Makes one turn of this and the next."""
        self.parts += ["\n", *other.parts] if self.parts and other.parts else other.parts
        self.reasoning += other.reasoning
        self.tool_calls += other.tool_calls


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: dict[str, Any]
    definition: dict[str, Any]
    """What the template prints, in the client's key order."""
    strict: bool = False


@dataclass
class Chat:
    messages: list[Message]
    tools: list[Tool] = field(default_factory=list)
    continues: bool = False
    """The last message is the start of the reply."""
    opens_turn: bool = True
    """Unless the chat `continues`, whether the prompt ends by opening the assistant's turn."""
    adds_start: bool = False
    """Whether the model's BOS token goes before what the template writes."""

    def refuse_unreadable(self, vision: bool) -> None:
        """Otherwise the model is shown a notice in its place, which keeps an agent's chat alive."""
        for part in (part for message in self.messages for part in message.media):
            if part.text is not None:
                continue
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


class Block(JsonObject):
    """One part of a message's content, before its type has been looked at."""

    type: str = "text"


Content = str | list[str | Block]


class _TextBlock(JsonObject):
    text: str


class _RefusalBlock(JsonObject):
    refusal: str


class _Thought(JsonObject):
    """A piece of earlier reasoning. An encrypted one has none of these."""

    text: str = ""
    thinking: str | list[Block] = ""
    reasoning: str = ""
    summary: str | list[Block] = ""


Thoughts = str | _Thought | list[str | _Thought]


class _Wrapper(JsonObject):
    """A tool or a call. Its own fields are inside `function`, or beside its type."""

    id: str | None = None
    function: JsonObject | None = None


class _WrappedTool(_Wrapper):
    type: Literal["function"] = "function"


class _Function(JsonObject):
    name: str
    parameters: dict[str, Any] = {}
    strict: bool = False


class _Call(JsonObject):
    name: str
    arguments: Any = None


class _Message(JsonObject):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Content | None = None
    # Each provider has its own name for these.
    reasoning_content: Thoughts = ""
    reasoning: Thoughts = ""
    reasoning_text: Thoughts = ""
    reasoning_details: Thoughts = ""
    thinking: Thoughts = ""
    thinking_blocks: Thoughts = ""
    tool_calls: list[_Wrapper] = []
    tool_call_id: str | None = None


class _Chat(JsonObject):
    messages: Annotated[list[_Message], Meta(min_length=1)]
    tools: list[_WrappedTool] = []


def read_chat(body: Any) -> Chat:
    """From an object with `messages` and perhaps `tools`, in the shape of Chat Completions."""
    chat = validate(body, _Chat)
    messages = [_read_message(message) for message in chat.messages]
    return Chat(in_call_order(messages), [_read_tool(tool) for tool in chat.tools])


def _read_message(message: _Message) -> Message:
    role = {"developer": "system", "function": "tool"}.get(message.role, message.role)
    calls = [_read_call(call) for call in message.tool_calls]
    if calls and role != "assistant":
        raise message.invalid("tool_calls", "belongs only in an assistant message")
    if message.content is None and role in ("system", "user"):
        raise message.invalid("content", "is required")
    parts, inline = read_content(message.content)
    fields = (
        message.reasoning_content,
        message.reasoning,
        message.reasoning_text,
        message.thinking,
    )
    spellings = (*fields, inline, message.thinking_blocks, message.reasoning_details)
    reasoning = next(filter(None, map(_read_thoughts, spellings)), "")
    return Message(role, parts, reasoning, calls, message.tool_call_id)


def _read_thoughts(thoughts: Thoughts | list[Block] | Block) -> str:
    if isinstance(thoughts, str):
        return thoughts
    if isinstance(thoughts, list):
        return "".join(map(_read_thoughts, thoughts))
    thought = thoughts.read_as(_Thought)
    return _read_thoughts(thought.thinking or thought.text or thought.reasoning or thought.summary)


def _read_call(wrapper: _Wrapper) -> ToolCall:
    call = (wrapper.function or wrapper).read_as(_Call)
    return ToolCall(call.name, read_arguments(call.arguments), wrapper.id)


def _read_tool(wrapper: _WrappedTool) -> Tool:
    function = (wrapper.function or wrapper).read_as(_Function)
    hidden = (*_CACHE_MARKS, "type")
    fields = {k: v for k, v in function.raw.items() if v is not None and k not in hidden}
    definition = {"type": "function", "function": fields}
    return Tool(tool_name(function), function.parameters, definition, function.strict)


def function_tool(
    name: str, description: str | None, parameters: dict[str, Any], strict: bool = False
) -> Tool:
    described = {} if description is None else {"description": description}
    function = {"name": name, **described, "parameters": parameters}
    return Tool(name, parameters, {"type": "function", "function": function}, strict)


def tool_name(tool: JsonObject) -> str:
    """The name must fit inside the model's markup for a call."""
    name = tool.read_as(_Call).name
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


def read_content(content: Content | None) -> tuple[list[Part], str]:
    """The parts to show, and the reasoning that was among them."""
    parts, reasoning = [], ""
    for part in [content] if isinstance(content, str) else content or []:
        if isinstance(part, Block) and part.type in _REASONING_TYPES:
            reasoning += _read_thoughts(part)
        else:
            parts.append(part if isinstance(part, str) else read_part(part))
    return parts, reasoning


def read_part(block: Block) -> Part:
    if block.type in ("text", "input_text", "output_text", ""):
        return block.read_as(_TextBlock).text
    if block.type == "refusal":
        return block.read_as(_RefusalBlock).refusal
    if kind := _MEDIA_KINDS.get(block.type):
        text = document_text(block) if kind == "document" else None
        return Media(kind, block.path, _read_source(block, kind), text)
    raise block.invalid("type", f"{quoted(block.type)} is not a known kind of content")


def _read_source(block: Block, kind: str) -> str | bytes | None:
    """From any protocol's spelling. Only Python's callers can give bytes or a path object."""
    values = map(block.raw.get, (kind, f"{kind}_url", f"{kind}url", "source", "url", "path"))
    source = next((value for value in values if value is not None), None)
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
