"""The request fields that every protocol takes, and how they become `Options`."""
# ruff: noqa: RUF012 (msgspec copies a mutable default for each instance)

from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta

from capyflash.frontend.fields import JsonObject, quoted
from capyflash.frontend.options import Effort, Options, OutputFormat
from capyflash.server.protocols.base import Context

T = TypeVar("T")

UNLIMITED = 2**31

Limit = Annotated[int, Meta(ge=-1)]
"""A count of tokens, where -1 is no limit."""
AnyEffort = Effort | Literal["adaptive"]


class Format(JsonObject):
    """A protocol's own field for structured output. Chat Completions nests it one level deeper."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonObject | None = None


class _StructuredOutputs(JsonObject):
    json: Any = None
    regex: str | None = None
    choice: str | Annotated[list[str], Meta(min_length=1)] | None = None
    grammar: str | None = None


class _TemplateVariables(JsonObject):
    enable_thinking: bool | None = None
    preserve_thinking: bool | None = None
    reasoning_effort: AnyEffort | None = None


class Reasoning(JsonObject):
    effort: AnyEffort | None = None


class Generation(JsonObject, kw_only=True):
    """The base of each protocol's request. `Options` checks the ranges that are not given here."""

    model: str = ""
    stream: bool = False

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[str, float | None] = {}
    seed: int | None = None
    stop_token_ids: list[int] = []
    ignore_eos: bool = False

    enable_thinking: bool | None = None
    preserve_thinking: bool | None = None
    thinking_budget: Annotated[int, Meta(ge=1)] | None = None
    thinking_token_budget: Annotated[int, Meta(ge=1)] | None = None
    chat_template_kwargs: _TemplateVariables = msgspec.field(default_factory=_TemplateVariables)

    structured_outputs: _StructuredOutputs = msgspec.field(default_factory=_StructuredOutputs)

    def check_model(self, context: Context) -> None:
        if self.model and self.model != context.model_id:
            problem = f"{quoted(self.model)} is not served here; use {context.model_id!r}"
            raise self.invalid("model", problem, "model_not_found")

    def options(
        self,
        own_format: Format | None,
        limit: int | None,
        stop: str | list[str],
        effort: AnyEffort | None = None,
        thinking: bool | None = None,
        **more: Any,
    ) -> Options:
        """The arguments are what the protocol read from fields of its own."""
        if not all(key.isdecimal() and len(key) < 10 for key in self.logit_bias):
            raise self.invalid("logit_bias", "must have token ids as its keys")
        return Options(
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            min_p=self.min_p,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            repetition_penalty=self.repetition_penalty,
            logit_bias={int(token): bias or 0.0 for token, bias in self.logit_bias.items()},
            seed=None if self.seed == -1 else self.seed,  # llama.cpp's way to ask for a random one.
            max_new=UNLIMITED if limit == -1 else limit,
            stop=[text for text in _listed(stop) if text],
            stop_token_ids=self.stop_token_ids,
            ignore_eos=self.ignore_eos,
            output_format=self._output_format(own_format or Format()),
            **self._thinking(effort, thinking) | more,
        )

    def _thinking(self, effort: AnyEffort | None, thinking: bool | None) -> dict[str, Any]:
        """A switch may be at the top, in `chat_template_kwargs`, or in the protocol's own field."""
        inner = self.chat_template_kwargs

        def agreed(key: str, *values: T | None) -> T | None:
            distinct = {value for value in values if value is not None}
            if len(distinct) > 1:
                problem = "is given twice, with different values"
                raise inner.invalid(key, problem, "conflicting_template_option")
            return next(iter(distinct), None)

        efforts = ("max" if e == "adaptive" else e for e in (effort, inner.reasoning_effort))
        switches = (thinking, self.enable_thinking, inner.enable_thinking)
        preserve = (self.preserve_thinking, inner.preserve_thinking)
        known = ("enable_thinking", "preserve_thinking", "reasoning_effort")
        return {
            "thinking": agreed("enable_thinking", *switches),
            "preserve_thinking": agreed("preserve_thinking", *preserve),
            "reasoning_effort": agreed("reasoning_effort", *efforts),
            "thinking_budget": self.thinking_budget or self.thinking_token_budget,
            "template_variables": {k: v for k, v in inner.raw.items() if k not in known},
        }

    def _output_format(self, own: Format) -> OutputFormat | None:
        """From the protocol's `own` field, or from `structured_outputs` as vLLM has it."""
        extra, formats = self.structured_outputs, []
        if extra.json is not None:
            formats.append(_schema_format(extra, "json"))
        if extra.regex is not None:
            formats.append(OutputFormat("regex", extra.regex, extra.param("regex")))
        if extra.choice is not None:
            formats.append(OutputFormat("choice", _listed(extra.choice), extra.param("choice")))
        if extra.grammar is not None:
            formats.append(OutputFormat("grammar", extra.grammar, extra.param("grammar")))
        holder = own.json_schema or own
        if own.type == "json_schema" and holder.raw.get("schema") is None:
            raise holder.invalid("schema", "is required", "invalid_json_schema")
        if own.type != "text":
            formats.append(_schema_format(holder, "schema"))
        if len(formats) > 1:
            problem = f"conflicts with {formats[1].param}; give one format"
            raise extra.invalid(formats[0].kind, problem, "unsupported_output_combination")
        return formats[0] if formats else None


def _schema_format(holder: JsonObject, key: str) -> OutputFormat:
    schema = holder.raw.get(key)
    if not isinstance(schema, dict | None):
        raise holder.invalid(key, "must be a JSON object", "invalid_json_schema")
    return OutputFormat("json", {"type": "object"} if schema is None else schema, holder.param(key))


def _listed(texts: str | list[str]) -> list[str]:
    return [texts] if isinstance(texts, str) else texts
