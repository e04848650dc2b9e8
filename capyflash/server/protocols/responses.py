"""OpenAI's Responses: the request."""
# ruff: noqa: RUF012 (msgspec copies a mutable default for each instance)

import json
from typing import Any, Literal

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
    tool_name,
)
from capyflash.frontend.content import Content, read_content, separated
from capyflash.frontend.fields import JsonObject, invalid, quoted, validate
from capyflash.frontend.prepare import Frontend
from capyflash.server.protocols.base import (
    Context,
    Json,
    ParsedRequest,
    Protocol,
    from_signature,
    new_id,
)
from capyflash.server.protocols.generation import Generation
from capyflash.server.protocols.output_format import Format
from capyflash.server.protocols.responses_writer import Callee, ResponsesWriter
from capyflash.server.protocols.tool_choice import ToolChoice, qualified_name, tool_options

# Clients declare these tools by default, for the provider to run. They are dropped.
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
    """The server answers by reading the body again, with what it has stored in the context."""

    response_id: str
    item_ids: list[str]


class _Item(JsonObject):
    """One entry of the input, before its type has been looked at."""

    type: str = "message"

    @property
    def is_reference(self) -> bool:
        keys = {key for key, value in self.raw.items() if value is not None}
        return self.type == "item_reference" or keys == {"id"}


class _Reference(JsonObject):
    id: str


class _MessageItem(JsonObject):
    role: Literal["user", "assistant", "system", "developer"]
    content: Content


class _ReasoningPart(JsonObject):
    text: str = ""


class _ReasoningItem(JsonObject):
    content: list[_ReasoningPart] = []
    summary: list[_ReasoningPart] = []
    encrypted_content: str = ""


class _CallItem(JsonObject):
    call_id: str
    name: str
    namespace: str = ""
    arguments: Any = None
    input: str = ""


class _ResultItem(JsonObject):
    call_id: str
    output: Content = []


class _Tool(JsonObject):
    type: str = "function"


class _Namespace(JsonObject):
    tools: list[_Tool] = []


class _FunctionTool(JsonObject):
    description: str | None = None
    parameters: dict[str, Any] = {}
    strict: bool = False


class _CustomFormat(JsonObject):
    definition: str = ""


class _CustomTool(JsonObject):
    description: str = ""
    format: _CustomFormat | None = None


class _Text(JsonObject):
    format: Format | None = None


class _Request(Generation):
    input: str | list[_Item] = []
    instructions: str = ""
    previous_response_id: str = ""
    store: bool = True
    include: str | list[str] = []
    top_logprobs: int = 0
    text: _Text | None = None
    tools: list[_Tool] = []
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True


def read(body: Any, frontend: Frontend, context: Context) -> ParsedRequest:
    request = validate(body, _Request)
    request.check_model(context)
    for key in ("background", "conversation", "prompt"):
        if body.get(key):
            raise request.invalid(key, "is not supported", "unsupported_parameter")
    items = _all_items(request, context)
    if not (items or request.instructions):
        raise request.invalid("input", "must be a string or a non-empty array")
    system = [Message("system", [request.instructions])] if request.instructions else []
    callees: dict[str, Callee] = {}
    chat = Chat(system + _read_history(items), _read_tools(request.tools, "", callees))

    scored = "message.output_text.logprobs" in request.include
    options = request.options(
        frontend,
        context,
        request.text.format if request.text else None,
        top_logprobs=request.top_logprobs if scored else None,
        **tool_options(request.tool_choice, request.parallel_tool_calls),
    )
    listed = [_listed(item) for item in items] if request.store else []
    writer = ResponsesWriter(
        context.model_id,
        request.stream,
        echo={k: encode(usual if body.get(k) is None else body[k]) for k, usual in _ECHOED.items()},
        callees=callees,
        signs_reasoning="reasoning.encrypted_content" in request.include,
        items=encode(listed) if request.store else None,
        item_ids=[item["id"] for item in listed if isinstance(item["id"], str)],
    )
    return ParsedRequest([chat], options, writer, request.kept_tokens(context))


def _all_items(request: _Request, context: Context) -> list[_Item]:
    """The previous response's items and the request's own, with each reference looked up."""
    own, response_id = _own_items(request), request.previous_response_id
    references = [item.read_as(_Reference) for item in own if item.is_reference]
    if context.item_lists is None and (response_id or references):
        missing = MissingHistoryError("the request refers to stored responses")
        missing.response_id, missing.item_ids = response_id, [item.id for item in references]
        raise missing
    stored = {
        str(item["id"]): item for items in context.item_lists or () for item in json.loads(items)
    }
    found = {}
    for reference in references:
        if reference.id not in stored:
            problem = (
                f"{quoted(reference.id)} is not stored, or is used twice; send the item itself"
            )
            raise reference.invalid("id", problem, "item_not_found")
        found[reference.path] = validate(stored.pop(reference.id), _Item, reference.path)
    return _earlier_items(response_id, context) + [found.get(item.path, item) for item in own]


