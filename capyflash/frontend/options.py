"""What a caller may choose about one reply, and what the operator chose for all."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Annotated, Any, Literal, get_args

from msgspec import Meta

from capyflash.frontend.fields import invalid, validate
from capyflash.runtime.settings import MAX_VISION_TOKENS

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
EFFORTS: tuple[str, ...] = get_args(Effort)

Count = Annotated[int, Meta(ge=0)]
Probability = Annotated[float, Meta(ge=0, le=1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
TopCount = Annotated[int, Meta(ge=0, le=20)]
Phrases = Annotated[
    Sequence[Annotated[str, Meta(min_length=1, max_length=256)]], Meta(max_length=64)
]
LogitBias = Annotated[dict[int, Annotated[float, Meta(ge=-100, le=100)]], Meta(max_length=1024)]

_HINTS = {
    "logit_bias": "; it must hold token ids as its keys",
    **dict.fromkeys(("stop_token_ids", "allowed_token_ids"), "; it must hold token ids"),
}
_SEEDS = range(-(2**63), 2**64)  # msgspec's bounds stop at 2**63.


@dataclass(frozen=True)
class OutputFormat:
    """A shape for the answer: a JSON schema, a regex, a list of choices, or GBNF or Lark text."""

    kind: Literal["json", "regex", "choice", "grammar"]
    definition: Any
    param: str = "output_format"
    """Where the request holds it."""
    allows_stop: bool = False
    """Whether a stop string may cut the answer short of that shape."""


@dataclass(frozen=True, kw_only=True)
class Options:
    """None leaves a choice to the defaults. Impossible values raise `RequestError`."""

    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Probability | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    """0 is the preset's 20; -1 keeps every token."""
    min_p: Probability | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    repeat_last_n: Count | None = None
    """The penalties see only so many of the last tokens."""
    logit_bias: LogitBias = field(default_factory=dict)
    seed: int | None = None

    max_new: Count | None = None
    min_tokens: Count = 0
    t_max_predict_ms: Count | None = None
    """Once the reply has taken this long, it ends as soon as it holds a whole line."""
    stop: Phrases = ()
    reasoning_stop: Phrases = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    raw_output: bool = False
    top_logprobs: TopCount | None = None
    prompt_logprobs: TopCount | None = None

    thinking: bool | None = None
    reasoning_effort: Effort | None = None
    thinking_budget: Annotated[int, Meta(ge=1)] | None = None
    preserve_thinking: bool | None = None
    template_variables: dict[str, Any] = field(default_factory=dict)

    tool_choice: Literal["auto", "none", "required"] = "auto"
    allowed_tools: Sequence[str] | None = None
    parallel_tool_calls: bool = True
    output_format: OutputFormat | None = None
    allowed_token_ids: Annotated[Sequence[int], Meta(min_length=1)] | None = None
    bad_words: Phrases = ()

    def __post_init__(self) -> None:
        for name, kind in _VALIDATED.items():
            value = getattr(self, name)
            if value is None and name in _MAY_BE_OPEN:  # Most are, and each check takes time.
                continue
            if kind is Phrases and isinstance(value, str):
                value = [value]
            hint = _HINTS.get(name, "")
            object.__setattr__(self, name, validate(_builtin(value), kind, name, hint))
        if self.seed is not None and self.seed not in _SEEDS:
            raise invalid("seed", f"must be an integer from {_SEEDS[0]} to {_SEEDS[-1]}")
        if self.thinking and self.reasoning_effort == "none":
            problem = "is none, but thinking is asked for; drop one"
            raise invalid("reasoning_effort", problem, "conflicting_template_option")
        if self.max_new is not None and self.min_tokens > self.max_new:
            raise invalid("min_tokens", f"must not pass the output limit of {self.max_new}")
        if self.output_format and self.stop and not self.output_format.allows_stop:
            problem = "cannot be combined with structured output, which it could cut short"
            raise invalid("stop", problem, "unsupported_output_combination")

    @property
    def wants_thinking(self) -> bool | None:
        """The switch if it is set, else what the effort implies."""
        if self.thinking is None and self.reasoning_effort is not None:
            return self.reasoning_effort != "none"
        return self.thinking

    def over(self, defaults: "Options") -> "Options":
        """These options, with each open choice taken from `defaults`."""
        chosen = {name: value for name, value in vars(self).items() if value is not None}
        switches = (self.wants_thinking, defaults.wants_thinking)
        chosen["thinking"] = next((switch for switch in switches if switch is not None), None)
        if chosen["thinking"] and defaults.reasoning_effort == "none":
            chosen.setdefault("reasoning_effort", None)
        return dataclasses.replace(defaults, **chosen)


# Python's callers may give any truth value for a switch, and any object to the template.
_VALIDATED: dict[str, Any] = {
    option.name: option.type
    for option in dataclasses.fields(Options)
    if option.type not in (bool, bool | None, dict[str, Any], OutputFormat | None)
}
_MAY_BE_OPEN = {option.name for option in dataclasses.fields(Options) if option.default is None}


def _builtin(value: Any) -> Any:
    """NumPy's and torch's values, and any collection, as the types that msgspec takes."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return {_builtin(key): _builtin(item) for key, item in value.items()}
    if isinstance(value, Collection) and not isinstance(value, str):
        return [_builtin(item) for item in value]
    return int(value) if isinstance(value, Integral) else value


@dataclass(frozen=True, kw_only=True)
class Policy:
    """What the operator chose for every request."""

    defaults: Options = field(default_factory=Options)
    greedy: bool = False
    effort_map: dict[str, str] = field(default_factory=dict)
    reasoning_eos_guard: bool = True
    reasoning_close_retry: bool = True
    rope_yarn_factor: float = 1.0
    """Raises the limit on a prompt's bytes, as it raises the context."""
    vision: bool = False
    max_vision_tokens: int = MAX_VISION_TOKENS
    allow_private_media_urls: bool = False
    allow_media_files: bool = False
    """Only where requests are the operator's own. No flag sets it."""

    def for_own_requests(self) -> "Policy":
        """Media may then come from whatever the process can reach."""
        return dataclasses.replace(self, allow_media_files=True, allow_private_media_urls=True)
