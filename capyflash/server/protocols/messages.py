"""Anthropic's Messages: the request."""

from dataclasses import replace

from capyflash.frontend.chat import (
    Chat,
    Message,
    Part,
    Tool,
    ToolCall,
    function_tool,
    in_call_order,
    read_arguments,
    read_part,
    separated,
    tool_name,
)
from capyflash.frontend.fields import Fields, quoted
from capyflash.frontend.options import Options
from capyflash.server.protocols import shared_fields as shared
from capyflash.server.protocols.base import Ask, Context, Protocol, unsealed
from capyflash.server.protocols.messages_writer import MessagesWriter

_LEAST_BUDGET = 1024
_ROOM_TO_WRAP_UP = 128
_OWNERS = {"thinking": "assistant", "tool_use": "assistant", "tool_result": "user"}
# Claude Code opens its system text with this. It changes between requests, and so would the prefix.
_ATTRIBUTION = "x-anthropic-billing-header:"


def read(body: Fields, context: Context) -> Ask:
    history = _History(body)
    chat = Chat(history.messages, _read_tools(body, history.referenced_tools))
    last = chat.messages[-1]
    chat.continues = last.role == "assistant" and bool(last.parts) and not last.tool_calls

    limit = body.integer("max_tokens", least=1)
    thinking, output = body.object("thinking"), body.object("output_config")
    mode = thinking.choice("type", ("enabled", "adaptive", "disabled")) if thinking.raw else None
    effort = None if mode == "disabled" else shared.read_effort(output, "effort")
    own_format = output.object("format") if "format" in output else body.object("output_format")
    options = Options(
        **shared.read_sampling(body),
        **shared.read_thinking(body, effort, None if mode is None else mode != "disabled"),
        **_read_tool_choice(body.object("tool_choice")),
        max_new=limit,
        stop=shared.read_stops(body, "stop_sequences"),
        output_format=shared.read_format(body, own_format),
    )
    if mode == "enabled":
        options = replace(options, thinking_budget=_read_budget(thinking, limit))
    model = body.text("model") or context.model_id
    shows_thinking = thinking.text("display") != "omitted"
    return Ask(chat, options, MessagesWriter(model, bool(body.flag("stream")), shows_thinking))


def _read_budget(thinking: Fields, limit: int | None) -> int:
    budget = thinking.integer("budget_tokens", least=_LEAST_BUDGET)
    if budget is None:
        raise thinking.invalid("budget_tokens", "is required")
    if limit is None:
        return budget
    if budget >= limit:
        raise thinking.invalid("budget_tokens", "must be less than max_tokens")
    # One less than max_tokens is valid here, and common, yet leaves no room to end the thinking.
    return min(budget, limit - _ROOM_TO_WRAP_UP)


def _read_tools(body: Fields, referenced: set[str]) -> list[Tool]:
    tools = []
    for tool in body.objects("tools"):
        if (kind := tool.text("type") or "custom") != "custom":
            problem = f"{quoted(kind)} is a tool of Anthropic's own; remove it"
            raise tool.invalid("type", problem, "tool_type_not_supported")
        name, schema = tool_name(tool), tool.object("input_schema").raw
        if name in referenced or not tool.flag("defer_loading"):
            strict = bool(tool.flag("strict"))
            tools.append(function_tool(name, tool.text("description"), schema, strict))
    return tools


def _read_tool_choice(choice: Fields) -> shared.Choices:
    kind = choice.choice("type", ("auto", "any", "tool", "none"), "auto")
    return {
        "tool_choice": "required" if kind in ("any", "tool") else kind,
        "allowed_tools": [choice.required_text("name")] if kind == "tool" else None,
        "parallel_tool_calls": kind != "tool" and not choice.flag("disable_parallel_tool_use"),
    }


class _History:
    def __init__(self, body: Fields) -> None:
        self.messages: list[Message] = []
        self.referenced_tools: set[str] = set()
        system = [_without_attribution(self._part(block)) for block in _blocks(body, "system")]
        if parts := separated(system):
            self.messages.append(Message("system", parts))
        turns = body.objects("messages")
        if not turns:
            raise body.invalid("messages", "must be a non-empty array")
        for turn in turns:
            self._add(turn)
        if self.messages[-1] == Message("assistant") and len(self.messages) > 1:
            self.messages.pop()
        self.messages = in_call_order(self.messages)

    def _add(self, turn: Fields) -> None:
        role = turn.choice("role", ("user", "assistant", "system"))
        if "content" not in turn:
            raise turn.invalid("content", "is required")
        message, has_results = Message(role), False
        for block in _blocks(turn, "content"):
            kind = block.text("type")
            owner = _OWNERS.get(kind or "", role)
            if owner != role:
                raise block.invalid("type", f"{kind} belongs only in a turn of the {owner}")
            if kind == "thinking":
                message.reasoning += block.text("thinking") or unsealed(block.text("signature"))
            elif kind == "tool_use":
                name, arguments = block.required_text("name"), read_arguments(block.get("input"))
                message.tool_calls.append(ToolCall(name, arguments, block.text("id")))
            elif kind == "tool_result":
                self.messages.append(self._result(block))
                has_results = True
            elif kind != "redacted_thinking":
                message.parts.append(self._part(block))
        message.parts = separated(message.parts)
        if message.parts or not has_results:
            self._join(message)

    def _join(self, message: Message) -> None:
        """Neighbouring turns of one role are one turn."""
        last = self.messages[-1] if self.messages else None
        if last is None or last.role != message.role or message.role == "system":
            self.messages.append(message)
            return
        last.parts += ["\n", *message.parts] if last.parts and message.parts else message.parts
        last.reasoning += message.reasoning
        last.tool_calls += message.tool_calls

    def _result(self, block: Fields) -> Message:
        parts = separated(self._part(inner) for inner in _blocks(block, "content"))
        if block.flag("is_error"):
            parts.insert(0, "Error: ")
        return Message("tool", parts, tool_call_id=block.text("tool_use_id"))

    def _part(self, block: Fields) -> Part:
        kind = block.text("type")
        if kind == "tool_reference":
            name = block.required_text("tool_name")
            self.referenced_tools.add(name)
            return f"The tool {name} is now available."
        if kind == "document" and block.object("source").text("type") == "text":
            return block.object("source").required_text("data")
        if kind == "search_result":
            texts = [inner.required_text("text") for inner in _blocks(block, "content")]
            return "\n".join([block.text("title") or "", block.text("source") or "", *texts])
        return read_part(block)


def _blocks(owner: Fields, key: str) -> list[Fields]:
    if isinstance(text := owner.get(key), str):
        return [Fields({"text": text}, owner.param(key))]
    return owner.objects(key)


def _without_attribution(part: Part) -> Part:
    if isinstance(part, str) and part.startswith(_ATTRIBUTION):
        return part.partition("\n")[2]
    return part


MESSAGES = Protocol(read, "messages", {"stop": "stop_sequences"})
