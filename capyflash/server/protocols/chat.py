"""OpenAI's Chat Completions."""

from capyflash.frontend.chat import read_chat
from capyflash.frontend.events import CallArguments, CallStart, Event, Reasoning, Score, Text
from capyflash.frontend.fields import Fields
from capyflash.frontend.options import Options
from capyflash.server.protocols import shared_fields as shared
from capyflash.server.protocols.base import Ask, Context, Frames, Json, Protocol, new_id, score_json
from capyflash.server.protocols.choices import ChoicesWriter


def read(body: Fields, context: Context) -> Ask:
    model = shared.check_model(body, context)
    if body.array("functions"):
        raise body.invalid("functions", "is not supported; use tools")
    chat = read_chat(body)
    if body.flag("continue_final_message"):
        if chat.messages[-1].role != "assistant" or chat.messages[-1].tool_calls:
            raise body.invalid("continue_final_message", "needs a last message of assistant text")
        chat.continues = True
    effort = shared.read_effort(body, "reasoning_effort")
    effort = effort or shared.read_effort(body.object("reasoning"), "effort")
    scored = bool(body.flag("logprobs"))
    options = Options(
        **shared.read_sampling(body),
        **shared.read_thinking(body, effort),
        **shared.read_tool_choice(body),
        max_new=shared.read_output_limit(body, "max_completion_tokens", "max_tokens"),
        stop=shared.read_stops(body, "stop"),
        top_logprobs=(body.integer("top_logprobs") or 0) if scored else None,
        output_format=shared.read_format(body, body.object("response_format")),
    )
    return Ask(chat, options, ChatWriter(body, model, scored))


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
