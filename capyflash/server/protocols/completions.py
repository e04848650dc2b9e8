"""OpenAI's Completions: one raw prompt, with no template and no parsing of the reply."""

from capyflash.frontend.events import Event, Score, Text
from capyflash.frontend.fields import Fields
from capyflash.frontend.options import Options
from capyflash.frontend.tokenizer import Tokenizer
from capyflash.server.protocols import shared_fields as shared
from capyflash.server.protocols.base import Ask, Context, Frames, Json, Protocol, score_json
from capyflash.server.protocols.choices import ChoicesWriter


def read(body: Fields, context: Context) -> Ask:
    model = shared.check_model(body, context)
    if body.text("suffix"):
        raise body.invalid("suffix", "is not supported")
    if (body.integer("best_of") or 1) > (body.integer("n") or 1):
        raise body.invalid("best_of", "is not supported; use n")
    logprobs = body.get("logprobs")
    top = (0 if logprobs else None) if isinstance(logprobs, bool) else body.integer("logprobs")
    if body.flag("echo") and top is not None:
        raise body.invalid("logprobs", "cannot be combined with echo: a prompt has none")
    options = Options(
        **shared.read_sampling(body),
        max_new=shared.read_output_limit(body, "max_tokens"),
        stop=shared.read_stops(body, "stop"),
        top_logprobs=top,
        output_format=shared.read_format(body, body.object("response_format")),
    )
    prompt = _read_prompt(body)
    echo = prompt if body.flag("echo") else ""
    return Ask(prompt, options, CompletionWriter(body, model, top is not None, echo))


def _read_prompt(body: Fields) -> str | list[int]:
    prompt = body.get("prompt")
    if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str | list):
        prompt = prompt[0]
    is_ids = isinstance(prompt, list) and all(type(token) is int for token in prompt)
    if not prompt or not (isinstance(prompt, str) or is_ids):
        problem = "must be one non-empty string or array of token ids"
        raise body.invalid("prompt", problem, "invalid_prompt")
    read: str | list[int] = prompt
    return read


class CompletionWriter(ChoicesWriter):
    id_prefix = "cmpl-"
    whole_kind = chunk_kind = "text_completion"

    def __init__(self, body: Fields, model: str, scored: bool, echo: str | list[int]) -> None:
        super().__init__(body, model, scored)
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
