"""How much context fits, decided before any weight is read."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from capyflash.errors import SettingsError
from capyflash.ops.attention import PAGE_TOKENS
from capyflash.ops.native import ceil_div
from capyflash.runtime.messages import Budget
from capyflash.runtime.settings import Settings

DEFAULT_HEADROOM_MIB = 1024


@dataclass(frozen=True)
class Plan:
    pages: int
    max_context: int


@dataclass(frozen=True)
class _Card:
    """The ranks on one device, added up."""

    name: str
    free: int
    weights: int
    fixed: int
    per_page: int

    def pages(self, headroom: int) -> int:
        return (self.free - self.weights - self.fixed - headroom) // max(self.per_page, 1)


def make_plan(
    settings: Settings, model_context: int, budgets: list[Budget], devices: Sequence[Hashable]
) -> Plan:
    if (settings.max_context or 0) > model_context:
        raise SettingsError(
            f"--max-context {settings.max_context} is over the model's {model_context} positions; "
            "lower it, or shorten the prompt or --max-new"
        )
    context = settings.max_context or model_context
    capacity = settings.kv_capacity or settings.max_context or "auto"
    headroom = 0
    if capacity == "auto":
        asked = settings.vram_headroom_mib
        headroom = (DEFAULT_HEADROOM_MIB if asked is None else asked) << 20
    card = min(_cards(settings, budgets, devices), key=lambda card: card.pages(headroom))
    fitting = card.pages(headroom)
    if isinstance(capacity, int):
        pages = needed = ceil_div(capacity, PAGE_TOKENS)
    else:
        needed = ceil_div(settings.max_context or 1, PAGE_TOKENS)
        pages = min(fitting, settings.max_concurrency * ceil_div(context, PAGE_TOKENS))
    if needed > fitting:
        raise SettingsError(_shortfall(settings, card, needed, headroom))
    return Plan(pages, min(context, pages * PAGE_TOKENS))


def _cards(settings: Settings, budgets: list[Budget], devices: Sequence[Hashable]) -> list[_Card]:
    cards = []
    for device in dict.fromkeys(devices):
        ranks = [budget for budget, own in zip(budgets, devices, strict=True) if own == device]
        cards.append(
            _Card(
                name=f"{device} ({ranks[0].device_name})",
                free=min(rank.free for rank in ranks),
                weights=sum(rank.weights for rank in ranks),
                fixed=sum(r.workspace + settings.max_concurrency * r.per_slot for r in ranks),
                per_page=sum(rank.per_page for rank in ranks),
            )
        )
    return cards


def _shortfall(settings: Settings, card: _Card, pages: int, headroom: int) -> str:
    if card.pages(headroom) > 0:
        flag = "--kv-capacity" if isinstance(settings.kv_capacity, int) else "--max-context"
        cure = f"use {flag} {card.pages(headroom) * PAGE_TOKENS} or a smaller --kv-dtype"
    elif card.pages(0) > 0:
        cure = "lower --vram-headroom-mib"
    else:
        cure = "use a smaller model" + (" or --tp 2" if settings.tp == 1 else "")
    needs = f"weights {card.weights >> 20}, state and workspace {card.fixed >> 20}"
    needs += f", headroom {headroom >> 20}" if headroom else ""
    return (
        f"the model does not fit {card.name}: {card.free >> 20} MiB are free and it needs "
        f"{needs}, cache for {pages * PAGE_TOKENS} tokens {pages * card.per_page >> 20}; {cure}"
    )
