"""One way to hold a conversation in each protocol, through the official SDKs."""

import json
from dataclasses import dataclass, field

from tests.server.harness import MODEL


@dataclass
class Reply:
    reasoning: str
    text: str
    calls: list
    """Name and arguments of each call that a client would run."""
    ending: str
    """stop, tool_calls or length."""
    usage: tuple
    """The whole prompt, its cached part and the output."""
    turn: list = field(repr=False)
    """What goes back in the history."""
    call_ids: list = field(repr=False)


def _runnable(calls):
    for name, arguments in calls:
        try:
            yield name, json.loads(arguments)
        except ValueError:
            continue


class ChatCompletions:
    path = "/v1/chat/completions"

    def __init__(self, server, stream):
        self.server, self.stream = server, stream

    def ask(self, history, tools=(), choice=None, single=False, schema=None, limit=500, **extra):
        request = {"model": MODEL, "messages": _listed(history), "extra_body": extra}
        request |= {"max_completion_tokens": limit, "parallel_tool_calls": not single}
        if tools:
            request["tools"] = tools
        if choice:
            named = {"type": "function", "function": {"name": choice}}
            request["tool_choice"] = choice if choice in ("required", "none") else named
        if schema:
            wrapped = {"name": "answer", "schema": schema}
            request["response_format"] = {"type": "json_schema", "json_schema": wrapped}
        api = self.server.openai.chat.completions
        if self.stream:
            with api.stream(**request, stream_options={"include_usage": True}) as stream:
                completion = stream.until_done().current_completion_snapshot
        else:
            completion = api.create(**request)
        message, usage = completion.choices[0].message, completion.usage
        calls = message.tool_calls or []
        assert usage.total_tokens == usage.prompt_tokens + usage.completion_tokens
        return Reply(
            getattr(message, "reasoning_content", ""),
            message.content or "",
            list(_runnable((call.function.name, call.function.arguments) for call in calls)),
            completion.choices[0].finish_reason,
            (
                usage.prompt_tokens,
                usage.prompt_tokens_details.cached_tokens,
                usage.completion_tokens,
            ),
            [message.model_dump()],
            [call.id for call in calls],
        )

    def results(self, pairs):
        return [{"role": "tool", "tool_call_id": id, "content": text} for id, text in pairs]

    def text(self, text):
        return {"type": "text", "text": text}

    def media(self, kind, url):
        return {"type": f"{kind}_url", f"{kind}_url": {"url": url}}


class Responses(ChatCompletions):
    path = "/v1/responses"

    def ask(self, history, tools=(), choice=None, single=False, schema=None, limit=500, **extra):
        request = {"model": MODEL, "input": history, "store": False, "extra_body": extra}
        request |= {"max_output_tokens": limit, "parallel_tool_calls": not single}
        request["tools"] = [{"type": "function", **tool["function"]} for tool in tools]
        if choice:
            named = {"type": "function", "name": choice}
            request["tool_choice"] = choice if choice in ("required", "none") else named
        if schema:
            request["text"] = {
                "format": {"type": "json_schema", "name": "answer", "schema": schema}
            }
        api = self.server.openai.responses
        if self.stream:
            with api.stream(**request) as stream:
                events = list(stream)
            assert [event.sequence_number for event in events] == list(range(len(events)))
            response = events[-1].response
            items = [event.item for event in events if event.type == "response.output_item.done"]
            deltas = [event.delta for event in events if event.type == "response.output_text.delta"]
            assert "".join(deltas) == response.output_text
        else:
            response = api.create(**request)
            items = response.output
        calls = [item for item in items if item.type == "function_call"]
        usage = response.usage
        assert usage.total_tokens == usage.input_tokens + usage.output_tokens
        return Reply(
            "".join(item.content[0].text for item in items if item.type == "reasoning"),
            response.output_text,
            list(_runnable((call.name, call.arguments) for call in calls)),
            "length" if response.status == "incomplete" else "tool_calls" if calls else "stop",
            (usage.input_tokens, usage.input_tokens_details.cached_tokens, usage.output_tokens),
            [item.model_dump() for item in items],
            [call.call_id for call in calls],
        )

    def results(self, pairs):
        return [{"type": "function_call_output", "call_id": i, "output": text} for i, text in pairs]

    def text(self, text):
        return {"type": "input_text", "text": text}

    def media(self, kind, url):
        return {"type": f"input_{kind}", f"{kind}_url": url, "detail": "auto"}


class Messages(ChatCompletions):
    path = "/v1/messages"

    def ask(self, history, tools=(), choice=None, single=False, schema=None, limit=500, **extra):
        request = {"model": "any", "messages": _listed(history), "extra_body": extra}
        request["max_tokens"] = limit
        request["tools"] = [
            {"input_schema" if k == "parameters" else k: v for k, v in tool["function"].items()}
            for tool in tools
        ]
        modes = {None: {"type": "auto"}, "required": {"type": "any"}, "none": {"type": "none"}}
        request["tool_choice"] = modes.get(choice, {"type": "tool", "name": choice})
        request["tool_choice"]["disable_parallel_tool_use"] = single
        if schema:
            request["output_config"] = {"format": {"type": "json_schema", "schema": schema}}
        api = self.server.anthropic.messages
        if self.stream:
            with api.stream(**request) as stream:
                pieces = {}
                for event in stream:
                    if event.type == "content_block_delta" and "json" in event.delta.type:
                        pieces[event.index] = pieces.get(event.index, "") + event.delta.partial_json
                message = stream.get_final_message()
        else:
            message = api.create(**request)
            pieces = {
                i: json.dumps(b.input)
                for i, b in enumerate(message.content)
                if b.type == "tool_use"
            }
        blocks, usage = message.content, message.usage
        endings = {"end_turn": "stop", "tool_use": "tool_calls", "max_tokens": "length"}
        cached = usage.cache_read_input_tokens
        return Reply(
            "".join(block.thinking for block in blocks if block.type == "thinking"),
            "".join(block.text for block in blocks if block.type == "text"),
            list(_runnable((blocks[index].name, text) for index, text in pieces.items())),
            endings[message.stop_reason],
            (usage.input_tokens + cached, cached, usage.output_tokens),
            [{"role": "assistant", "content": [block.model_dump() for block in blocks]}],
            [blocks[index].id for index in pieces],
        )

    def results(self, pairs):
        blocks = [{"type": "tool_result", "tool_use_id": i, "content": text} for i, text in pairs]
        return [{"role": "user", "content": blocks}]

    def media(self, kind, url):
        _, inline, data = url.partition(";base64,")
        source = {"type": "base64", "media_type": "image/png", "data": data}
        return {"type": kind, "source": source if inline else {"type": "url", "url": url}}


def _listed(history):
    return [{"role": "user", "content": history}] if isinstance(history, str) else history


DIALECTS = [ChatCompletions, Responses, Messages]
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}
