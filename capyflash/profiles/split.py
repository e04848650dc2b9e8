"""How `--profile auto` shares a model between two cards, and which gets the vision tower."""

import functools
import sys
from dataclasses import dataclass

from capyflash.errors import SettingsError
from capyflash.flags.parser import FlagValues
from capyflash.formats.kv_cache import PAGE_TOKENS
from capyflash.planning.memory import DEFAULT_HEADROOM_MIB, device_bytes
from capyflash.planning.planner import Planner
from capyflash.profiles.launch import Launch
from capyflash.profiles.placement import Placement
from capyflash.runtime.messages import Plan
from capyflash.sizes import ceil_div

_SIZING_FIELDS = ("max_context", "kv_capacity")
_PARTS = 16
"""The 27B has 16 DeltaNet key heads, so a finer split would move little but the MLPs."""
_CONTEXT_PER_SPEED = 2
"""A split may be 1% slower for each 2% more context that it holds."""


@dataclass(frozen=True)
class Fit:
    """What one set of flags gives on a placement."""

    flags: FlagValues
    context: int = 0
    pool: int = 0
    """Tokens of KV cache, for all requests together."""
    ideal_pool: int = 0
    """The pool if every card filled up at once. No other split can hold more."""
    speed: float = 0.0
    """Proportional to decode steps a second, taking a step as the slower rank's read of weights."""
    fuller_rank: int | None = None
    """None if the model cannot be cut in this way."""
    excess_bytes: int = sys.maxsize
    """By how much that rank overflows its card."""
    excess_parts: int = 0
    refusal: SettingsError | None = None


class SplitSearch:
    """Laying a rank out takes a tenth of a second, so it tries only splits that could win."""

    def __init__(self, launch: Launch, planner: Planner, placement: Placement) -> None:
        self._launch, self._planner, self._placement = launch, planner, placement
        self._measured = functools.cache(lambda flags: self._measure(dict(flags)))
        self._asked_tokens = asked_tokens(launch.explicit)

    def holds(self, flags: FlagValues, tokens: int) -> bool:
        """Whether the best split holds what the user asked for, or else so many tokens."""
        needed = self._asked_tokens or min(tokens, self._planner.positions)
        even = self._fit(flags)
        return max(even.pool, even.ideal_pool) >= needed and self.best(flags).pool >= needed

    def best(self, flags: FlagValues) -> Fit:
        """Adds `tp_split` and `vision_device` to `flags`, where the defaults are not the best."""
        explicit, cards = self._launch.explicit, self._placement.cards
        towers: list[FlagValues] = [{}]
        if cards[1:] and (flags | explicit).get("vision") and "vision_device" not in explicit:
            towers.append({"vision_device": cards[1].index})
        fits = [self._fit(flags | tower) for tower in towers]
        if cards[1:] and "tp_split" not in explicit:
            fits += self._promising_splits(max(fits, key=self._score))
        if split := max(fits, key=self._score).flags.get("tp_split"):
            fits += [self._fit(flags | tower | {"tp_split": split}) for tower in towers]
        return max(fits, key=self._score)

    def _promising_splits(self, even: Fit) -> list[Fit]:
        """The fastest split, then those that move more and more off the card that is fuller."""
        fits = [even]
        if even.fuller_rank is None or max(even.pool, even.ideal_pool) <= 0:
            return fits
        parts = min(max(round(_PARTS * self._placement.bandwidth_shares()[0]), 1), _PARTS - 1)
        fits.append(fit := self._fit(even.flags | _split(parts)))
        # From a split that the model does not allow, the way leads towards the even one.
        fuller = int(2 * parts < _PARTS) if fit.fuller_rank is None else fit.fuller_rank
        while fit.fuller_rank in (fuller, None):
            parts += max(fit.excess_parts, 1) * (1 if fuller else -1)
            if not 0 < parts < _PARTS:
                break
            speed = even.speed * self._ideal_speed(parts) / self._ideal_speed(_PARTS // 2)
            to_beat = max(map(self._score, fits))[0]
            if to_beat and self._merit(speed, even.ideal_pool) <= to_beat:
                break
            fits.append(fit := self._fit(even.flags | _split(parts)))
        return fits

    def _score(self, fit: Fit) -> tuple[float, int, int]:
        return self._merit(fit.speed, fit.pool), fit.pool, -fit.excess_bytes

    def _ideal_speed(self, parts: int) -> float:
        first, second = self._placement.bandwidth_shares()
        return min(first / parts, second / (_PARTS - parts))

    def _merit(self, speed: float, pool: int) -> float:
        if self._asked_tokens:
            return speed * (pool >= self._asked_tokens)
        return speed**_CONTEXT_PER_SPEED * min(pool, self._planner.positions)

    def _fit(self, flags: FlagValues) -> Fit:
        return self._measured(tuple(flags.items()))

    def _measure(self, flags: FlagValues) -> Fit:
        cards = self._placement.cards
        settings = self._launch.settings_with(flags, **dict.fromkeys(_SIZING_FIELDS))
        try:
            budgets = self._planner.budgets(settings, cards)
        except SettingsError as error:
            return Fit(flags, refusal=error)
        try:
            plan, refusal = self._planner.plan(settings, cards, budgets), None
        except SettingsError as error:
            plan, refusal = Plan(pages=0, max_context=0), error
        headroom = settings.vram_headroom_mib
        headroom = (DEFAULT_HEADROOM_MIB if headroom is None else headroom) << 20
        used = [device_bytes(settings, plan, budget) for budget in budgets]
        spare = [b.free - headroom - size for b, size in zip(budgets, used, strict=True)]
        excess = max(0, -min(spare))
        more_pages = sum(spare) // max(1, sum(budget.per_page for budget in budgets))
        rates = (c.bandwidth_gb_s / b.read_per_token for c, b in zip(cards, budgets, strict=True))
        return Fit(
            flags,
            context=plan.max_context,
            pool=plan.pages * PAGE_TOKENS,
            ideal_pool=(plan.pages + more_pages) * PAGE_TOKENS,
            speed=min(rates),
            fuller_rank=spare.index(min(spare)),
            excess_bytes=excess,
            excess_parts=ceil_div(excess * _PARTS, sum(used)),
            refusal=refusal,
        )


def asked_tokens(explicit: FlagValues) -> int | None:
    """The KV pool that the user's own --max-context or --kv-capacity demands."""
    sizes = [explicit.get(field) for field in _SIZING_FIELDS]
    return max((size for size in sizes if isinstance(size, int)), default=None)


def _split(parts: int) -> FlagValues:
    return {} if 2 * parts == _PARTS else {"tp_split": (parts, _PARTS - parts)}
