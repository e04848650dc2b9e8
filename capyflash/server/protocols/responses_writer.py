"""OpenAI's Responses: the reply."""

import json
import re
from dataclasses import dataclass
from typing import Any

import msgspec

from capyflash.frontend.events import (
    CallArguments,
    CallEnd,
    CallStart,
    Event,
    Finished,
    Reasoning,
    Text,
)
from capyflash.server.failures import Failure
from capyflash.server.protocols.base import (
    KEEP_ALIVE,
    Frames,
    Json,
    Writer,
    as_signature,
    new_id,
    score_json,
)
from capyflash.server.store import ResponseStore, StoredResponse

_PART_TYPES = {"reasoning": "reasoning_text", "message": "output_text"}
_CALL_EVENTS = {
    "function_call": ("function_call_arguments", "arguments"),
    "custom_tool_call": ("custom_tool_call_input", "input"),
}
_STRING_PIECE = re.compile(r'(?:[^"\\]|\\.)*')


@dataclass(frozen=True)
class Callee:
    name: str
    namespace: str = ""
    custom: bool = False


class ResponsesWriter(Writer):
    streams_overflow = True  # Codex compacts its history only on seeing it in `response.failed`.

    def __init__(
        self,
        model: str,
        stream: bool,
        *,
        echo: dict[str, bytes],
        callees: dict[str, Callee],
        signs_reasoning: bool,
        items: bytes | None,
        item_ids: list[str],
    ) -> None:
        """`echo` and `items` are large, so the worker encodes them. No `items` means no storing."""
        super().__init__(model, stream)
        self._id = new_id("resp_")
        self._echo = echo
        self._callees = callees
        self._signs_reasoning = signs_reasoning
        self._input_items, self._input_ids = items, item_ids
        self._sequence_number = -1
        self._output: list[Json] = []
        self._item: Json = {}
        self._pieces: list[str] = []
        self._custom_input = _CustomInput()
        self._logprobs: list[Json] = []
        self._scores_sent = 0

    def begin(self) -> Frames:
        yield self._event("created", response=self._response("in_progress"))
        yield self._event("in_progress", response=self._response("in_progress"))

    def write(self, choice: int, event: Event) -> Frames:
        match event:
            case Reasoning(text):
                yield from self._write_text("reasoning", text)
            case Text(text):
                yield from self._write_text("message", text)
            case CallStart(name):
                yield from self._open(self._call_item(name))
            case CallArguments(text):
                custom = self._item["type"] == "custom_tool_call"
                if delta := self._custom_input.feed(text) if custom else text:
                    self._pieces.append(delta)
                    name, _ = _CALL_EVENTS[self._item["type"]]
                    yield self._item_event(f"{name}.delta", delta=delta)
            case CallEnd():
                yield from self._close("completed")
            case Finished():
                yield from self._close("incomplete" if event.truncated else "completed")

    def keep_alive(self) -> Frames:
        yield KEEP_ALIVE
        yield self._event("in_progress", response=self._response("in_progress"))

    def end(self) -> Frames:
        response = self.body()
        yield self._event(response["status"], response=response)

    def fail(self, failure: Failure, request_id: str) -> Frames:
        error = {"code": failure.code, "message": failure.message}
        yield self._event("failed", response=self._response("failed") | {"error": error})

    def body(self) -> Json:
        finished = self.replies[0].finished
        assert finished is not None
        response = self._response("incomplete" if finished.truncated else "completed")
        if finished.truncated:
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        response["usage"] = {
            "input_tokens": self.prompt_tokens,
            "input_tokens_details": {"cached_tokens": self.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": self.output_tokens,
            "output_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
            "total_tokens": self.prompt_tokens + self.output_tokens,
        }
        return response | {"timings": self.final_timings()}

    def save(self, store: ResponseStore) -> None:
        if self._input_items is not None:
            response, output = map(msgspec.json.encode, (self.body(), self._output))
            ids = (self._input_ids, [item["id"] for item in self._output])
            store.put(self._id, StoredResponse(response, self._input_items, output, *ids))

    def _write_text(self, kind: str, text: str) -> Frames:
        if self._item.get("type") != kind:
            reasoning = {"id": new_id("rs_"), "summary": []}
            own = reasoning if kind == "reasoning" else {"id": new_id("msg_"), "role": "assistant"}
            yield from self._open({"type": kind, **own, "content": []})
            yield self._item_event("content_part.added", content_index=0, part=self._part(""))
        self._pieces.append(text)
        scored = {"logprobs": self._new_logprobs()} if kind == "message" else {}
        yield self._item_event(f"{_PART_TYPES[kind]}.delta", content_index=0, delta=text, **scored)

    def _call_item(self, qualified_name: str) -> Json:
        callee = self._callees.get(qualified_name, Callee(qualified_name))
        kind, prefix = ("custom_tool_call", "ctc_") if callee.custom else ("function_call", "fc_")
        item = {"type": kind, "id": new_id(prefix), "call_id": new_id("call_"), "name": callee.name}
        if callee.namespace:
            item["namespace"] = callee.namespace
        self._custom_input = _CustomInput()
        return item | {_CALL_EVENTS[kind][1]: ""}

    def _open(self, item: Json) -> Frames:
        yield from self._close("completed")
        self._item = item | {"status": "in_progress"}
        yield self._event("output_item.added", output_index=len(self._output), item=self._item)

    def _close(self, status: str) -> Frames:
        item, text = self._item, "".join(self._pieces)
        if not item:
            return
        item["status"] = status
        if item["type"] in _PART_TYPES:
            yield from self._close_text(text)
        else:
            name, key = _CALL_EVENTS[item["type"]]
            item[key] = text
            if status == "completed":
                yield self._item_event(f"{name}.done", name=item["name"], **{key: text})
        # Clients run a call when its item is done, so one that was cut off never is.
        if status == "completed" or item["type"] in _PART_TYPES:
            yield self._event("output_item.done", output_index=len(self._output), item=item)
        self._output.append(item)
        self._item, self._pieces, self._logprobs = {}, [], []

    def _close_text(self, text: str) -> Frames:
        item, part = self._item, self._part(text)
        item["content"] = [part]
        if item["type"] == "reasoning" and self._signs_reasoning:
            item["encrypted_content"] = as_signature(text)
        scored = {"logprobs": self._logprobs} if item["type"] == "message" else {}
        yield self._item_event(f"{part['type']}.done", content_index=0, text=text, **scored)
        yield self._item_event("content_part.done", content_index=0, part=part)

    def _part(self, text: str) -> Json:
        part: Json = {"type": _PART_TYPES[self._item["type"]], "text": text}
        if self._item["type"] == "message":
            part.update(annotations=[], logprobs=self._logprobs)
        return part

    def _new_logprobs(self) -> list[Json]:
        new = [score_json(score) for score in self.replies[0].scores[self._scores_sent :]]
        self._scores_sent += len(new)
        self._logprobs += new
        return new

    def _item_event(self, kind: str, **fields: Any) -> Json:
        return self._event(kind, item_id=self._item["id"], output_index=len(self._output), **fields)

    def _event(self, kind: str, **fields: Any) -> Json:
        self._sequence_number += 1
        return {"type": f"response.{kind}", "sequence_number": self._sequence_number, **fields}

    def _response(self, status: str) -> Json:
        return {
            "id": self._id,
            "object": "response",
            "created_at": self.created,
            "status": status,
            "model": self.model,
            "output": self._output,
            "error": None,
            "incomplete_details": None,
            "usage": None,
            **{key: msgspec.Raw(value) for key, value in self._echo.items()},
        }


class _CustomInput:
    """The raw text of a call's first parameter, out of the pieces of its JSON arguments."""

    def __init__(self) -> None:
        self._pieces_seen = 0
        self._ended = False

    def feed(self, piece: str) -> str:
        self._pieces_seen += 1
        if self._pieces_seen == 1 or self._ended:  # The first piece is the key.
            return ""
        if self._pieces_seen == 2:
            if not piece.startswith('"'):  # A misnamed parameter has no type, so comes whole.
                self._ended = True
                return piece
            piece = piece[1:]
        inside = _STRING_PIECE.match(piece)
        assert inside is not None
        self._ended = inside.end() < len(piece)
        return str(json.loads(f'"{inside[0]}"'))
