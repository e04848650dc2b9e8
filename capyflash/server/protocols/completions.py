"""OpenAI's Completions: one raw prompt, with no template and no parsing of the reply."""

from typing import Any

from capyflash.frontend.events import Event, Score, Text
from capyflash.frontend.fields import invalid, validate
from capyflash.frontend.tokenizer import Tokenizer
from capyflash.server.protocols.base import Ask, Context, Frames, Json, Protocol, score_json
from capyflash.server.protocols.choices import ChoicesRequest, ChoicesWriter


class _Request(ChoicesRequest):
    prompt: Any = None
    suffix: str = ""
    best_of: int = 1
    logprobs: bool | int = False
    echo: bool = False


def read(body: Any, context: Context) -> Ask:
    request = validate(body, _Request)
    request.check_model(context)
    if request.suffix:
        raise request.invalid("suffix", "is not supported")
    if request.best_of > request.n:
        raise request.invalid("best_of", "is not supported; use n")
    logprobs = request.logprobs
    top = (0 if logprobs else None) if isinstance(logprobs, bool) else logprobs
    if request.echo and top is not None:
        raise request.invalid("logprobs", "cannot be combined with echo: a prompt has none")
    options = request.options(
        request.response_format, request.max_tokens, request.stop, top_logprobs=top
    )
    prompt = _read_prompt(request.prompt)
    echo = prompt if request.echo else ""
    return Ask(prompt, options, CompletionWriter(request, context.model_id, top is not None, echo))


def _read_prompt(prompt: Any) -> str | list[int]:
    if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str | list):
        prompt = prompt[0]
    is_ids = isinstance(prompt, list) and all(type(token) is int for token in prompt)
    if not prompt or not (isinstance(prompt, str) or is_ids):
        problem = "must be one non-empty string or array of token ids"
        raise invalid("prompt", problem, "invalid_prompt")
    read: str | list[int] = prompt
    return read


class CompletionWriter(ChoicesWriter):
    id_prefix = "cmpl-"
    whole_kind = chunk_kind = "text_completion"

    def __init__(self, request: _Request, model: str, scored: bool, echo: str | list[int]) -> None:
        super().__init__(request, model, scored)
        self._echo = echo
        self._offsets = [0] * len(self.replies)

    def know_prompt(self, prompt: list[int], tokenizer: Tokenizer) -> None:
        super().know_prompt(prompt, tokenizer)
        if isinstance(self._echo, list):
            self._echo = tokenizer.decode(prompt)

    def begin(self) -> Frames:
        for choice in range(len(self.replies)) if self._echo else ():
            yield self.chunk(choice, {"text": self._echo})

    def delta(self, choice: int, event: Event | None) -> Json | None:
        if isinstance(event, Text):
            return {"text": event.text}
        return {"text": ""} if event is None else None

    def whole(self, choice: int) -> Json:
        return {"text": f"{self._echo}{self.replies[choice].text}"}

    def logprobs(self, choice: int, scores: list[Score]) -> Json:
        entries = [score_json(score) for score in scores]
        offsets = []
        for score in scores:
            offsets.append(self._offsets[choice])
            self._offsets[choice] += sum(byte & 0xC0 != 0x80 for byte in score.token)
        tops = [entry["top_logprobs"] for entry in entries]
        return {
            "tokens": [entry["token"] for entry in entries],
            "token_logprobs": [entry["logprob"] for entry in entries],
            "top_logprobs": [{e["token"]: e["logprob"] for e in reversed(top)} for top in tops],
            "text_offset": offsets,
        }


COMPLETIONS = Protocol(read, "prompt", {"top_logprobs": "logprobs"})
