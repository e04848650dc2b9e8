"""llama-server's own routes for raw prompts: /completion and /infill."""
# ruff: noqa: RUF012 (msgspec copies a mutable default for each instance)

from collections.abc import Sequence
from typing import Any

from capyflash.engine.request import FinishReason
from capyflash.frontend.events import Event, Finished, Progress, Score, Text
from capyflash.frontend.fields import JsonObject, validate
from capyflash.frontend.prepare import Frontend
from capyflash.frontend.tokenizer import Tokenizer
from capyflash.server.failures import Failure
from capyflash.server.protocols.base import (
    KEEP_ALIVE,
    Context,
    Frames,
    Json,
    ParsedRequest,
    Protocol,
    Writer,
    score_json,
)
from capyflash.server.protocols.choices import ChoicesRequest
from capyflash.server.protocols.raw_prompts import (
    FillInTheMiddle,
    RawPrompt,
    encode_prompts,
    read_prompts,
)

_RANDOM_SEEDS = (-1, 2**32 - 1)


class _Request(ChoicesRequest, kw_only=True):
    prompt: Any = None
    return_tokens: bool = False
    response_fields: list[str] = []


class _OtherFile(JsonObject):
    text: str
    filename: str = "tmp"


class _InfillRequest(_Request, kw_only=True):
    input_prefix: str | list[str | int]
    input_suffix: str | list[str | int]
    input_extra: list[_OtherFile] = []
    prompt: str = ""


def read_completion(body: Any, frontend: Frontend, context: Context) -> ParsedRequest:
    request = validate(body, _Request)
    return _parsed(request, read_prompts(request.prompt, request.n), [], frontend, context)


def read_infill(body: Any, frontend: Frontend, context: Context) -> ParsedRequest:
    request, filler = validate(body, _InfillRequest), FillInTheMiddle(frontend, "input_suffix")
    prefix, suffix = (
        [side] if isinstance(side, str) else side
        for side in (request.input_prefix, request.input_suffix)
    )
    files = [(file.filename, file.text) for file in request.input_extra]
    prompt = [*filler.prompt(prefix, suffix, files), *filler.as_text([request.prompt])]
    return _parsed(request, [prompt], filler.stop_tokens, frontend, context)


def _parsed(
    request: _Request,
    prompts: list[RawPrompt],
    stop_tokens: list[int],
    frontend: Frontend,
    context: Context,
) -> ParsedRequest:
    options = request.options(
        frontend,
        context,
        # On these routes a negative temperature is greedy, and a top-k of 0 keeps every token.
        temperature=request.temperature and max(request.temperature, 0.0),
        top_k=-1 if request.top_k == 0 else request.top_k,
        seed=None if request.seed in _RANDOM_SEEDS else request.seed,
        stop_token_ids=request.stop_token_ids + stop_tokens,
        top_logprobs=request.n_probs or None,
    )
    names = ("temperature", "top_k", "top_p", "min_p", "seed", "stop", "ignore_eos", "n_probs")
    settings = {name: getattr(request, name) for name in names if name in request.raw}
    limit = -1 if request.max_tokens is None else request.max_tokens
    settings |= {"n_predict": limit, "max_tokens": limit, "n_ctx": context.max_context}
    writer = LlamaServerWriter(request, context.model_id, settings)
    encoded = encode_prompts(frontend, prompts, start=True)
    return ParsedRequest(encoded, options, writer, request.kept_tokens(context))


class LlamaServerWriter(Writer):
    names_events = False

    def __init__(self, request: _Request, model: str, settings: Json) -> None:
        super().__init__(model, request.stream, request.n)
        self._settings = settings
        self._scored = request.n_probs > 0
        self._returns_tokens = request.return_tokens
        self._response_fields = request.response_fields
        self._live_timings = request.timings_per_token
        self._live_progress = request.return_progress
        self._prompt_texts: list[str] = []
        self._tokens_sent: list[int] = []
        self._scores_sent: list[int] = []

    def set_prompts(self, prompts: Sequence[Sequence[int]], tokenizer: Tokenizer) -> None:
        super().set_prompts(prompts, tokenizer)
        self._prompt_texts = [tokenizer.decode(prompt) for prompt in prompts]
        self._tokens_sent, self._scores_sent = [0] * len(self.replies), [0] * len(self.replies)

    def begin(self) -> Frames:
        yield from ()

    def write(self, choice: int, event: Event) -> Frames:
        if not self.stream:
            return
        match event:
            case Progress() if self._live_progress:
                yield self._chunk(choice, "") | {"prompt_progress": self.progress(choice, event)}
            case Text(text):
                yield self._chunk(choice, text)
            case Finished():
                yield self._selected(self._chunk(choice, "") | self._stop_fields(choice))

    def keep_alive(self) -> Frames:
        yield KEEP_ALIVE

    def end(self) -> Frames:
        yield from ()

    def fail(self, failure: Failure, request_id: str) -> Frames:
        yield failure.for_openai()

    def body(self) -> Json | list[Json]:
        results = []
        for choice, reply in enumerate(self.replies):
            result = self._chunk(choice, reply.text) | self._stop_fields(choice)
            results.append(
                self._selected(result | ({} if self._returns_tokens else {"tokens": []}))
            )
        return results if len(results) > 1 else results[0]

    def _chunk(self, choice: int, text: str) -> Json:
        """`text`, with the tokens that have come since the last chunk."""
        reply = self.replies[choice]
        chunk = {
            "index": choice,
            "content": text,
            "tokens": reply.token_ids[self._tokens_sent[choice] :],
            "stop": False,
            "id_slot": -1,
            "tokens_predicted": reply.tokens,
            "tokens_evaluated": self.prompt_length(choice),
        }
        if self._scored:
            scores = reply.scores[self._scores_sent[choice] :]
            chunk["completion_probabilities"] = [_probabilities(score) for score in scores]
        if self._live_timings:
            chunk["timings"] = self.live_timings(choice)
        self._tokens_sent[choice], self._scores_sent[choice] = reply.tokens, len(reply.scores)
        return chunk

    def _stop_fields(self, choice: int) -> Json:
        reply = self.replies[choice]
        assert reply.finished is not None
        outcome, word = reply.finished.outcome, reply.finished.stop_string
        return {
            "stop": True,
            "stop_type": "limit" if reply.finished.truncated else "word" if word else "eos",
            "stopping_word": word or "",
            "truncated": outcome.finish_reason == FinishReason.CONTEXT_CAPACITY,
            "has_new_line": "\n" in reply.text,
            "id_slot": -1 if outcome.id_slot is None else outcome.id_slot,
            "model": self.model,
            "prompt": self._prompt_texts[choice // self.choices],
            "generation_settings": self._settings,
            "tokens_cached": outcome.cached_tokens,
            "timings": self.final_timings(choice),
        }

    def _selected(self, result: Json) -> Json:
        """Only the `response_fields`, if any were named. A slash leads into an object."""
        selected = {}
        for path in self._response_fields:
            value: Any = result
            for key in path.split("/"):
                value = value.get(key) if isinstance(value, dict) else None
            if value is not None:
                selected[path] = value
        return selected if self._response_fields else result


def _probabilities(score: Score) -> Json:
    entry = score_json(score)
    for other, token in zip(entry["top_logprobs"], score.top_ids, strict=True):
        other["id"] = token
    return entry | {"id": score.id}


COMPLETION = Protocol(read_completion, "prompt")
INFILL = Protocol(read_infill, "input_prefix")
