"""A conversation, whatever protocol carried it, and a reader of OpenAI's shape for one."""
# ruff: noqa: RUF012 (msgspec copies a mutable default for each instance)

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from msgspec import Meta

from capyflash.frontend.content import Content, Media, Part, Thoughts, read_content, read_thoughts
from capyflash.frontend.fields import JsonObject, invalid, parse_json, validate

_CACHE_MARKS = ("cache_control", "prompt_cache_breakpoint")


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
        """Raises for media that the model cannot read.

        The server does not call this. It shows the model a notice, so an agent's chat can go on.
        """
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
    reasoning = next(filter(None, map(read_thoughts, filter(None, spellings))), "")
    return Message(role, parts, reasoning, calls, message.tool_call_id)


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


def in_call_order(messages: list[Message]) -> list[Message]:
    """Sorts tool results into the order of their calls, since the prompt shows no call ids."""
    order: dict[str | None, int] = {}
    keys, run = [], 0
    for index, message in enumerate(messages):
        if message.role != "tool":
            run = index
            order = {call.id: i for i, call in enumerate(message.tool_calls) if call.id}
        rank = order.get(message.tool_call_id, len(order)) if message.role == "tool" else -1
        keys.append((run, rank, index))
    return [messages[index] for *_, index in sorted(keys)]