def _earlier_items(response_id: str, context: Context) -> list[_Item]:
    if not response_id:
        return []
    if context.previous is None:
        problem = f"{quoted(response_id)} is not stored; send the whole history"
        raise invalid("previous_response_id", problem, "response_not_found")
    items = json.loads(context.previous.items) + json.loads(context.previous.output)
    return [validate(item, _Item, "previous_response_id") for item in items]


def _own_items(request: _Request) -> list[_Item]:
    if isinstance(request.input, str):
        return [validate({"role": "user", "content": request.input}, _Item, "input")]
    return request.input


def _listed(item: _Item) -> Json:
    """As `input_items` shows it: with an id and a type, and its text in parts."""
    listed: Json = item.raw | {"id": item.raw.get("id") or new_id("item_"), "type": item.type}
    if item.type == "message" and isinstance(text := listed.get("content"), str):
        output = {"type": "output_text", "annotations": []}
        kind = output if listed.get("role") == "assistant" else {"type": "input_text"}
        listed["content"] = [kind | {"text": text}]
    return listed


def _read_history(items: list[_Item]) -> list[Message]:
    messages: list[Message] = []
    callers: dict[str, Message] = {}

    def assistant_turn() -> Message:
        if not messages or messages[-1].role != "assistant":
            messages.append(Message("assistant"))
        return messages[-1]

    for item in items:
        if item.type == "message":
            message = item.read_as(_MessageItem)
            content, reasoning = read_content(message.content)
            parts = separated(content)
            if message.role == "assistant":
                assistant_turn().parts.extend(parts)
                assistant_turn().reasoning += reasoning
            else:
                messages.append(Message("user" if message.role == "user" else "system", parts))
        elif item.type == "reasoning":
            if messages and (messages[-1].parts or messages[-1].tool_calls):
                messages.append(Message("assistant"))
            assistant_turn().reasoning += _read_reasoning(item.read_as(_ReasoningItem))
        elif item.type in ("function_call", "custom_tool_call"):
            call = item.read_as(_CallItem)
            if callers.get(call.call_id) is assistant_turn():
                raise item.invalid("call_id", "is used twice", "invalid_assistant_history")
            custom = item.type == "custom_tool_call"
            arguments = {"input": call.input} if custom else read_arguments(call.arguments)
            name = qualified_name(call.namespace, call.name)
            assistant_turn().tool_calls.append(ToolCall(name, arguments, call.call_id))
            callers[call.call_id] = assistant_turn()
        elif item.type in ("function_call_output", "custom_tool_call_output"):
            result = item.read_as(_ResultItem)
            if result.call_id not in callers:
                raise item.invalid("call_id", "answers no earlier call", "invalid_tool_history")
            parts = separated(read_content(result.output)[0])
            messages.append(Message("tool", parts, tool_call_id=result.call_id))
        elif not item.type.startswith(_HOSTED):
            problem = f"{quoted(item.type)} is not supported; send the item's text"
            raise item.invalid("type", problem)
    return in_call_order(messages)


def _read_reasoning(item: _ReasoningItem) -> str:
    raw = "".join(part.text for part in item.content)
    summary = "\n\n".join(part.text for part in item.summary)
    return raw or from_signature(item.encrypted_content) or summary


def _read_tools(declared: list[_Tool], namespace: str, callees: dict[str, Callee]) -> list[Tool]:
    """Adds to `callees` what each name that the model sees stands for."""
    tools = []
    for tool in declared:
        if tool.type == "namespace" and not namespace:
            tools += _read_tools(tool.read_as(_Namespace).tools, tool_name(tool), callees)
        elif tool.type in ("function", "custom"):
            callee = Callee(tool_name(tool), namespace, custom=tool.type == "custom")
            name = qualified_name(namespace, callee.name)
            callees[name] = callee
            tools.append(_custom_tool(tool, name) if callee.custom else _function_tool(tool, name))
        elif not tool.type.startswith(_HOSTED):
            problem = f"{quoted(tool.type)} is not supported; remove the tool"
            raise tool.invalid("type", problem, "tool_type_not_supported")
    return tools


def _function_tool(tool: _Tool, name: str) -> Tool:
    function = tool.read_as(_FunctionTool)
    return function_tool(name, function.description, function.parameters, function.strict)


def _custom_tool(tool: _Tool, name: str) -> Tool:
    custom = tool.read_as(_CustomTool)
    description = custom.description
    if custom.format and custom.format.definition:
        description += f"\n\nThe input must follow this grammar:\n{custom.format.definition}"
    return function_tool(name, description.strip(), _CUSTOM_SCHEMA)


RESPONSES = Protocol(read, "input")
