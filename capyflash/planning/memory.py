"""How much context fits, decided before any weight is read."""

import logging
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from capyflash.errors import SettingsError
from capyflash.formats.kv_cache import PAGE_TOKENS
from capyflash.runtime.messages import Budget, Plan
from capyflash.runtime.settings import Settings
from capyflash.sizes import ceil_div

log = logging.getLogger(__name__)

DEFAULT_HEADROOM_MIB = 1024
_HOST_STATES = 8
_HOST_KV_MIB = 8192
_HOST_POOLS = 4
_MOST_OF_HOST = 0.75
"""The share of free host memory that the cache may take. Requests and workers need the rest."""


@dataclass(frozen=True)
class _Card:
    """The ranks on one device, added up."""

    name: str
    free: int
    weights: int
    fixed: int
    per_page: int

    @property
    def is_cpu(self) -> bool:
        return self.name.startswith("cpu")

    def pages(self, headroom: int) -> int:
        return (self.free - self.weights - self.fixed - headroom) // max(self.per_page, 1)


def make_plan(
    settings: Settings,
    model_context: int,
    budgets: list[Budget],
    devices: Sequence[Hashable],
    host_free: int,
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
    needed = ceil_div(
        capacity if isinstance(capacity, int) else settings.max_context or 1, PAGE_TOKENS
    )
    for states in _device_states(settings):
        card = min(_cards(settings, states, budgets, devices), key=lambda c: c.pages(headroom))
        if (fitting := card.pages(headroom)) >= needed:
            break
    pages = needed
    if capacity == "auto":
        pages = min(fitting, settings.max_concurrency * ceil_div(context, PAGE_TOKENS))
    if needed > fitting:
        raise SettingsError(_shortfall(settings, card, needed, headroom))
    tiers = _host_tier(settings, budgets, pages, host_free) if settings.prefix_reuse else (0, 0)
    mixed = len({budget.arithmetic for budget in budgets}) > 1
    return Plan(pages, min(context, pages * PAGE_TOKENS), states, *tiers, mixed)


def describe(settings: Settings, plan: Plan, budgets: list[Budget], context_bytes: int = 0) -> str:
    """A table in MiB, with a column for each rank."""
    parts = [_parts(settings, plan, budget) for budget in budgets]
    rows = {name: [of_rank[name] for of_rank in parts] for name in parts[0]}
    used = [sum(of_rank.values()) for of_rank in parts]
    if context_bytes:
        rows["CUDA context"] = [context_bytes] * len(budgets)
    rows["total"] = [size + context_bytes for size in used]
    rows["left free"] = [budget.free - size for budget, size in zip(budgets, used, strict=True)]
    rows["host cache"] = [
        plan.host_pages * b.per_page + plan.host_states * b.per_state for b in budgets
    ]
    lines = [f"{'MiB':<28}" + "".join(f"{f'rank {rank}':>9}" for rank in range(len(budgets)))]
    lines += [
        f"{name:<28}" + "".join(f"{size >> 20:>9}" for size in sizes)
        for name, sizes in rows.items()
    ]
    return "\n".join([*lines, f"context: {plan.max_context} tokens"])


def device_bytes(settings: Settings, plan: Plan, budget: Budget) -> int:
    return sum(_parts(settings, plan, budget).values())


def _parts(settings: Settings, plan: Plan, budget: Budget) -> dict[str, int]:
    return {
        "weights": budget.weights,
        f"KV cache, {plan.pages * PAGE_TOKENS} tokens": plan.pages * budget.per_page,
        f"state of {settings.max_concurrency} running": settings.max_concurrency
        * budget.per_sequence,
        f"{plan.device_states} state snapshots": plan.device_states * budget.per_state,
        "workspace and graphs": budget.workspace,
    }


def _device_states(settings: Settings) -> Sequence[int]:
    """Counts of snapshots, the best first. The default gives way to a stated context."""
    if not settings.prefix_reuse:
        return [0]
    if settings.device_state_slots is not None:
        return [settings.device_state_slots]
    usual = settings.max_concurrency + 2
    stated = settings.max_context or isinstance(settings.kv_capacity, int)
    fewest = int(0 in (settings.host_state_slots, settings.host_cache_mib)) if stated else usual
    return range(usual, fewest - 1, -1)


def _host_tier(settings: Settings, budgets: list[Budget], pages: int, free: int) -> tuple[int, int]:
    """States and pages. Each default takes at most a quarter of the free memory."""
    per_state = max(1, sum(budget.per_state for budget in budgets))
    per_page = max(1, sum(budget.per_page for budget in budgets))
    asked, budget = settings.host_state_slots, settings.host_cache_mib
    states = min(_HOST_STATES, free // 4 // per_state) if asked is None else asked
    if settings.host_kv_mib is not None:
        size = settings.host_kv_mib << 20
    elif budget is not None:
        size = budget << 20
    else:
        size = min(_HOST_KV_MIB << 20, free // 4, _HOST_POOLS * pages * per_page)

    def within(most: int) -> tuple[int, int]:
        """Pages are of no use without a state, so states may take half, or more to fit one."""
        kept = min(
            states, most // per_state, max(1, most // 2 // per_state, (most - size) // per_state)
        )
        return kept, min(size, most - kept * per_state)

    if budget is not None:
        states, size = within(budget << 20)
    if (total := states * per_state + size) > (room := int(free * _MOST_OF_HOST)):
        log.warning(
            "the host cache would take %d MiB and %d are free; shrinking it to %d MiB",
            total >> 20,
            free >> 20,
            room >> 20,
        )
        states, size = within(room)
    return states, size // per_page


def _cards(
    settings: Settings, states: int, budgets: list[Budget], devices: Sequence[Hashable]
) -> list[_Card]:
    cards = []
    for device in dict.fromkeys(devices):
        ranks = [budget for budget, own in zip(budgets, devices, strict=True) if own == device]
        cards.append(
            _Card(
                name=f"{device} ({ranks[0].device_name})",
                free=min(rank.free for rank in ranks),
                weights=sum(rank.weights for rank in ranks),
                fixed=sum(
                    r.workspace + settings.max_concurrency * r.per_sequence + states * r.per_state
                    for r in ranks
                ),
                per_page=sum(rank.per_page for rank in ranks),
            )
        )
    return cards


def _shortfall(settings: Settings, card: _Card, pages: int, headroom: int) -> str:
    cure = _cure(settings, card, headroom)
    if settings.tp == 1 and not card.is_cpu:
        cure += ", or use --tp 2"
    needs = f"weights {card.weights >> 20}, state and workspace {card.fixed >> 20}"
    needs += f", headroom {headroom >> 20}" if headroom else ""
    return (
        f"the model does not fit {card.name}: {card.free >> 20} MiB are free and it needs "
        f"{needs}, cache for {pages * PAGE_TOKENS} tokens {pages * card.per_page >> 20}; {cure}"
    )


def _cure(settings: Settings, card: _Card, headroom: int) -> str:
    if (tokens := card.pages(headroom) * PAGE_TOKENS) > 0:
        sizes = {"--max-context": settings.max_context, "--kv-capacity": settings.kv_capacity}
        over = [flag for flag, size in sizes.items() if isinstance(size, int) and size > tokens]
        cure = f"use {' '.join(f'{flag} {tokens}' for flag in over)} or a smaller --kv-dtype"
        return f"{cure}, or lower --max-vision-tokens" if settings.vision else cure
    if card.pages(0) > 0:
        return "lower --vram-headroom-mib"
    reducible = {
        "--prefill-chunk": settings.prefill_chunk > 128,
        "--max-concurrency": settings.max_concurrency > 1,
        "--device-state-slots": _device_states(settings)[-1] > 0,
        "--max-vision-tokens": settings.vision and settings.max_vision_tokens > 64,
    }
    if card.weights < card.free and (flags := [flag for flag, can in reducible.items() if can]):
        return f"lower {' or '.join(flags)}"
    if card.is_cpu or settings.quantize:  # The CPU holds every format in float32.
        return "use a smaller model"
    return "use a smaller model (--quantize nvfp4 shrinks a BF16 one)"
