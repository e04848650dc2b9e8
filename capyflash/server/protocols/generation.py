"""The request fields that every protocol takes, and how they become `Options`."""
# ruff: noqa: RUF012 (msgspec copies a mutable default for each instance)

from typing import Annotated, Any, Literal

from msgspec import Meta

from capyflash.frontend.fields import invalid, quoted
from capyflash.frontend.options import Options
from capyflash.frontend.prepare import Frontend
from capyflash.server.protocols.base import Context
from capyflash.server.protocols.output_format import Format, StructuredOutputs, read_output_format
from capyflash.server.protocols.thinking import AnyEffort, ThinkingFields

UNLIMITED = 2**31

Limit = Annotated[int, Meta(ge=-1)]
"""-1 is no limit."""
Bias = float | bool | None
"""False bans the token."""

_BANNED = -100.0
_PASSED_ON = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "presence_penalty",
    "frequency_penalty",
    "min_tokens",
    "stop_token_ids",
    "ignore_eos",
    "include_stop_str_in_output",
    "skip_special_tokens",
    "allowed_token_ids",
    "bad_words",
)


class Generation(ThinkingFields, kw_only=True):
    """The base of each protocol's request. `Options` checks the ranges that are not given here."""

    model: str = ""
    stream: bool = False
    n: Annotated[int, Meta(ge=1, le=1)] = 1

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    repeat_last_n: Limit = -1
    logit_bias: dict[str, Bias] | list[tuple[int | str, Bias]] = {}
    seed: int | None = None

    max_tokens: Limit | None = None
    min_tokens: int = 0
    t_max_predict_ms: Limit = -1
    stop: str | list[str] = []
    stop_token_ids: list[int] = []
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True

    response_format: Format | None = None
    structured_outputs: StructuredOutputs | None = None
    format: Any = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] = []

    truncate_prompt_tokens: Limit | None = None
    truncation_side: Literal["left", "right"] = "left"

    def check_model(self, context: Context) -> None:
        """Many clients send a default name of their own, so only a chosen name is demanded."""
        if context.demands_model_id and self.model not in ("", context.model_id):
            problem = f"{quoted(self.model)} is not served here; use {context.model_id!r}"
            raise self.invalid("model", problem, "model_not_found")

    def options(
        self,
        frontend: Frontend,
        context: Context,
        own_format: Format | None = None,
        own_effort: AnyEffort | None = None,
        **own: Any,
    ) -> Options:
        """The `own` arguments are what the protocol read from fields that only it has."""
        formats = [own_format, self.response_format]
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        options: dict[str, Any] = {name: getattr(self, name) for name in _PASSED_ON} | {
            "repetition_penalty": self.repetition_penalty or None,  # Clients send 0 for unset.
            "repeat_last_n": None if self.repeat_last_n == -1 else self.repeat_last_n,
            "logit_bias": self._logit_bias(frontend),
            "seed": None if self.seed == -1 else self.seed,  # llama.cpp's clients send -1 for any.
            "max_new": UNLIMITED if self.max_tokens == -1 else self.max_tokens,
            "t_max_predict_ms": self.t_max_predict_ms if self.t_max_predict_ms > 0 else None,
            "stop": [stop for stop in stops if stop],
            "output_format": read_output_format(
                formats, self.structured_outputs, self.format, context.spelling
            ),
        }
        return Options(**options | self.thinking_options(own_effort) | own)

    def kept_tokens(self, context: Context) -> slice | None:
        """The part of the prompt to keep, if the client has asked for it to be cut."""
        count = self.truncate_prompt_tokens
        if count is None:
            return None
        if count == -1:
            count = context.max_context - max(self.max_tokens or 1, 1)
        if count < 1:
            raise self.invalid("truncate_prompt_tokens", "leaves no token of the prompt")
        return slice(-count, None) if self.truncation_side == "left" else slice(count)

    def _logit_bias(self, frontend: Frontend) -> dict[int, float]:
        """llama-server also takes a list of pairs, and text that stands for each of its tokens."""
        biases: dict[int, float] = {}
        entries = self.logit_bias
        if len(entries) > 1024:
            raise invalid("logit_bias", "must have at most 1024 entries")
        if isinstance(entries, dict):
            entries = [(_token_id(key), bias) for key, bias in entries.items()]
        for key, bias in entries:
            if bias is True:
                raise invalid("logit_bias", "must give a number, or false, for each token")
            tokens = [key] if isinstance(key, int) else frontend.encode(key)
            biases |= dict.fromkeys(tokens, _BANNED if bias is False else bias or 0.0)
        return biases


def _token_id(key: str) -> int | str:
    return int(key) if key.removeprefix("-").isdecimal() and len(key) < 30 else key
