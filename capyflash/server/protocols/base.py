"""What a protocol is: a reader of requests, and a writer of replies."""

import base64
import re
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

from capyflash.errors import RequestError
from capyflash.frontend.events import Event, Progress, Score, Token, Transcript
from capyflash.frontend.options import Options
from capyflash.frontend.prepare import Frontend, Prompt
from capyflash.frontend.tokenizer import Tokenizer
from capyflash.server.failures import Failure
from capyflash.server.store import ResponseStore, StoredResponse

Json = dict[str, Any]
Frames = Iterator[Json | bytes]
"""Server-sent events: objects to encode at once, or bytes to send as they are."""

KEEP_ALIVE = b": keep-alive\n\n"
_SIGNATURE_PREFIX = "ninfer-reasoning.v1:"
_LEAST_LOGPROB = -9999.0


class Writer(ABC):
    """Turns events into one protocol's reply. A worker makes it, and it gets every event."""

    names_events = True
    streams_overflow = False
    """Whether a stream reports a prompt that is too long as an event instead of a status."""

    def __init__(self, model: str, stream: bool, choices: int = 1) -> None:
        self.model = model
        self.stream = stream
        self.choices = choices
        """How many replies each prompt gets. Those of one prompt are neighbours in `replies`."""
        self.created = int(time.time())
        self.replies: list[Transcript] = []
        self._prompt_lengths: list[int] = []
        self._cached: dict[int, int] = {}
        self._admitted_at: dict[int, float] = {}
        self._first_token_at: dict[int, float] = {}

    def set_prompts(self, prompts: Sequence[Sequence[int]], tokenizer: Tokenizer) -> None:
        self._prompt_lengths = [len(prompt) for prompt in prompts]
        self.replies = [Transcript() for _ in range(len(prompts) * self.choices)]

    def on_event(self, choice: int, event: Event) -> Frames:
        self.replies[choice].add(event)
        if isinstance(event, Progress):
            self._cached[choice] = event.cached
            self._admitted_at.setdefault(choice, time.monotonic())
        elif isinstance(event, Token):
            self._first_token_at.setdefault(choice, time.monotonic())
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
        """Sent when a stream is silent. Some clients' idle timers ignore SSE comments alone."""

    @abstractmethod
    def end(self) -> Frames: ...

    @abstractmethod
    def fail(self, failure: Failure, request_id: str) -> Frames: ...

    @abstractmethod
    def body(self) -> Json | list[Json]:
        """The whole reply, once every choice has finished."""

    def save(self, store: ResponseStore) -> None:  # noqa: B027
        """Called once every choice has finished, before the client is told."""

    def prompt_length(self, choice: int) -> int:
        return self._prompt_lengths[choice // self.choices]

    @property
    def prompt_tokens(self) -> int:
        """Each prompt counts once, however many choices it has."""
        return sum(self._prompt_lengths)

    @property
    def cached_tokens(self) -> int:
        return sum(count for choice, count in self._cached.items() if choice % self.choices == 0)

    @property
    def output_tokens(self) -> int:
        return sum(reply.tokens for reply in self.replies)

    @property
    def reasoning_tokens(self) -> int:
        return sum(reply.finished.reasoning_tokens for reply in self.replies if reply.finished)

    def progress(self, choice: int, progress: Progress) -> Json:
        return {
            "total": self.prompt_length(choice),
            "cache": progress.cached,
            "processed": progress.done,
            "time_ms": round(1000 * (time.monotonic() - self._admitted_at[choice])),
        }

    def live_timings(self, choice: int) -> Json:
        now = time.monotonic()
        first = self._first_token_at.get(choice, now)
        return self._timings(choice, first - self._admitted_at.get(choice, first), now - first)

    def final_timings(self, choice: int = 0) -> Json:
        finished = self.replies[choice].finished
        assert finished is not None
        outcome = finished.outcome
        drafts = {"draft_n": outcome.drafted, "draft_n_accepted": outcome.accepted}
        timings = self._timings(choice, outcome.prefill_seconds, outcome.decode_seconds)
        return timings | drafts if outcome.drafted else timings

    def _timings(self, choice: int, prefill_seconds: float, decode_seconds: float) -> Json:
        """In llama.cpp's names. The first output token comes from the prefill."""
        cached, predicted = self._cached.get(choice, 0), self.replies[choice].tokens
        computed = self.prompt_length(choice) - cached
        return {
            "cache_n": cached,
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
class ParsedRequest:
    """What every protocol's request is read into."""

    prompts: Sequence[Prompt]
    """One prompt of any kind, or several lists of token ids."""
    options: Options
    writer: Writer
    kept_tokens: slice | None = None
    """The part of each prompt to keep, if the client has asked for a cut."""


@dataclass(frozen=True)
class Context:
    """What a reader knows besides the body."""

    model_id: str
    max_context: int
    demands_model_id: bool = False
    previous: StoredResponse | None = None
    item_lists: tuple[bytes, ...] | None = None
    """JSON arrays that hold the stored items which the body refers to. None if not yet sought."""
    spelling: Mapping[str, str] = field(default_factory=dict)
    """The client's name for each field that it gave under an alias."""


@dataclass(frozen=True)
class Protocol:
    read: Callable[[Any, Frontend, Context], ParsedRequest]
    prompt_field: str

    def respelled(self, error: RequestError) -> RequestError:
        """The layers below blame `messages` or `prompt`, whatever this protocol calls it."""
        if error.code == "context_length_exceeded":  # Clients know this error by its wording.
            return RequestError(str(error), error.code, self.prompt_field)
        return respelled(error, {"messages": self.prompt_field})


def respelled(error: RequestError, spelling: Mapping[str, str]) -> RequestError:
    """The same error, with the field under the name that the client knows."""
    if error.param is None or error.param not in spelling:
        return error
    name = spelling[error.param]
    return RequestError(re.sub(f"^{re.escape(error.param)}", name, str(error)), error.code, name)


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def as_signature(reasoning: str) -> str:
    """Reasoning in a form that clients hand back untouched, even those that drop its text."""
    return _SIGNATURE_PREFIX + base64.b64encode(reasoning.encode()).decode()


def from_signature(signature: str | None) -> str:
    """Empty for another server's signature."""
    if signature is None or not signature.startswith(_SIGNATURE_PREFIX):
        return ""
    try:
        return base64.b64decode(signature.removeprefix(_SIGNATURE_PREFIX)).decode(errors="replace")
    except ValueError:
        return ""


def score_json(score: Score) -> Json:
    top = [token_json(token, logprob) for token, logprob in score.top]
    return token_json(score.token, score.logprob) | {"top_logprobs": top}


def token_json(token: bytes, logprob: float) -> Json:
    text = token.decode(errors="replace")
    return {"token": text, "logprob": max(logprob, _LEAST_LOGPROB), "bytes": list(token)}
