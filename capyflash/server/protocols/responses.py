"""OpenAI's Responses: the request."""

import json

from msgspec.json import encode

from capyflash.errors import RequestError
from capyflash.frontend.chat import (
    Chat,
    Message,
    Tool,
    ToolCall,
    function_tool,
    in_call_order,
    read_arguments,
    read_parts,
    separated,
    tool_name,
)
from capyflash.frontend.fields import Fields, quoted
from capyflash.frontend.options import Options
from capyflash.server.protocols import shared_fields as shared
from capyflash.server.protocols.base import Ask, Context, Json, Protocol, new_id, unsealed
from capyflash.server.protocols.responses_writer import Callee, ResponsesWriter

_SEPARATOR = "__"
# Clients declare these unasked, for the provider to run. There is none here.
_HOSTED = ("web_search", "image_generation", "tool_search")
_CUSTOM_SCHEMA = {
    "type": "object",
    "properties": {"input": {"type": "string"}},
    "required": ["input"],
}
_ECHOED: Json = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "previous_response_id": None,
    "reasoning": None,
    "store": True,
    "temperature": None,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "top_p": None,
    "truncation": "disabled",
}


class MissingHistoryError(RequestError):
    """The server answers by reading the body again, with that response in the context."""

    response_id: str


def read(body: Fields, context: Context) -> Ask:
    model = shared.check_model(body, context)
    for key in ("background", "conversation", "prompt"):
        if body.get(key):
            raise body.invalid(key, "is not supported", "unsupported_parameter")
    items = _earlier_items(body, context) + _own_items(body)
    if not items:
        raise body.invalid("input", "must be a string or a non-empty array")
    instructions = body.text("instructions")
    system = [Message("system", [instructions])] if instructions else []
    callees: dict[str, Callee] = {}
    chat = Chat(system + _read_history(items), _read_tools(body, "", callees))

    include = body.texts("include")
    scored = "message.output_text.logprobs" in include
    options = Options(
        **shared.read_sampling(body),
        **shared.read_thinking(body, shared.read_effort(body.object("reasoning"), "effort")),
        **shared.read_tool_choice(body, _SEPARATOR),
        max_new=shared.read_output_limit(body, "max_output_tokens"),
        top_logprobs=(body.integer("top_logprobs") or 0) if scored else None,
        output_format=shared.read_format(body, body.object("text").object("format")),
    )
    stores = body.flag("store") is not False
    writer = ResponsesWriter(
        model,
        bool(body.flag("stream")),
        echo={k: encode(body.get(k) if k in body else usual) for k, usual in _ECHOED.items()},
        callees=callees,
        seals_reasoning="reasoning.encrypted_content" in include,
        items=encode([_listed(item) for item in items]) if stores else None,
    )
    return Ask(chat, options, writer)


def _earlier_items(body: Fields, context: Context) -> list[Fields]:
    wanted = body.text("previous_response_id")
    if not wanted:
        return []
    if context.previous is None:
        problem = f"previous_response_id {quoted(wanted)} is not stored; send the whole history"
        missing = MissingHistoryError(problem, "response_not_found", "previous_response_id")
        missing.response_id = wanted
        raise missing
    items = json.loads(context.previous.items) + json.loads(context.previous.response)["output"]
    return [Fields(item, "previous_response_id") for item in items]


def _own_items(body: Fields) -> list[Fields]:
    if isinstance(text := body.get("input"), str):
        return [Fields({"role": "user", "content": text}, "input")]
    return body.objects("input")


def _listed(item: Fields) -> Json:
    """As `input_items` shows it: with an id and a type, and its text in parts."""
    listed = item.raw | {"id": item.get("id") or new_id("item_")}
    listed["type"] = item.text("type") or "message"
    if listed["type"] == "message" and isinstance(text := item.get("content"), str):
        output = {"type": "output_text", "annotations": []}
        kind = output if item.get("role") == "assistant" else {"type": "input_text"}
        listed["content"] = [kind | {"text": text}]
    return listed


