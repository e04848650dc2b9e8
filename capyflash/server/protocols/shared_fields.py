"""Request fields that mean the same in several protocols."""

from typing import Any

from capyflash.frontend.fields import Fields, quoted
from capyflash.frontend.options import EFFORTS, OutputFormat
from capyflash.server.protocols.base import Context

Choices = dict[str, Any]
"""Keyword arguments for `Options`."""

MAX_CHOICES = 16
UNLIMITED = 2**31

_NUMBERS = (
    "temperature",
    "top_p",
    "min_p",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
)


def check_model(body: Fields, context: Context) -> str:
    model = body.text("model")
    if model and model != context.model_id:
        problem = f"{quoted(model)} is not served here; use {context.model_id!r}"
        raise body.invalid("model", problem, "model_not_found")
    return context.model_id


def read_sampling(body: Fields) -> Choices:
    biases = body.object("logit_bias")
    if not all(key.isdecimal() and len(key) < 10 for key in biases.raw):
        raise body.invalid("logit_bias", "must have token ids as its keys")
    seed = body.integer("seed")
    return {name: body.number(name) for name in _NUMBERS} | {
        "top_k": body.integer("top_k"),
        "seed": None if seed == -1 else seed,  # llama.cpp's clients ask for a random one so.
        "logit_bias": {int(key): biases.number(key) or 0.0 for key in biases.raw},
        "stop_token_ids": body.integers("stop_token_ids"),
        "ignore_eos": bool(body.flag("ignore_eos")),
    }


def read_stops(body: Fields, key: str) -> tuple[str, ...]:
    return tuple(stop for stop in body.texts(key) if stop)


def read_output_limit(body: Fields, *keys: str) -> int | None:
    limit = body.integer(body.first_of(*keys), least=-1)
    return UNLIMITED if limit == -1 else limit


def read_effort(owner: Fields, key: str) -> str | None:
    if key not in owner:
        return None
    effort = owner.choice(key, (*EFFORTS, "adaptive"))
    return "max" if effort == "adaptive" else effort


def read_thinking(body: Fields, effort: str | None, thinking: bool | None = None) -> Choices:
    """Each switch may be at the top, in `chat_template_kwargs`, or in the protocol's own field."""
    inner = body.object("chat_template_kwargs")

    def agreed(key: str, *values: Any) -> Any:
        given = {value for value in values if value is not None}
        if len(given) > 1:
            problem = "is given twice, with different values"
            raise inner.invalid(key, problem, "conflicting_template_option")
        return next(iter(given), None)

    def switch(key: str, own: bool | None = None) -> Any:
        return agreed(key, own, body.flag(key), inner.flag(key))

    known = ("enable_thinking", "preserve_thinking", "reasoning_effort")
    budget = body.first_of("thinking_budget", "thinking_token_budget")
    return {
        "thinking": switch("enable_thinking", thinking),
        "preserve_thinking": switch("preserve_thinking"),
        "reasoning_effort": agreed(known[2], effort, read_effort(inner, known[2])),
        "thinking_budget": body.integer(budget, least=1),
        "template_variables": {k: v for k, v in inner.raw.items() if k not in known},
    }


def read_tool_choice(body: Fields, separator: str = "") -> Choices:
    """OpenAI's, which Chat Completions nests one level deeper than Responses."""

    def name(tool: Fields) -> str:
        namespace = tool.text("namespace")
        own = (tool.object("function") if "function" in tool else tool).required_text("name")
        return f"{namespace}{separator}{own}" if namespace else own

    chosen: Choices = {"parallel_tool_calls": body.flag("parallel_tool_calls") is not False}
    if not isinstance(body.get("tool_choice"), dict):
        mode = body.choice("tool_choice", ("auto", "none", "required", "any"), "auto")
        return chosen | {"tool_choice": "required" if mode == "any" else mode}
    choice = body.object("tool_choice")
    if (
        choice.choice("type", ("function", "custom", "allowed_tools"), "function")
        != "allowed_tools"
    ):
        named = {"tool_choice": "required", "allowed_tools": [name(choice)]}
        return named | {"parallel_tool_calls": False}
    allowed = choice.object("allowed_tools") if "allowed_tools" in choice else choice
    return chosen | {
        "tool_choice": allowed.choice("mode", ("auto", "required"), "auto"),
        "allowed_tools": [name(tool) for tool in allowed.objects("tools")],
    }


def read_format(body: Fields, own: Fields) -> OutputFormat | None:
    """From the protocol's `own` field, or from `structured_outputs` as vLLM has it."""
    extra = body.object("structured_outputs")
    formats = [
        _extra_format(extra, key) for key in ("json", "regex", "choice", "grammar") if key in extra
    ]
    kind = own.choice("type", ("text", "json_object", "json_schema"), "text")
    holder = own.object("json_schema") if "json_schema" in own else own
    if kind == "json_schema" and "schema" not in holder:
        raise holder.invalid("schema", "is required", "invalid_json_schema")
    if kind != "text":
        formats.append(_schema_format(holder, "schema"))
    if len(formats) > 1:
        problem = f"conflicts with {formats[1].param}; give one format"
        raise extra.invalid(formats[0].kind, problem, "unsupported_output_combination")
    return formats[0] if formats else None


def _extra_format(extra: Fields, key: str) -> OutputFormat:
    if key == "json":
        return _schema_format(extra, key)
    if key != "choice":
        kind: Any = key
        return OutputFormat(kind, extra.required_text(key), extra.param(key))
    if not extra.texts(key):
        raise extra.invalid(key, "must not be empty")
    return OutputFormat("choice", extra.texts(key), extra.param(key))


def _schema_format(holder: Fields, key: str) -> OutputFormat:
    schema = holder.get(key) if key in holder else {"type": "object"}
    if not isinstance(schema, dict):
        raise holder.invalid(key, "must be a JSON object", "invalid_json_schema")
    return OutputFormat("json", schema, holder.param(key))
