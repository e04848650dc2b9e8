"""`--profile auto`: the flags that suit these cards and this model, by the real memory planner."""

import bisect
import functools
import logging

from capyflash.flags.parser import FlagValues
from capyflash.planning.planner import Planner, open_planner, without_warnings
from capyflash.profiles.launch import Launch
from capyflash.profiles.placement import Placement, placements, usable_cards
from capyflash.profiles.precedence import not_overruled
from capyflash.profiles.split import Fit, SplitSearch, asked_tokens
from capyflash.ranks.selection import warn_of_cpu

log = logging.getLogger(__name__)

_WHOLE = 2**31
_FINEST: FlagValues = {"kv_dtype": "bf16", "prefill_chunk": 4096}
_SAVINGS: list[tuple[int, FlagValues]] = [
    # The least harmful come first. Each is added while the context falls short of its number.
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


def auto_profile(launch: Launch) -> FlagValues:
    explicit = launch.explicit
    cards = usable_cards(explicit)
    if not cards and "device" not in explicit:
        warn_of_cpu()
    with open_planner(launch.model, explicit) as planner:
        search = _Search(launch, planner)
        if not cards:
            return {"device": "cpu", **search.features()}
        log.info("Looking for the settings that suit this model and these cards")
        with without_warnings():
            best = search.best_fit(placements(cards, explicit, planner))
    if best.refusal:
        raise best.refusal
    if "prefill_precision" in best.flags:
        log.info("This model's activations are 16-bit, but int8 reads long prompts much faster")
    return best.flags | search.sizes(best)


class _Search:
    def __init__(self, launch: Launch, planner: Planner) -> None:
        self._launch, self._explicit, self._planner = launch, launch.explicit, planner

    @functools.cached_property
    def _precision(self) -> FlagValues:
        """`auto` leaves weight-only formats in BF16, at a quarter of a GeForce's int8 rate."""
        return {"prefill_precision": "int8"} if self._planner.is_weight_only() else {}

    def features(self) -> FlagValues:
        """All that the model offers."""
        flags: FlagValues = {"spec": "auto"}
        if self._planner.components & {"mtp", "dflash", "dflash2"}:
            flags["lm_head_draft"] = True
        may_see_media = not self._explicit.keys() & {"prompt", "prompt_ids"}
        if "vision" in self._planner.components and may_see_media:
            flags |= {"vision": True, "max_vision_tokens": _VISION_TOKENS}
        return flags

    def best_fit(self, candidates: list[Placement]) -> Fit:
        """The first that holds an ample context, or else the one that holds the most."""
        fits: list[Fit] = []
        for placement in candidates:
            splits = SplitSearch(self._launch, self._planner, placement)
            flags = self._least_savings(splits, placement)
            fits.append(splits.best(flags))
            if splits.holds(flags, _AMPLE_CONTEXT):
                break
        return max(fits, key=lambda fit: fit.context)

    def sizes(self, fit: Fit) -> FlagValues:
        """Stating them lets the headroom absorb any error in the estimate of free memory."""
        if not self._launch.serves or self._explicit.keys() & {"kv_capacity", "vram_headroom_mib"}:
            return {}  # One answer takes what it needs, and these flags say how to size the pool.
        pool = fit.pool // _ROUNDING * _ROUNDING or fit.pool
        context = asked_tokens(self._explicit) or min(fit.context, pool)
        requests = self._launch.settings_with(fit.flags).max_concurrency
        return {"max_context": context, "kv_capacity": max(context, min(pool, requests * context))}

    def _least_savings(self, splits: SplitSearch, placement: Placement) -> FlagValues:
        """The flags after each saving in turn, up to the first that hold enough context."""
        steps = [
            self._left_open({**placement.flags, **_FINEST, **self._precision, **self.features()})
        ]
        enough = []
        for tokens, saving in _SAVINGS:
            if change := self._applicable(saving, steps[-1]):
                steps.append(not_overruled(steps[-1], change) | change)
                enough.append(tokens)
        # Each step holds more than the last and needs to hold no more, so bisection finds it.
        numbers = range(len(enough))
        return steps[bisect.bisect(numbers, False, key=lambda n: splits.holds(steps[n], enough[n]))]

    def _applicable(self, saving: FlagValues, flags: FlagValues) -> FlagValues:
        """The part of a saving that the model and the user allow, and that does save."""
        change = self._left_open(saving) if self._is_possible(saving) else {}
        if change.get("max_concurrency", 0) >= self._launch.settings_with(flags).max_concurrency:
            del change["max_concurrency"]
        return change

    def _is_possible(self, saving: FlagValues) -> bool:
        components, explicit = self._planner.components, self._explicit.keys()
        if saving.get("spec") == "mtp":
            has_both = "mtp" in components and bool(components & {"dflash", "dflash2"})
            return has_both and not explicit & {"drafter", "draft_tokens"}
        if saving.get("spec") == "off":
            return not explicit & {"drafter", "draft_tokens", "draft_tree", "lm_head_draft"}
        if "vision" in saving:
            return "vision" in components and "vision_device" not in explicit
        return not ("embedding_host" in saving and self._planner.ties_embedding)

    def _left_open(self, flags: FlagValues) -> FlagValues:
        """Those that this kind of start takes, and that the user has not decided."""
        own = {field: value for field, value in flags.items() if field in self._launch.fields}
        return not_overruled(own, self._explicit)
