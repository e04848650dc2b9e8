"""What OpenAI's Chat Completions and Completions share: numbered choices, in chunks or whole."""

from abc import abstractmethod
from collections import Counter
from typing import Annotated

from msgspec import Meta

from capyflash.frontend.events import Event, Finished, Progress, PromptScore, Score, Transcript
from capyflash.frontend.fields import JsonObject
from capyflash.frontend.options import TopCount
from capyflash.server.failures import Failure
from capyflash.server.protocols.base import (
    KEEP_ALIVE,
    Context,
    Frames,
    Json,
    Writer,
    new_id,
    token_json,
)
from capyflash.server.protocols.generation import Generation

_DONE = b"data: [DONE]\n\n"


class _StreamOptions(JsonObject):
    include_usage: bool = False


class ChoicesRequest(Generation, kw_only=True):
    n: Annotated[int, Meta(ge=1, le=16)] = 1
    best_of: int = 1
    echo: bool = False
    n_probs: TopCount = 0
    prompt_logprobs: TopCount | None = None
    stream_options: _StreamOptions | None = None
    timings_per_token: bool = False
    return_progress: bool = False

    def check(self, context: Context) -> None:
        self.check_model(context)
        if self.best_of > self.n:
            raise self.invalid("best_of", "cannot pass n; ask for n choices and pick one")
        if self.prompt_logprobs is not None and self.stream:
            raise self.invalid("prompt_logprobs", "cannot be streamed; drop stream")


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
        self._lists_prompt_scores = request.prompt_logprobs is not None
        self._scores_sent = Counter[int]()

    @abstractmethod
    def delta(self, choice: int, event: Event | None) -> Json | None:
        """A choice's fields in the chunk for `event`, if it has one. None asks for empty ones."""

    @abstractmethod
    def whole(self, choice: int) -> Json: ...

    @abstractmethod
    def logprobs(self, choice: int, scores: list[Score]) -> Json: ...

    def write(self, choice: int, event: Event) -> Frames:
        if isinstance(event, Progress):
            if self._live_progress and choice % self.choices == 0:
                progress = {"prompt_progress": self.progress(choice, event)}
                yield self.chunk(choice, self._empty(choice)) | progress
        elif isinstance(event, Finished):
            chunk = self.chunk(choice, self._empty(choice), _finish_reason(self.replies[choice]))
            last = all(reply.finished for reply in self.replies) and not self._usage_chunk
            yield chunk | self._final_fields() if last else chunk
        elif self.stream and (delta := self.delta(choice, event)) is not None:
            yield self.chunk(choice, delta)

    def keep_alive(self) -> Frames:
        yield KEEP_ALIVE
        choice = next(i for i, reply in enumerate(self.replies) if not reply.finished)
        yield self.chunk(choice, self._empty(choice))

    def end(self) -> Frames:
        if self._usage_chunk:
            yield self.envelope(self.chunk_kind, []) | self._totals()
        yield _DONE

    def fail(self, failure: Failure, request_id: str) -> Frames:
        yield failure.for_openai()
        yield _DONE

    def body(self) -> Json:
        choices = [
            self._choice(i, self.whole(i), reply.scores, _finish_reason(reply))
            for i, reply in enumerate(self.replies)
        ]
        return self.envelope(self.whole_kind, choices) | self._totals()

    def chunk(self, choice: int, fields: Json, finish_reason: str | None = None) -> Json:
        scores = self.replies[choice].scores[self._scores_sent[choice] :] if self.stream else []
        self._scores_sent[choice] += len(scores)
        chunk = self.envelope(
            self.chunk_kind, [self._choice(choice, fields, scores, finish_reason)]
        )
        if self._live_timings:
            chunk["timings"] = self.live_timings(choice)
        return chunk

    def prompt_scores(self, choice: int) -> Json:
        """vLLM's `prompt_logprobs`, if the request has asked for them."""
        if not self._lists_prompt_scores:
            return {}
        return {"prompt_logprobs": [None, *map(_ranked, self.replies[choice].prompt_scores)]}

    def _choice(self, index: int, fields: Json, scores: list[Score], reason: str | None) -> Json:
        scored = self._scored and (scores or not self.stream)
        logprobs = self.logprobs(index, scores) if scored else None
        return {"index": index, **fields, "logprobs": logprobs, "finish_reason": reason}

    def _empty(self, choice: int) -> Json:
        return self.delta(choice, None) or {}

    def envelope(self, kind: str, choices: list[Json]) -> Json:
        head = {"id": self._id, "object": kind, "created": self.created, "model": self.model}
        return head | {"choices": choices}

    def _totals(self) -> Json:
        usage = {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.output_tokens,
            "total_tokens": self.prompt_tokens + self.output_tokens,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
        }
        return {"usage": usage} | self._final_fields()

    def _final_fields(self) -> Json:
        """The first choice's timings, and the slot that keeps its chat."""
        finished = self.replies[0].finished
        assert finished is not None
        outcome = finished.outcome
        slot = {"id_slot": outcome.id_slot, "session_digest": outcome.session_digest}
        return {"timings": self.final_timings()} | ({} if outcome.id_slot is None else slot)


def _ranked(scored: PromptScore) -> Json:
    """The prompt's token first, then the likeliest ones, by id."""
    score, ranked = scored.score, {}
    rows = [(score.id, score.token, score.logprob, scored.rank)]
    rows += [(score.top_ids[i], *other, i + 1) for i, other in enumerate(score.top)]
    for token_id, token, logprob, rank in rows:
        shown = token_json(token, logprob)
        entry = {"logprob": shown["logprob"], "rank": rank, "decoded_token": shown["token"]}
        ranked[str(token_id)] = entry
    return ranked


def _finish_reason(reply: Transcript) -> str:
    assert reply.finished is not None
    if reply.finished.truncated:
        return "length"
    return "tool_calls" if reply.finished.calls else "stop"
