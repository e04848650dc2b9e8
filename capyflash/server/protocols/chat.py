"""OpenAI's Chat Completions."""

from typing import Any

from capyflash.frontend.chat import Chat, read_chat
from capyflash.frontend.events import CallArguments, CallStart, Event, Reasoning, Score, Text
from capyflash.frontend.fields import validate
from capyflash.frontend.prepare import Frontend
from capyflash.server.protocols.base import (
    Context,
    Frames,
    Json,
    ParsedRequest,
    Protocol,
    new_id,
    score_json,
)
from capyflash.server.protocols.choices import ChoicesRequest, ChoicesWriter
from capyflash.server.protocols.tool_choice import ToolChoice, tool_options


class _Request(ChoicesRequest):
    continue_final_message: bool | None = None
    add_generation_prompt: bool = True
    add_special_tokens: bool = False
    documents: list[Any] | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True


def read(body: Any, frontend: Frontend, context: Context) -> ParsedRequest:
    request, chat = validate(body, _Request), read_chat(body)
    request.check(context)
    _choose_last_turn(chat, request)
    chat.adds_start = request.add_special_tokens
    top_count = request.top_logprobs if request.logprobs else request.n_probs or None
    options = request.options(
        frontend,
        context,
        top_logprobs=top_count,
        prompt_logprobs=request.prompt_logprobs,
        **tool_options(request.tool_choice, request.parallel_tool_calls),
    )
    if request.documents is not None:
        options.template_variables["documents"] = request.documents
    begun = chat.messages[-1].parts if request.echo and chat.continues else []
    echo = "".join(part for part in begun if isinstance(part, str))
    writer = ChatWriter(request, context.model_id, top_count is not None, echo)
    return ParsedRequest([chat], options, writer, request.kept_tokens(context))


def _choose_last_turn(chat: Chat, request: _Request) -> None:
    """Without a generation prompt no new turn opens, so the assistant's last turn goes on."""
    last = chat.messages[-1]
    can_continue = last.role == "assistant" and not last.tool_calls
    if request.continue_final_message and not can_continue:
        raise request.invalid("continue_final_message", "needs a last message of assistant text")
    implied = can_continue and not request.add_generation_prompt
    explicit = request.continue_final_message
    chat.continues = implied if explicit is None else explicit
    chat.opens_turn = request.add_generation_prompt


class ChatWriter(ChoicesWriter):
    id_prefix = "chatcmpl-"
    whole_kind = "chat.completion"
    chunk_kind = "chat.completion.chunk"

    def __init__(self, request: _Request, model: str, scored: bool, echo: str) -> None:
        super().__init__(request, model, scored)
        self._shows_reasoning = request.shows_reasoning
        self._echo = echo

    def body(self) -> Json:
        return super().body() | self.prompt_scores(0)

    def begin(self) -> Frames:
        for choice in range(len(self.replies)):
            yield self.chunk(choice, {"delta": {"role": "assistant", "content": self._echo}})

    def delta(self, choice: int, event: Event | None) -> Json | None:
        index = len(self.replies[choice].calls) - 1
        match event:
            case Text(text):
                return {"delta": {"content": text}}
            case Reasoning(text) if self._shows_reasoning:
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
        content = self._echo + reply.text or (None if reply.calls else "")
        message: Json = {"role": "assistant", "content": content, "refusal": None}
        if reply.reasoning and self._shows_reasoning:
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
