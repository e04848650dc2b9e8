"""`--profile auto`: the flags that suit these cards and this model, by the real memory planner."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from capyflash.cli.arguments import Arguments
from capyflash.cli.plan import Planner
from capyflash.cli.profiles.placement import Placement, cards_in_view, placements
from capyflash.cli.profiles.precedence import not_overruled
from capyflash.errors import SettingsError
from capyflash.flags.parser import Given
from capyflash.flags.table import PLAN, SERVE, fields_for
from capyflash.ops.attention import PAGE_TOKENS

_WHOLE = 2**31
_FINEST: Given = {"kv_dtype": "bf16", "prefill_chunk": 4096}
_SAVINGS: list[tuple[int, Given]] = [
    # In order of harm. Each is added while the context falls short of its number.
    (_WHOLE, {"kv_dtype": "int8"}),
    (_WHOLE, {"embedding_host": True}),
    (_WHOLE, {"prefill_chunk": 2048}),
    (196608, {"prefill_chunk": 1024}),
    (131072, {"max_concurrency": 2, "device_state_slots": 2}),
    (65536, {"max_concurrency": 1, "prefill_chunk": 512, "gdn_state_fp16": True}),
    (65536, {"kv_dtype": "rk8v4"}),
    (32768, {"spec": "mtp"}),
    (32768, {"vision": False}),
    (32768, {"kv_dtype": "rk4v4"}),
    (8192, {"spec": "off"}),
]
_AMPLE_CONTEXT = 65536
_ROUNDING = 1024
_VISION_TOKENS = 4096
_SIZING = ("max_context", "kv_capacity")


@dataclass(frozen=True)
class _Fit:
    flags: Given
    context: int = 0
    pool: int = 0
    refusal: SettingsError | None = None


def auto_profile(arguments: Arguments) -> Given:
    cards = cards_in_view(arguments.given)
    search = _Search(arguments)
    if not cards:
        return {"device": "cpu", **search.features()}
    with _quietly():
        fits: list[_Fit] = []
        for placement in placements(cards, arguments.given, search.planner):
            fits.append(search.fit(placement))
            if search.satisfies(fits[-1], _AMPLE_CONTEXT):
                break
    best = max(fits, key=lambda fit: fit.context)
    if best.refusal:
        raise best.refusal
    return best.flags | search.sizes(best)


class _Search:
    def __init__(self, arguments: Arguments) -> None:
        self._arguments, self._typed = arguments, arguments.given
        self._own = fields_for(arguments.command)
        self.planner = Planner.of(arguments)
        asked = [self._typed.get(field) for field in _SIZING]
        self._asked = max((size for size in asked if isinstance(size, int)), default=None)

    def features(self) -> Given:
        """All that the model offers."""
        flags: Given = {"spec": "auto"}
        if self.planner.components & {"mtp", "dflash", "dflash2"}:
            flags["lm_head_draft"] = True
        may_see_media = not self._typed.keys() & {"prompt", "prompt_ids"}
        if "vision" in self.planner.components and may_see_media:
            flags |= {"vision": True, "max_vision_tokens": _VISION_TOKENS}
        return flags

    def fit(self, placement: Placement) -> _Fit:
        flags = self._free({**placement.flags, **_FINEST, **self.features()})
        best = self._best_split(flags, placement)
        for wanted, saving in _SAVINGS:
            if self.satisfies(best, wanted):
                break
            if self._is_possible(saving) and (change := self._free(saving)):
                trial = self._best_split(not_overruled(flags, change) | change, placement)
                flags, best = trial.flags, trial
        return best

    def satisfies(self, fit: _Fit, wanted: int) -> bool:
        if self._asked:
            return fit.pool >= self._asked
        return fit.context >= min(wanted, self.planner.positions)

    def sizes(self, fit: _Fit) -> Given:
        """Named outright, so that the headroom absorbs any error in the estimate of free memory."""
        serves = self._arguments.command in (SERVE, PLAN)
        if not serves or self._typed.keys() & {"kv_capacity", "vram_headroom_mib"}:
            return {}  # one answer takes what it needs; the others have said how to size the pool
        pool = fit.pool // _ROUNDING * _ROUNDING or fit.pool
        context = self._asked or min(fit.context, pool)
        requests = self._arguments.settings_with(fit.flags).max_concurrency
        return {"max_context": context, "kv_capacity": max(context, min(pool, requests * context))}

    def _is_possible(self, saving: Given) -> bool:
        components = self.planner.components
        if saving.get("spec") == "mtp":
            has_both = "mtp" in components and bool(components & {"dflash", "dflash2"})
            return has_both and not self._typed.keys() & {"drafter", "draft_tokens"}
        if saving.get("spec") == "off":
            return not self._typed.keys() & {"drafter", "draft_tokens", "lm_head_draft"}
        if "vision" in saving:
            return "vision" in components and "vision_device" not in self._typed
        return not ("embedding_host" in saving and self.planner.ties_embedding)

    def _free(self, flags: Given) -> Given:
        """Those that this command has, and that the user has left open."""
        own = {field: value for field, value in flags.items() if field in self._own}
        return not_overruled(own, self._typed)

    def _best_split(self, flags: Given, placement: Placement) -> _Fit:
        """An even split is the fastest, so another must hold more."""
        flags = {field: value for field, value in flags.items() if field != "tp_split"}
        best = self._measure(flags, placement)
        for split in () if "tp_split" in self._typed else placement.uneven_splits():
            if not self.satisfies(best, _WHOLE):
                other = self._measure(flags | {"tp_split": split}, placement)
                best = other if other.pool > best.pool else best
        return best

    def _measure(self, flags: Given, placement: Placement) -> _Fit:
        settings = self._arguments.settings_with(flags, **dict.fromkeys(_SIZING))
        try:
            plan, _ = self.planner.plan(settings, placement.cards)
        except SettingsError as refusal:
            return _Fit(flags, refusal=refusal)
        return _Fit(flags, plan.max_context, plan.pages * PAGE_TOKENS)


@contextmanager
def _quietly() -> Iterator[None]:
    """Each trial would repeat the warnings that the real start gives once."""
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)