def _read_history(items: list[Fields]) -> list[Message]:
    messages: list[Message] = []
    callers: dict[str, Message] = {}

    def assistant_turn() -> Message:
        if not messages or messages[-1].role != "assistant":
            messages.append(Message("assistant"))
        return messages[-1]

    for item in items:
        kind = item.text("type") or "message"
        if kind == "message":
            role = item.choice("role", ("user", "assistant", "system", "developer"))
            if "content" not in item:
                raise item.invalid("content", "is required")
            parts = separated(read_parts(item, "content"))
            if role == "assistant":
                assistant_turn().parts.extend(parts)
            else:
                messages.append(Message("user" if role == "user" else "system", parts))
        elif kind == "reasoning":
            if messages and (messages[-1].parts or messages[-1].tool_calls):
                messages.append(Message("assistant"))
            assistant_turn().reasoning += _read_reasoning(item)
        elif kind in ("function_call", "custom_tool_call"):
            call_id = item.required_text("call_id")
            if callers.get(call_id) is assistant_turn():
                raise item.invalid("call_id", "is used twice", "invalid_assistant_history")
            assistant_turn().tool_calls.append(_read_call(item, call_id))
            callers[call_id] = assistant_turn()
        elif kind in ("function_call_output", "custom_tool_call_output"):
            call_id = item.required_text("call_id")
            if call_id not in callers:
                raise item.invalid("call_id", "answers no earlier call", "invalid_tool_history")
            parts = separated(read_parts(item, "output"))
            messages.append(Message("tool", parts, tool_call_id=call_id))
        elif not kind.startswith(_HOSTED):
            raise item.invalid("type", f"{quoted(kind)} is not supported; send the item's text")
    return in_call_order(messages)


def _read_reasoning(item: Fields) -> str:
    raw = "".join(part.text("text") or "" for part in item.objects("content"))
    summary = "\n\n".join(part.text("text") or "" for part in item.objects("summary"))
    return raw or unsealed(item.text("encrypted_content")) or summary


def _read_call(item: Fields, call_id: str) -> ToolCall:
    name = _shown_name(item.text("namespace") or "", item.required_text("name"))
    if item.text("type") == "custom_tool_call":
        return ToolCall(name, {"input": item.text("input") or ""}, call_id)
    return ToolCall(name, read_arguments(item.get("arguments")), call_id)


def _read_tools(owner: Fields, namespace: str, callees: dict[str, Callee]) -> list[Tool]:
    """Adds to `callees` what each name that the model sees stands for."""
    tools = []
    for tool in owner.objects("tools"):
        kind = tool.text("type") or "function"
        if kind == "namespace" and not namespace:
            tools += _read_tools(tool, tool_name(tool), callees)
        elif kind in ("function", "custom"):
            name = tool_name(tool)
            shown = _shown_name(namespace, name)
            callees[shown] = Callee(name, namespace, custom=kind == "custom")
            tools.append(_custom_tool(tool, shown) if kind == "custom" else _function(tool, shown))
        elif not kind.startswith(_HOSTED):
            problem = f"{quoted(kind)} is not supported; remove the tool"
            raise tool.invalid("type", problem, "tool_type_not_supported")
    return tools


def _function(tool: Fields, name: str) -> Tool:
    schema = tool.object("parameters").raw
    return function_tool(name, tool.text("description"), schema, bool(tool.flag("strict")))


def _custom_tool(tool: Fields, name: str) -> Tool:
    description = tool.text("description") or ""
    if grammar := tool.object("format").text("definition"):
        description += f"\n\nThe input must follow this grammar:\n{grammar}"
    return function_tool(name, description.strip(), _CUSTOM_SCHEMA)


def _shown_name(namespace: str, name: str) -> str:
    return f"{namespace}{_SEPARATOR}{name}" if namespace else name


RESPONSES = Protocol(read, "input", {"messages": "input"})
