"""The one stream of events that every reply becomes, and that every protocol is written from."""

import json
from dataclasses import dataclass, field

from capyflash.engine.request import FinishReason, Outcome
from capyflash.frontend.chat import ToolCall


@dataclass(frozen=True, slots=True)
class Progress:
    """Sent on admission and after each chunk of the prompt."""

    done: int
    cached: int


@dataclass(frozen=True, slots=True)
class Token:
    """Sent for every output token, ahead of whatever it adds."""

    id: int


@dataclass(frozen=True, slots=True)
class Reasoning:
    text: str


@dataclass(frozen=True, slots=True)
class Text:
    text: str


@dataclass(frozen=True, slots=True)
class CallStart:
    name: str


@dataclass(frozen=True, slots=True)
class CallArguments:
    """A piece of a JSON object, which is whole only once `CallEnd` follows."""

    text: str


@dataclass(frozen=True, slots=True)
class CallEnd:
    pass


@dataclass(frozen=True, slots=True)
class Score:
    """The log-probability of a token of the answer. It comes before that token's text."""

    token: bytes
    logprob: float
    top: list[tuple[bytes, float]]
    id: int = -1
    top_ids: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True)
class PromptScore:
    """If they were asked for, one is sent for each token of the prompt but the first."""

    score: Score
    rank: int
    """1 if the model found this token the likeliest."""


@dataclass(frozen=True, slots=True)
class Finished:
    outcome: Outcome
    reasoning_tokens: int = 0
    stop_string: str | None = None
    calls: int = 0
    call_cut: bool = False

    @property
    def truncated(self) -> bool:
        """The reply is incomplete: it met a limit, or ended inside a call."""
        limits = (FinishReason.OUTPUT_LIMIT, FinishReason.CONTEXT_CAPACITY)
        return self.call_cut or self.outcome.finish_reason in limits


Event = (
    Progress
    | Token
    | Reasoning
    | Text
    | CallStart
    | CallArguments
    | CallEnd
    | Score
    | PromptScore
    | Finished
)


@dataclass
class WrittenCall:
    name: str
    pieces: list[str] = field(default_factory=list)
    whole: bool = False

    @property
    def arguments(self) -> str:
        return "".join(self.pieces)


class Transcript:
    """The events of one reply, added up."""

    def __init__(self) -> None:
        self._reasoning: list[str] = []
        self._text: list[str] = []
        self.calls: list[WrittenCall] = []
        self.scores: list[Score] = []
        self.prompt_scores: list[PromptScore] = []
        self.token_ids: list[int] = []
        self.finished: Finished | None = None

    def add(self, event: Event) -> None:
        match event:
            case Token(token):
                self.token_ids.append(token)
            case Text(text):
                self._text.append(text)
            case Reasoning(text):
                self._reasoning.append(text)
            case CallStart(name):
                self.calls.append(WrittenCall(name))
            case CallArguments(text):
                self.calls[-1].pieces.append(text)
            case CallEnd():
                self.calls[-1].whole = True
            case Score():
                self.scores.append(event)
            case PromptScore():
                self.prompt_scores.append(event)
            case Finished():
                self.finished = event

    @property
    def tokens(self) -> int:
        return len(self.token_ids)

    @property
    def reasoning(self) -> str:
        return "".join(self._reasoning)

    @property
    def text(self) -> str:
        return "".join(self._text)

    @property
    def whole_calls(self) -> list[ToolCall]:
        return [ToolCall(c.name, json.loads(c.arguments)) for c in self.calls if c.whole]
