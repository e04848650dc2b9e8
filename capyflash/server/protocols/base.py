"""What a protocol is: a reader of requests, and a writer of replies."""

import base64
import re
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec

from capyflash.errors import RequestError
from capyflash.frontend.events import Event, Progress, Score, Transcript
from capyflash.frontend.options import Options
from capyflash.frontend.prepare import Prompt
from capyflash.frontend.tokenizer import Tokenizer
from capyflash.server.failures import Failure
from capyflash.server.store import ResponseStore, StoredResponse

Json = dict[str, Any]
Frames = Iterator[Json | bytes]
"""Server-sent events: objects to encode at once, or bytes to send as they are."""

KEEP_ALIVE = b": keep-alive\n\n"
_SEAL = "ninfer-reasoning.v1:"
_LEAST_LOGPROB = -9999.0


class Writer(ABC):
    """Made by a worker with what the reply must echo. It hears every event, streamed or not."""

    names_events = True
    streams_overflow = False
    """Whether a stream reports a prompt that is too long as an event instead of a status."""

    def __init__(self, model: str, stream: bool, choices: int = 1) -> None:
        self.model = model
        self.stream = stream
        self.created = int(time.time())
        self.replies = [Transcript() for _ in range(choices)]
        self.prompt_tokens = 0
        self.cached_tokens = 0

    def know_prompt(self, prompt: list[int], tokenizer: Tokenizer) -> None:
        self.prompt_tokens = len(prompt)

    def hear(self, choice: int, event: Event) -> Frames:
        self.replies[choice].add(event)
        if isinstance(event, Progress) and choice == 0:
            self.cached_tokens = event.cached
        return self.write(choice, event)

    def encode(self, frames: Frames) -> bytes:
        return b"".join(f if isinstance(f, bytes) else self._encode(f) for f in frames)

    def _encode(self, frame: Json) -> bytes:
        name = b"event: %b\n" % frame["type"].encode() if self.names_events else b""
        return b"%bdata: %b\n\n" % (name, msgspec.json.encode(frame))

    @abstractmethod
    def begin(self) -> Frames: ...

    @abstractmethod
    def write(self, choice: int, event: Event) -> Frames: ...

    @abstractmethod
    def keep_alive(self) -> Frames:
        """A real event, since some clients' idle timers ignore comments."""

    @abstractmethod
    def end(self) -> Frames: ...

    @abstractmethod
    def fail(self, failure: Failure, request_id: str) -> Frames: ...

    @abstractmethod
    def body(self) -> Json:
        """The whole reply, once every choice has finished."""

    def save(self, store: ResponseStore) -> None:  # noqa: B027
        """Called once every choice has finished, before the client hears of it."""

    @property
    def output_tokens(self) -> int:
        return sum(reply.tokens for reply in self.replies)

    @property
    def reasoning_tokens(self) -> int:
        return sum(reply.finished.reasoning_tokens for reply in self.replies if reply.finished)

    def final_timings(self) -> Json:
        """Those of the first choice."""
        finished = self.replies[0].finished
        assert finished is not None
        outcome = finished.outcome
        drafts = {"draft_n": outcome.drafted, "draft_n_accepted": outcome.accepted}
        timings = self.timings(outcome.prefill_seconds, outcome.decode_seconds)
        return timings | drafts if outcome.drafted else timings

    def timings(self, prefill_seconds: float, decode_seconds: float) -> Json:
        """In llama.cpp's names. The first output token comes from the prefill."""
        computed, predicted = self.prompt_tokens - self.cached_tokens, self.replies[0].tokens
        return {
            "cache_n": self.cached_tokens,
            **_phase("prompt", computed, computed, prefill_seconds),
            **_phase("predicted", predicted, max(predicted - 1, 0), decode_seconds),
        }


def _phase(name: str, tokens: int, timed: int, seconds: float) -> Json:
    return {
        f"{name}_n": tokens,
        f"{name}_ms": 1000 * seconds,
        f"{name}_per_token_ms": 1000 * seconds / timed if timed else 0.0,
        f"{name}_per_second": timed / seconds if seconds else 0.0,
    }


@dataclass(frozen=True)
class Ask:
    """The one request that every protocol is read into."""

    prompt: Prompt
    options: Options
    writer: Writer


@dataclass(frozen=True)
class Context:
    """What a reader knows besides the body."""

    model_id: str
    previous: StoredResponse | None = None


@dataclass(frozen=True)
class Protocol:
    read: Callable[[Any, Context], Ask]
    prompt_field: str
    spelling: Mapping[str, str] = field(default_factory=dict)
    """This protocol's names for the fields that the layers below blame."""

    def respelled(self, error: RequestError) -> RequestError:
        if error.code == "context_length_exceeded":  # Clients know this error by its wording.
            return RequestError(str(error), error.code, self.prompt_field)
        if error.param is None or error.param not in self.spelling:
            return error
        name = self.spelling[error.param]
        return RequestError(re.sub(f"^{error.param}", name, str(error)), error.code, name)


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def sealed(reasoning: str) -> str:
    """Reasoning in a form that clients hand back untouched, even those that drop its text."""
    return _SEAL + base64.b64encode(reasoning.encode()).decode()


def unsealed(seal: str | None) -> str:
    """Empty for another server's seal."""
    if seal is None or not seal.startswith(_SEAL):
        return ""
    try:
        return base64.b64decode(seal.removeprefix(_SEAL)).decode(errors="replace")
    except ValueError:
        return ""


def score_json(score: Score) -> Json:
    top = [token_json(token, logprob) for token, logprob in score.top]
    return token_json(score.token, score.logprob) | {"top_logprobs": top}


def token_json(token: bytes, logprob: float) -> Json:
    text = token.decode(errors="replace")
    return {"token": text, "logprob": max(logprob, _LEAST_LOGPROB), "bytes": list(token)}
