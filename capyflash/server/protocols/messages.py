"""Anthropic's Messages: the request."""
# ruff: noqa: RUF012 (msgspec copies a mutable default for each instance)

from dataclasses import replace
from typing import Annotated, Any, Literal

from msgspec import Meta

from capyflash.frontend.chat import (
    Chat,
    Message,
    Tool,
    ToolCall,
    function_tool,
    in_call_order,
    read_arguments,
    tool_name,
)
from capyflash.frontend.content import Block, Part, read_part, separated
from capyflash.frontend.fields import JsonObject, quoted, validate
from capyflash.frontend.prepare import Frontend
from capyflash.server.protocols.base import Context, ParsedRequest, Protocol, from_signature
from capyflash.server.protocols.generation import Generation
from capyflash.server.protocols.messages_writer import MessagesWriter
from capyflash.server.protocols.output_format import Format
from capyflash.server.protocols.thinking import AnyEffort

_ROOM_TO_WRAP_UP = 128
_OWNERS = {"thinking": "assistant", "tool_use": "assistant", "tool_result": "user"}
# Claude Code opens its system text with this. It changes between requests, and so would the prefix.
_ATTRIBUTION = "x-anthropic-billing-header:"


Blocks = str | list[Block]


class _Turn(JsonObject):
    role: Literal["user", "assistant", "system"]
    content: Blocks


class _Tool(JsonObject):
    type: str = "custom"
    description: str | None = None
    input_schema: dict[str, Any] = {}
    strict: bool = False
    defer_loading: bool = False


class _ToolChoice(JsonObject):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False


class _EnabledThinking(JsonObject):
    budget_tokens: Annotated[int, Meta(ge=1024)]


class _OutputConfig(JsonObject):
    effort: AnyEffort | None = None
    format: Format | None = None


class _Request(Generation, kw_only=True):
    messages: Annotated[list[_Turn], Meta(min_length=1)]
    system: Blocks = []
    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    tools: list[_Tool] = []
    tool_choice: _ToolChoice | None = None
    output_config: _OutputConfig | None = None
    output_format: Format | None = None


class _ThinkingBlock(JsonObject):
    thinking: str = ""
    signature: str = ""


class _ToolUse(JsonObject):
    name: str
    id: str | None = None
    input: Any = None


class _ToolResult(JsonObject):
    tool_use_id: str | None = None
    content: Blocks = []
    is_error: bool = False


class _ToolReference(JsonObject):
    tool_name: str


class _SearchResult(JsonObject):
    title: str = ""
    source: str = ""
    content: Blocks = []


class _Document(JsonObject):
    source: Block | None = None


class _TextSource(JsonObject):
    data: str


class _ContentSource(JsonObject):
    content: Blocks


def read(body: Any, frontend: Frontend, context: Context) -> ParsedRequest:
    request = validate(body, _Request)
    history = _History(request)
    chat = Chat(history.messages, _read_tools(request.tools, history.referenced_tools))
    last = chat.messages[-1]
    chat.continues = (
        last.role == "assistant" and bool(last.parts or last.reasoning) and not last.tool_calls
    )

    thinking, output = request.thinking_config, request.output_config or _OutputConfig()
    if thinking.raw and thinking.type is None:
        raise thinking.invalid("type", "is required")
    options = request.options(
        frontend,
        context,
        output.format or request.output_format,
        output.effort,
        **_tool_options(request.tool_choice or _ToolChoice()),
    )
    if thinking.type == "enabled":
        options = replace(options, thinking_budget=_read_budget(thinking, request.max_tokens))
    writer = MessagesWriter(
        request.model or context.model_id, request.stream, request.shows_reasoning
    )
    return ParsedRequest([chat], options, writer, request.kept_tokens(context))


def _read_budget(thinking: JsonObject, limit: int | None) -> int:
    budget = thinking.read_as(_EnabledThinking).budget_tokens
    if limit is None:
        return budget
    if budget >= limit:
        raise thinking.invalid("budget_tokens", "must be less than max_tokens")
    # One less than max_tokens is valid here, and common, yet leaves no room to end the thinking.
    return min(budget, limit - _ROOM_TO_WRAP_UP)


