"""The ways to switch thinking on and off, and to bound it, read into options."""

from typing import Annotated, Any, Literal, TypeVar

from msgspec import Meta

from capyflash.frontend.fields import JsonObject, invalid
from capyflash.frontend.options import Effort

T = TypeVar("T")

AnyEffort = Effort | Literal["adaptive"]
Budget = Annotated[int, Meta(ge=-1)]
"""0 turns thinking off, and -1 leaves the budget to the server."""

_Word = Literal["on", "off", "enabled", "disabled", "auto"]
_SWITCHES = {"on": True, "off": False, "enabled": True, "disabled": False, "auto": None}
_READ_HERE = ("enable_thinking", "preserve_thinking", "reasoning_effort")


class ThinkingConfig(JsonObject):
    """Anthropic's field, which other providers' Chat Completions have taken over."""

    type: Literal["enabled", "adaptive", "auto", "disabled"] | None = None
    budget_tokens: Budget | None = None
    display: str = ""


class _ReasoningConfig(JsonObject):
    """OpenAI's field, with OpenRouter's additions."""

    effort: AnyEffort | None = None
    enabled: bool | None = None
    max_tokens: Budget | None = None
    exclude: bool = False


class _TemplateVariables(JsonObject):
    enable_thinking: bool | None = None
    thinking: Any = None
    preserve_thinking: bool | None = None
    reasoning_effort: AnyEffort | None = None
    thinking_budget: Budget | None = None


class ThinkingFields(JsonObject, kw_only=True):
    enable_thinking: bool | None = None
    think: bool | _Word | AnyEffort | None = None
    thinking: bool | _Word | AnyEffort | ThinkingConfig | None = None
    reasoning: bool | _Word | AnyEffort | _ReasoningConfig | None = None
    reasoning_effort: AnyEffort | None = None
    thinking_budget: Budget | None = None
    preserve_thinking: bool | None = None
    include_reasoning: bool = True
    chat_template_kwargs: _TemplateVariables | None = None

    @property
    def thinking_config(self) -> ThinkingConfig:
        return self.thinking if isinstance(self.thinking, ThinkingConfig) else ThinkingConfig()

    @property
    def shows_reasoning(self) -> bool:
        hidden = self._reasoning_config.exclude or self.thinking_config.display == "omitted"
        return self.include_reasoning and not hidden

    def thinking_options(self, own_effort: AnyEffort | None) -> dict[str, Any]:
        """Keyword arguments for `Options`. Spellings that contradict each other are refused."""
        inner = self.chat_template_kwargs or _TemplateVariables()
        thinking, reasoning = self.thinking_config, self._reasoning_config
        either = [
            _SWITCHES.get(value, value) if isinstance(value, str) else value
            for value in (self.think, self.thinking, self.reasoning)
        ]
        switches = [value for value in (*either, inner.thinking) if isinstance(value, bool)]
        switches += [thinking.type != "disabled"] if thinking.type not in (None, "auto") else []
        switch = _agreed(
            "enable_thinking",
            *(*switches, reasoning.enabled, self.enable_thinking, inner.enable_thinking),
        )
        efforts: list[str | None] = [value for value in either if isinstance(value, str)]
        efforts += [own_effort, self.reasoning_effort or reasoning.effort, inner.reasoning_effort]
        budgets = (self.thinking_budget, thinking.budget_tokens, reasoning.max_tokens)
        budget = next((b for b in (*budgets, inner.thinking_budget) if b not in (None, -1)), None)
        preserve = (self.preserve_thinking, inner.preserve_thinking)
        return {
            "thinking": False if budget == 0 else switch,
            "reasoning_effort": _agreed(
                "reasoning_effort", *("max" if e == "adaptive" else e for e in efforts)
            ),
            "thinking_budget": budget or None,
            "preserve_thinking": _agreed("preserve_thinking", *preserve),
            "template_variables": {k: v for k, v in inner.raw.items() if k not in _READ_HERE},
        }

    @property
    def _reasoning_config(self) -> _ReasoningConfig:
        config = self.reasoning
        return config if isinstance(config, _ReasoningConfig) else _ReasoningConfig()


def _agreed(variable: str, *values: T | None) -> T | None:
    distinct = {value for value in values if value is not None}
    if len(distinct) > 1:
        problem = "is given twice, with different values, perhaps under other names"
        raise invalid(f"chat_template_kwargs.{variable}", problem, "conflicting_template_option")
    return next(iter(distinct), None)
