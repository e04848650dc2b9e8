"""What a caller may choose about one reply, and how choices, defaults and presets combine."""

import dataclasses
import math
import secrets
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, Literal

from capyflash.frontend.fields import invalid
from capyflash.runtime.sampling import Sampling
from capyflash.runtime.settings import MAX_VISION_TOKENS

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
MAX_TOP_LOGPROBS = 20
MAX_LOGIT_BIASES = 1024
MAX_STOPS = 64
MAX_STOP_LENGTH = 256

_DEFAULT_TOP_K = 20
_EVERY_TOKEN = 2**31 - 1
_RANGES = {
    "temperature": (0, 2),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "top_k": (-1, math.inf),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "repetition_penalty": (0.01, 100),
    "seed": (-(2**63), 2**64 - 1),
    "max_new": (0, math.inf),
    "thinking_budget": (1, math.inf),
    "top_logprobs": (0, MAX_TOP_LOGPROBS),
}
_INTEGERS = ("top_k", "seed", "max_new", "thinking_budget", "top_logprobs")


@dataclass(frozen=True)
class OutputFormat:
    """A shape for the answer: a JSON schema, a regex, a list of choices, or GBNF or Lark text."""

    kind: Literal["json", "regex", "choice", "grammar"]
    definition: Any
    param: str = "output_format"
    """Where the request holds it."""


@dataclass(frozen=True, kw_only=True)
class Options:
    """None leaves a choice to the defaults. Impossible values raise `RequestError`."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    """0 is the preset's 20; -1 keeps every token."""
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[int, float] = field(default_factory=dict)
    seed: int | None = None

    max_new: int | None = None
    stop: Sequence[str] = ()
    reasoning_stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    raw_output: bool = False
    top_logprobs: int | None = None

    thinking: bool | None = None
    reasoning_effort: str | None = None
    thinking_budget: int | None = None
    preserve_thinking: bool | None = None
    template_variables: dict[str, Any] = field(default_factory=dict)

    tool_choice: Literal["auto", "none", "required"] = "auto"
    allowed_tools: Sequence[str] | None = None
    parallel_tool_calls: bool = True
    output_format: OutputFormat | None = None

    def __post_init__(self) -> None:
        for name in _RANGES:
            self._check_number(name)
        for name in ("stop", "reasoning_stop"):
            self._check_stops(name)
        for name in ("stop_token_ids", "logit_bias"):
            ids = getattr(self, name)
            if not (isinstance(ids, Collection) and all(isinstance(id, Integral) for id in ids)):
                raise invalid(name, "must hold token ids, as integers")
        if self.reasoning_effort not in (None, *EFFORTS):
            raise invalid("reasoning_effort", f"must be one of {', '.join(EFFORTS)}")
        if self.thinking and self.reasoning_effort == "none":
            problem = "is none, but thinking is asked for; drop one"
            raise invalid("reasoning_effort", problem, "conflicting_template_option")
        if self.tool_choice not in ("auto", "none", "required"):
            raise invalid("tool_choice", "must be one of auto, none, required")
        biases = self.logit_bias.values()
        if len(biases) > MAX_LOGIT_BIASES or not all(-100 <= bias <= 100 for bias in biases):
            raise invalid("logit_bias", f"takes up to {MAX_LOGIT_BIASES} values of -100 to 100")
        if self.output_format and self.stop:
            problem = "cannot be combined with structured output, which it could cut short"
            raise invalid("stop", problem, "unsupported_output_combination")

    def _check_number(self, name: str) -> None:
        value = getattr(self, name)
        least, most = _RANGES[name]
        kinds, noun = (int, "an integer") if name in _INTEGERS else (int | float, "a number")
        if value is not None and not (isinstance(value, kinds) and least <= value <= most):
            bounds = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
            raise invalid(name, f"must be {noun} {bounds}")

    def _check_stops(self, name: str) -> None:
        stops = getattr(self, name)
        if isinstance(stops, str):
            stops = (stops,)
            object.__setattr__(self, name, stops)
        if len(stops) > MAX_STOPS or not all(0 < len(stop) <= MAX_STOP_LENGTH for stop in stops):
            problem = f"takes up to {MAX_STOPS} strings of 1 to {MAX_STOP_LENGTH} characters"
            raise invalid(name, problem)

    @property
    def wants_thinking(self) -> bool | None:
        """The switch if it is set, else what the effort implies."""
        if self.thinking is None and self.reasoning_effort is not None:
            return self.reasoning_effort != "none"
        return self.thinking

    def over(self, defaults: "Options") -> "Options":
        """These options, with each open choice taken from `defaults`."""
        chosen = {name: value for name, value in vars(self).items() if value is not None}
        wishes = (self.wants_thinking, defaults.wants_thinking)
        chosen["thinking"] = next((wish for wish in wishes if wish is not None), None)
        if chosen["thinking"] and defaults.reasoning_effort == "none":
            chosen.setdefault("reasoning_effort", None)
        return dataclasses.replace(defaults, **chosen)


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


def choose_sampling(
    options: Options, logit_bias: dict[int, float], *, greedy: bool, thinking: bool, experts: bool
) -> Sampling:
    """Fills what is still open from Qwen's presets."""
    if greedy:
        return Sampling(logit_bias=logit_bias)
    temperature, top_p, presence = (1.0, 0.95, 1.5 * experts) if thinking else (0.7, 0.8, 1.5)
    if options.temperature == 0 or options.output_format:
        presence = 0.0  # Temperature 0 asks for the argmax, and JSON must repeat its punctuation.
    top_k = options.top_k or _DEFAULT_TOP_K
    return Sampling(
        logit_bias=logit_bias,
        repetition_penalty=_chosen(options.repetition_penalty, 1.0),
        presence_penalty=_chosen(options.presence_penalty, presence),
        frequency_penalty=_chosen(options.frequency_penalty, 0.0),
        top_k=_EVERY_TOKEN if top_k == -1 else min(top_k, _EVERY_TOKEN),
        temperature=_chosen(options.temperature, temperature),
        min_p=_chosen(options.min_p, 0.0),
        top_p=_chosen(options.top_p, top_p),
        seed=secrets.randbits(64) if options.seed is None else options.seed % 2**64,
    )


def _chosen(value: float | None, preset: float) -> float:
    return float(preset if value is None else value)
