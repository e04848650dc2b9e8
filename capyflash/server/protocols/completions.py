"""OpenAI's Completions: raw prompts, with no template and no parsing of the reply."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from capyflash.frontend.events import Event, Finished, PromptScore, Score, Text, Token
from capyflash.frontend.fields import validate
from capyflash.frontend.options import TopCount
from capyflash.frontend.prepare import Frontend
from capyflash.frontend.tokenizer import Tokenizer
from capyflash.server.protocols.base import (
    Context,
    Frames,
    Json,
    ParsedRequest,
    Protocol,
    score_json,
)
from capyflash.server.protocols.choices import ChoicesRequest, ChoicesWriter
from capyflash.server.protocols.raw_prompts import (
    FillInTheMiddle,
    RawPrompt,
    encode_prompts,
    read_prompts,
)


class _Request(ChoicesRequest):
    prompt: Any = None
    suffix: str = ""
    add_special_tokens: bool = True
    logprobs: bool | TopCount = False


def read(
    body: Any, frontend: Frontend, context: Context, unversioned: bool = False
) -> ParsedRequest:
    request = validate(body, _Request)
    request.check(context)
    top = request.logprobs
    top_count = (0 if top else request.n_probs or None) if isinstance(top, bool) else top
    if request.suffix and request.echo:
        raise request.invalid("suffix", "cannot be combined with echo")
    # With a suffix, an empty prompt asks for the start of a file.
    at_start = request.suffix and request.prompt in ("", None)
    prompts: list[RawPrompt] = [[]] if at_start else read_prompts(request.prompt, request.n)
    stop_tokens = request.stop_token_ids
    if request.suffix:
        filler = FillInTheMiddle(frontend, "suffix")
        prompts = [filler.prompt(prompt, [request.suffix]) for prompt in prompts]
        stop_tokens = stop_tokens + filler.stop_tokens
    echoed_top = top_count if request.echo else None
    options = request.options(
        frontend,
        context,
        stop_token_ids=stop_tokens,
        top_logprobs=top_count,
        prompt_logprobs=echoed_top if request.prompt_logprobs is None else request.prompt_logprobs,
    )
    kept = request.kept_tokens(context)
    writer = CompletionWriter(request, context.model_id, top_count is not None, unversioned)
    if request.echo and kept is None:
        writer.echo_as_written(prompts)
    return ParsedRequest(
        encode_prompts(frontend, prompts, request.add_special_tokens), options, writer, kept
    )


class CompletionWriter(ChoicesWriter):
    id_prefix = "cmpl-"
    whole_kind = chunk_kind = "text_completion"

    def __init__(self, request: _Request, model: str, scored: bool, unversioned: bool) -> None:
        super().__init__(request, model, scored)
        self._echoes = request.echo
        self._unversioned = unversioned
        self._prompt_texts: dict[int, str] = {}
        self._echoed: set[int] = set()
        self._offsets: list[int] = []

    def echo_as_written(self, prompts: list[RawPrompt]) -> None:
        """Decoding a prompt's tokens would add its BOS token and normalise its accents."""
        for index, (first, *others) in enumerate(prompts):
            if isinstance(first, str) and not others:
                self._prompt_texts[index] = first

    def set_prompts(self, prompts: Sequence[Sequence[int]], tokenizer: Tokenizer) -> None:
        super().set_prompts(prompts, tokenizer)
        self._offsets = [0] * len(self.replies)
        for index, prompt in enumerate(prompts) if self._echoes else ():
            if index not in self._prompt_texts:
                self._prompt_texts[index] = tokenizer.decode(prompt)
            # Nothing predicts a prompt's first token, so it has no log-probability.
            first = Score(tokenizer.token_bytes(prompt[0]), math.nan, [])
            for reply in self.replies[index * self.choices : (index + 1) * self.choices]:
                reply.scores.append(first)

    def begin(self) -> Frames:
        yield from ()

    def write(self, choice: int, event: Event) -> Frames:
        if self._echoes and isinstance(event, PromptScore):
            self.replies[choice].scores.append(event.score)
        if self._echoes and isinstance(event, Token | Finished) and choice not in self._echoed:
            self._echoed.add(choice)
            yield self.chunk(choice, {"text": self._echo(choice)})
        yield from super().write(choice, event)

    def delta(self, choice: int, event: Event | None) -> Json | None:
        if isinstance(event, Text):
            return {"text": event.text}
        return {"text": ""} if event is None else None

    def whole(self, choice: int) -> Json:
        return {"text": self._echo(choice) + self.replies[choice].text} | self.prompt_scores(choice)

    def envelope(self, kind: str, choices: list[Json]) -> Json:
        envelope = super().envelope(kind, choices)
        if self._unversioned and choices:
            # Clients of both OpenAI and llama-server post to /completions, so it suits both.
            envelope["content"] = choices[0]["text"]
            envelope["stop"] = choices[0]["finish_reason"] is not None
        return envelope

    def logprobs(self, choice: int, scores: list[Score]) -> Json:
        columns: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for score in scores:
            entry, predicted = score_json(score), not math.isnan(score.logprob)
            # Where two tokens print alike, the likelier one is listed.
            top = {other["token"]: other["logprob"] for other in reversed(entry["top_logprobs"])}
            columns["tokens"].append(entry["token"])
            columns["token_logprobs"].append(entry["logprob"] if predicted else None)
            columns["top_logprobs"].append(top if predicted else None)
            columns["text_offset"].append(self._offsets[choice])
            self._offsets[choice] += sum(byte & 0xC0 != 0x80 for byte in score.token)
        return columns

    def _echo(self, choice: int) -> str:
        return self._prompt_texts.get(choice // self.choices, "")


COMPLETIONS = Protocol(read, "prompt")
UNVERSIONED_COMPLETIONS = Protocol(partial(read, unversioned=True), "prompt")
