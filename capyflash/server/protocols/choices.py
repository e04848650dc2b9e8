"""What OpenAI's Chat Completions and Completions share: numbered choices, in chunks or whole."""
# ruff: noqa: RUF012 (msgspec copies a mutable default for each instance)

import time
from abc import abstractmethod
from typing import Annotated

from msgspec import Meta

from capyflash.frontend.events import Event, Finished, Progress, Score, Token, Transcript
from capyflash.frontend.fields import JsonObject
from capyflash.server.failures import Failure
from capyflash.server.protocols.base import KEEP_ALIVE, Frames, Json, Writer, new_id
from capyflash.server.protocols.generation import Format, Generation, Limit

_DONE = b"data: [DONE]\n\n"


class _StreamOptions(JsonObject):
    include_usage: bool = False


class ChoicesRequest(Generation):
    n: Annotated[int, Meta(ge=1, le=16)] = 1
    max_tokens: Limit | None = None
    stop: str | list[str] = []
    response_format: Format | None = None
    stream_options: _StreamOptions | None = None
    timings_per_token: bool = False
    return_progress: bool = False


class ChoicesWriter(Writer):
    names_events = False
    id_prefix: str
    whole_kind: str
    chunk_kind: str

    def __init__(self, request: ChoicesRequest, model: str, scored: bool) -> None:
        super().__init__(model, request.stream, request.n)
        self._id = new_id(self.id_prefix)
        self._scored = scored
        self._usage_chunk = bool(request.stream_options and request.stream_options.include_usage)
        self._live_timings = request.timings_per_token
        self._live_progress = request.return_progress
        self._scores_sent = [0] * request.n
        self._admitted_at = self._first_token_at = 0.0

    @abstractmethod
    def delta(self, choice: int, event: Event | None) -> Json | None:
        """A choice's fields in the chunk for `event`, if it has one. None asks for empty ones."""

    @abstractmethod
    def whole(self, choice: int) -> Json: ...

    @abstractmethod
    def logprobs(self, choice: int, scores: list[Score]) -> Json: ...

    def write(self, choice: int, event: Event) -> Frames:
        if isinstance(event, Progress):
            self._admitted_at = self._admitted_at or time.monotonic()
            if self._live_progress and choice == 0:
                yield self.chunk(0, self._empty(0)) | {"prompt_progress": self._progress(event)}
        elif isinstance(event, Token):
            self._first_token_at = self._first_token_at or time.monotonic()
        elif isinstance(event, Finished):
            chunk = self.chunk(choice, self._empty(choice), _finish_reason(self.replies[choice]))
            last = all(reply.finished for reply in self.replies) and not self._usage_chunk
            yield chunk | self._closing() if last else chunk
        elif self.stream and (delta := self.delta(choice, event)) is not None:
            yield self.chunk(choice, delta)

    def keep_alive(self) -> Frames:
        yield KEEP_ALIVE
        choice = next(i for i, reply in enumerate(self.replies) if not reply.finished)
        yield self.chunk(choice, self._empty(choice))

    def end(self) -> Frames:
        if self._usage_chunk:
            yield self._envelope(self.chunk_kind, []) | self._totals()
        yield _DONE

    def fail(self, failure: Failure, request_id: str) -> Frames:
        yield failure.for_openai()
        yield _DONE

    def body(self) -> Json:
        choices = [
            self._choice(i, self.whole(i), reply.scores, _finish_reason(reply))
            for i, reply in enumerate(self.replies)
        ]
        return self._envelope(self.whole_kind, choices) | self._totals()

    def chunk(self, choice: int, fields: Json, finish_reason: str | None = None) -> Json:
        scores = self.replies[choice].scores[self._scores_sent[choice] :] if self.stream else []
        self._scores_sent[choice] += len(scores)
        chunk = self._envelope(
            self.chunk_kind, [self._choice(choice, fields, scores, finish_reason)]
        )
        if self._live_timings:
            now = time.monotonic()
            first = self._first_token_at or now
            chunk["timings"] = self.timings(first - (self._admitted_at or first), now - first)
        return chunk

    def _choice(self, index: int, fields: Json, scores: list[Score], reason: str | None) -> Json:
        scored = self._scored and (scores or not self.stream)
        logprobs = self.logprobs(index, scores) if scored else None
        return {"index": index, **fields, "logprobs": logprobs, "finish_reason": reason}

    def _empty(self, choice: int) -> Json:
        return self.delta(choice, None) or {}

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        head = {"id": self._id, "object": kind, "created": self.created, "model": self.model}
        return head | {"choices": choices}

    def _progress(self, progress: Progress) -> Json:
        return {
            "total": self.prompt_tokens,
            "cache": progress.cached,
            "processed": progress.done,
            "time_ms": round(1000 * (time.monotonic() - self._admitted_at)),
        }

    def _totals(self) -> Json:
        usage = {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.output_tokens,
            "total_tokens": self.prompt_tokens + self.output_tokens,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
        }
        return {"usage": usage} | self._closing()

    def _closing(self) -> Json:
        """The first choice's timings, and the slot that keeps its chat."""
        finished = self.replies[0].finished
        assert finished is not None
        outcome = finished.outcome
        slot = {"id_slot": outcome.id_slot, "session_digest": outcome.session_digest}
        return {"timings": self.final_timings()} | ({} if outcome.id_slot is None else slot)


def _finish_reason(reply: Transcript) -> str:
    assert reply.finished is not None
    if reply.finished.truncated:
        return "length"
    return "tool_calls" if reply.finished.calls else "stop"
