"""Anthropic's Messages: the reply."""

import json

from capyflash.engine.request import FinishReason
from capyflash.frontend.events import (
    CallArguments,
    CallEnd,
    CallStart,
    Event,
    Finished,
    Progress,
    Reasoning,
    Text,
)
from capyflash.server.failures import Failure
from capyflash.server.protocols.base import KEEP_ALIVE, Frames, Json, Writer, as_signature, new_id


class MessagesWriter(Writer):
    def __init__(self, model: str, stream: bool, shows_thinking: bool) -> None:
        super().__init__(model, stream)
        self._id = new_id("msg_")
        self._shows_thinking = shows_thinking
        self._started = False
        self._content: list[Json] = []
        self._block: Json | None = None
        self._pieces: list[str] = []

    def begin(self) -> Frames:
        """Nothing yet: clients take their usage from `message_start`, which admission settles."""
        yield from ()

    def write(self, choice: int, event: Event) -> Frames:
        match event:
            case Progress() if not self._started:
                self._started = True
                yield {"type": "message_start", "message": self._message()}
            case Reasoning(text):
                yield from self._continue({"type": "thinking", "thinking": "", "signature": ""})
                self._pieces.append(text)
                if self._shows_thinking:
                    yield self._delta("thinking_delta", thinking=text)
            case Text(text):
                yield from self._continue({"type": "text", "text": ""})
                self._pieces.append(text)
                yield self._delta("text_delta", text=text)
            case CallStart(name):
                call = {"type": "tool_use", "id": new_id("toolu_"), "name": name, "input": {}}
                yield from self._continue(call)
            case CallArguments(text):
                self._pieces.append(text)
                yield self._delta("input_json_delta", partial_json=text)
            case CallEnd() | Finished():
                yield from self._close(cut=isinstance(event, Finished) and event.call_cut)

    def keep_alive(self) -> Frames:
        yield KEEP_ALIVE
        yield {"type": "ping"}

    def end(self) -> Frames:
        totals = {"usage": self._usage(), "timings": self.final_timings()}
        yield {"type": "message_delta", "delta": self._stop_fields(), **totals}
        yield {"type": "message_stop"}

    def fail(self, failure: Failure, request_id: str) -> Frames:
        yield failure.for_anthropic(request_id)

    def body(self) -> Json:
        return self._message() | self._stop_fields() | {"timings": self.final_timings()}

    def _continue(self, block: Json) -> Frames:
        """Starts `block`, unless one of its type is open."""
        if self._block is None or self._block["type"] != block["type"]:
            yield from self._close()
            self._block = block
            index = len(self._content)
            yield {"type": "content_block_start", "index": index, "content_block": block}

    def _close(self, cut: bool = False) -> Frames:
        block, text = self._block, "".join(self._pieces)
        if block is None:
            return
        if block["type"] == "thinking":
            block.update(
                thinking=text if self._shows_thinking else "", signature=as_signature(text)
            )
            yield self._delta("signature_delta", signature=block["signature"])
        elif block["type"] == "text":
            block["text"] = text
        elif not cut:
            block["input"] = json.loads(text)
        yield {"type": "content_block_stop", "index": len(self._content)}
        if not cut:  # A cut call is left out, since a client would run any `input` object.
            self._content.append(block)
        self._block, self._pieces = None, []

    def _delta(self, kind: str, **fields: str) -> Json:
        delta = {"type": kind, **fields}
        return {"type": "content_block_delta", "index": len(self._content), "delta": delta}

    def _message(self) -> Json:
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": self._content,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
        }

    def _usage(self) -> Json:
        return {
            "input_tokens": self.prompt_tokens - self.cached_tokens,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": self.cached_tokens,
            "output_tokens": self.output_tokens,
        }

    def _stop_fields(self) -> Json:
        finished = self.replies[0].finished
        assert finished is not None
        if finished.outcome.finish_reason == FinishReason.CONTEXT_CAPACITY:
            reason = "model_context_window_exceeded"
        elif finished.truncated:
            reason = "max_tokens"
        elif finished.calls:
            reason = "tool_use"
        else:
            reason = "end_turn" if finished.stop_string is None else "stop_sequence"
        stop_sequence = finished.stop_string if reason == "stop_sequence" else None
        return {"stop_reason": reason, "stop_sequence": stop_sequence}