def _read_tools(declared: list[_Tool], referenced: set[str]) -> list[Tool]:
    tools = []
    for tool in declared:
        if tool.type != "custom":
            problem = f"{quoted(tool.type)} is a tool of Anthropic's own; remove it"
            raise tool.invalid("type", problem, "tool_type_not_supported")
        name = tool_name(tool)
        if name in referenced or not tool.defer_loading:
            tools.append(function_tool(name, tool.description, tool.input_schema, tool.strict))
    return tools


def _tool_options(choice: _ToolChoice) -> dict[str, Any]:
    if choice.type == "tool" and choice.name is None:
        raise choice.invalid("name", "is required")
    return {
        "tool_choice": "required" if choice.type in ("any", "tool") else choice.type,
        "allowed_tools": [choice.name] if choice.type == "tool" else None,
        "parallel_tool_calls": choice.type != "tool" and not choice.disable_parallel_tool_use,
    }


class _History:
    def __init__(self, request: _Request) -> None:
        self.messages: list[Message] = []
        self.referenced_tools: set[str] = set()
        if parts := separated(map(_without_attribution, self._parts(request.system))):
            self.messages.append(Message("system", parts))
        for turn in request.messages:
            self._add(turn)
        if self.messages[-1] == Message("assistant") and len(self.messages) > 1:
            self.messages.pop()
        self.messages = in_call_order(self.messages)

    def _add(self, turn: _Turn) -> None:
        if isinstance(turn.content, str):
            self._merge(Message(turn.role, separated([turn.content])))
            return
        message, has_results = Message(turn.role), False
        for block in turn.content:
            owner = _OWNERS.get(block.type, turn.role)
            if owner != turn.role:
                raise block.invalid("type", f"{block.type} belongs only in a turn of the {owner}")
            if block.type == "thinking":
                thought = block.read_as(_ThinkingBlock)
                message.reasoning += thought.thinking or from_signature(thought.signature)
            elif block.type == "tool_use":
                call = block.read_as(_ToolUse)
                message.tool_calls.append(ToolCall(call.name, read_arguments(call.input), call.id))
            elif block.type == "tool_result":
                self.messages.append(self._result(block.read_as(_ToolResult)))
                has_results = True
            elif block.type != "redacted_thinking":
                message.parts.append(self._part(block))
        message.parts = separated(message.parts)
        if message.parts or not has_results:
            self._merge(message)

    def _merge(self, message: Message) -> None:
        """Neighbouring turns of one role are one turn."""
        last = self.messages[-1] if self.messages else None
        if last is None or last.role != message.role or message.role == "system":
            self.messages.append(message)
        else:
            last.extend(message)

    def _result(self, result: _ToolResult) -> Message:
        parts = separated(self._parts(result.content))
        if result.is_error:
            parts.insert(0, "Error: ")
        return Message("tool", parts, tool_call_id=result.tool_use_id)

    def _parts(self, content: Blocks) -> list[Part]:
        return [content] if isinstance(content, str) else [self._part(b) for b in content]

    def _part(self, block: Block) -> Part:
        if block.type == "tool_reference":
            name = block.read_as(_ToolReference).tool_name
            self.referenced_tools.add(name)
            return f"The tool {name} is now available."
        if block.type == "document":
            source = block.read_as(_Document).source
            if source and source.type == "text":
                return source.read_as(_TextSource).data
            if source and source.type == "content":
                return self._text(source.read_as(_ContentSource).content)
        if block.type == "search_result":
            found = block.read_as(_SearchResult)
            return "\n".join([found.title, found.source, self._text(found.content)])
        return read_part(block)

    def _text(self, content: Blocks) -> str:
        parts = self._parts(content)
        return "\n".join(p if isinstance(p, str) else f"[{p.kind} omitted]" for p in parts)


def _without_attribution(part: Part) -> Part:
    if isinstance(part, str) and part.startswith(_ATTRIBUTION):
        return part.partition("\n")[2]
    return part


MESSAGES = Protocol(read, "messages")
