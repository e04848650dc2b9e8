"""OpenAI's Chat Completions."""
# ruff: noqa: RUF012 (msgspec copies a mutable default for each instance)

from typing import Any

from capyflash.frontend.chat import read_chat
from capyflash.frontend.events import CallArguments, CallStart, Event, Reasoning, Score, Text
from capyflash.frontend.fields import validate
from capyflash.server.protocols import generation
from capyflash.server.protocols.base import Ask, Context, Frames, Json, Protocol, new_id, score_json
from capyflash.server.protocols.choices import ChoicesRequest, ChoicesWriter
from capyflash.server.protocols.tool_choice import ToolChoice, tool_options


class _Request(ChoicesRequest):
    max_completion_tokens: generation.Limit | None = None
    functions: list[Any] = []
    continue_final_message: bool = False
    reasoning_effort: generation.AnyEffort | None = None
    reasoning: generation.Reasoning | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True


def read(body: Any, context: Context) -> Ask:
    request = validate(body, _Request)
    request.check_model(context)
    if request.functions:
        raise request.invalid("functions", "is not supported; use tools")
    chat = read_chat(body)
    if request.continue_final_message:
        if chat.messages[-1].role != "assistant" or chat.messages[-1].tool_calls:
            raise request.invalid(
                "continue_final_message", "needs a last message of assistant text"
            )
        chat.continues = True
    limit = request.max_completion_tokens
    options = request.options(
        request.response_format,
        request.max_tokens if limit is None else limit,
        request.stop,
        request.reasoning_effort or (request.reasoning.effort if request.reasoning else None),
        top_logprobs=request.top_logprobs if request.logprobs else None,
        **tool_options(request.tool_choice, request.parallel_tool_calls),
    )
    return Ask(chat, options, ChatWriter(request, context.model_id, request.logprobs))


class ChatWriter(ChoicesWriter):
    id_prefix = "chatcmpl-"
    whole_kind = "chat.completion"
    chunk_kind = "chat.completion.chunk"

    def begin(self) -> Frames:
        for choice in range(len(self.replies)):
            yield self.chunk(choice, {"delta": {"role": "assistant", "content": ""}})

    def delta(self, choice: int, event: Event | None) -> Json | None:
        index = len(self.replies[choice].calls) - 1
        match event:
            case Text(text):
                return {"delta": {"content": text}}
            case Reasoning(text):
                return {"delta": {"reasoning_content": text}}
            case CallStart(name):
                return {"delta": {"tool_calls": [{"index": index, **_call(name, "")}]}}
            case CallArguments(text):
                return {
                    "delta": {"tool_calls": [{"index": index, "function": {"arguments": text}}]}
                }
        return {"delta": {}} if event is None else None

    def whole(self, choice: int) -> Json:
        reply = self.replies[choice]
        content = reply.text or (None if reply.calls else "")
        message: Json = {"role": "assistant", "content": content, "refusal": None}
        if reply.reasoning:
            message["reasoning_content"] = reply.reasoning
        if reply.calls:
            message["tool_calls"] = [_call(call.name, call.arguments) for call in reply.calls]
        return {"message": message}

    def logprobs(self, choice: int, scores: list[Score]) -> Json:
        return {"content": [score_json(score) for score in scores], "refusal": None}


def _call(name: str, arguments: str) -> Json:
    function = {"name": name, "arguments": arguments}
    return {"id": new_id("call_"), "type": "function", "function": function}


CHAT = Protocol(read, "messages")
