"""What the engine is asked, and how it answers: token ids in, token ids out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import TYPE_CHECKING, Protocol

from capyflash.errors import CapyflashError
from capyflash.runtime.picture import Picture
from capyflash.runtime.sampling import Logprobs, Sampling

if TYPE_CHECKING:
    from torch import Tensor


class FinishReason(StrEnum):
    STOP_TOKEN = "stop-token"
    STOP_STRING = "stop-string"
    OUTPUT_LIMIT = "output-limit"
    CONTEXT_CAPACITY = "context-capacity"
    CANCELLED = "cancelled"


@dataclass(frozen=True)
class Thinking:
    """Rules for a reply that starts inside its reasoning. All lapse once `close` is output."""

    close: int
    budget: int | None = None
    wrap_up: tuple[int, ...] = ()
    """Output unsampled once `budget` tokens have passed; includes `close`."""
    guard_first_token: bool = False
    """No stop token may open the reply."""
    close_on_stop: tuple[int, ...] = ()
    """Output unsampled in place of a stop token; includes `close`. Empty lets the reply end."""
    call_close: int | None = None
    """A stop token right after this one ends the reply, in spite of `close_on_stop`."""


class Constraint(Protocol):
    """Limits what may be sampled. It hears every output token, in order, on a thread of its
    own, and may raise `RequestError`."""

    @property
    def reversible(self) -> bool:
        """False once `retreat` has proved too costly. It then gets no more drafts."""

    def allowed(self) -> bytes | None:
        """A bit per token id, lowest bit first, for the next token; None allows any."""

    def certain(self) -> list[int]:
        """The next tokens, as far as it leaves no choice of text. They serve only as drafts."""

    def advance(self, token: int) -> None: ...

    def retreat(self) -> None:
        """Takes back the last token, which was a draft."""


@dataclass
class Outcome:
    """A finished request. Decode time runs from the first output token to the last."""

    finish_reason: FinishReason
    token_ids: list[int]
    """Includes reasoning, unsampled tokens and the stop token."""
    prompt_tokens: int
    cached_tokens: int = 0
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0
    rounds: int = 0
    drafted: int = 0
    accepted: int = 0
    id_slot: int | None = None
    session_digest: str | None = None

    @property
    def prefill_tok_s(self) -> float:
        computed = self.prompt_tokens - self.cached_tokens
        return computed / self.prefill_seconds if self.prefill_seconds else 0.0

    @property
    def decode_tok_s(self) -> float:
        decoded = len(self.token_ids[1:])
        return decoded / self.decode_seconds if self.decode_seconds else 0.0


class Listener(Protocol):
    """Hears one request, on the engine's thread, so every call must be quick.

    The last call is `finished` or `failed`, exactly once. If a call raises, `failed` follows.
    """

    def prefilled(self, done: int, cached: int) -> None:
        """Called on admission and after each chunk, with the prompt tokens done so far."""

    def token(self, token: int, logprobs: Logprobs | None) -> bool:
        """True ends the reply at this token; heeded only if the request has `listener_stops`."""

    def finished(self, outcome: Outcome) -> None: ...

    def failed(self, error: CapyflashError) -> None: ...


@dataclass(eq=False)
class Request:
    prompt: Sequence[int]
    listener: Listener
    sampling: Sampling = field(default_factory=Sampling)
    max_new: int | None = None
    """None is the rest of the context; 0 only prefills."""
    stop_tokens: frozenset[int] = frozenset()
    min_new: int = 0
    """No stop token is drawn until so many tokens have been output."""
    penalty_window: int | None = None
    """The penalties see only so many of the last tokens. None shows them all."""
    listener_stops: bool = False
    """Wait for the listener before the next round. Otherwise it runs while the GPU does."""
    thinking: Thinking | None = None
    constraint: Constraint | None = None
    top_logprobs: int | None = None
    """None reports no log-probabilities; 0 only the chosen token's."""
    prompt_logits: "Callable[[int, Tensor], None] | None" = None
    """For scoring text: hears `(position, float32 [rows, tokens])` for the whole prompt, in order.
    Row `i` predicts the token after `position + i`. Such a prompt is never taken from the cache."""
    pictures: tuple[Picture, ...] = ()
    """In the prompt's order."""

    def limit(self, max_context: int) -> int:
        """The most tokens that it may output."""
        room = max_context - len(self.prompt)
        return room if self.max_new is None else min(self.max_new, room)
