"""Which cards `--profile auto` may put the model on, best first."""

import itertools
from dataclasses import dataclass

from capyflash.errors import SettingsError
from capyflash.flags.parser import FlagValues
from capyflash.planning.planner import PlannedCard, Planner
from capyflash.ranks.cards import find_cards
from capyflash.ranks.selection import require_usable

_WORTH_OFFLOADING_BYTES = 2 << 30
"""An estimate of the weights that a second card must take over to pay for the exchanges."""


@dataclass(frozen=True)
class Placement:
    cards: tuple[PlannedCard, ...]
    """One for each rank."""

    @property
    def flags(self) -> FlagValues:
        numbers = tuple(card.index for card in self.cards)
        return {"tp": 2, "devices": numbers} if numbers[1:] else {"tp": 1, "device": numbers[0]}

    def bandwidth_shares(self) -> list[float]:
        total = sum(card.bandwidth_gb_s for card in self.cards)
        return [card.bandwidth_gb_s / total for card in self.cards]


def usable_cards(flags: FlagValues) -> list[PlannedCard]:
    """Those that `plan` was told of, or else this machine's. Empty means the CPU."""
    if "vram_mib" in flags or "bandwidth_gb_s" in flags:
        return _described_cards(flags.get("vram_mib", ()), flags.get("bandwidth_gb_s"))
    if flags.get("device") == "cpu":
        return []
    for index in _named(flags):
        require_usable(index)
    cards = find_cards()
    if cards and all(card.refusal for card in cards):
        raise SettingsError(cards[0].refusal)
    return [card.for_planning() for card in cards if not card.refusal]


def placements(cards: list[PlannedCard], flags: FlagValues, planner: Planner) -> list[Placement]:
    by_index, named = {card.index: card for card in cards}, _named(flags)
    if named:
        if "devices" not in flags and flags.get("tp") == 2:
            named = (0, 1)
        if not by_index.keys() >= {*named}:
            raise SettingsError(f"there is no usable GPU {max(named)}; name others, or use --tp 1")
        return [Placement(tuple(by_index[index] for index in named))]
    alone = Placement((max(cards, key=lambda card: card.free_mib),))
    pairs = itertools.combinations(cards, 2)
    roomiest = max(pairs, key=lambda two: sum(card.free_mib for card in two), default=None)
    needs_two = "tp_split" in flags or flags.get("tp_ar_payload") == "int8"
    ranks = flags.get("tp", 2 if needs_two else None)
    if ranks == 2 and not roomiest:
        raise SettingsError("two ranks need two usable GPUs, and there is one; use --tp 1")
    if ranks == 1 or not roomiest:
        return [alone]
    pair = Placement(roomiest)
    if ranks == 2:
        return [pair]
    share_alone = pair.bandwidth_shares()[roomiest.index(alone.cards[0])]
    offloaded = planner.weight_bytes() * (1 - share_alone)
    return [pair, alone] if offloaded > _WORTH_OFFLOADING_BYTES else [alone, pair]


def _described_cards(
    vram_mib: tuple[int, ...], bandwidths: tuple[int, ...] | None
) -> list[PlannedCard]:
    if bandwidths is not None and len(bandwidths) != len(vram_mib):
        raise SettingsError("--bandwidth-gb-s needs one figure for each size in --vram-mib")
    return [
        PlannedCard(index, f"{mib} MiB", mib, bandwidths[index] if bandwidths else 1)
        for index, mib in enumerate(vram_mib)
    ]


def _named(flags: FlagValues) -> tuple[int, ...]:
    device = flags.get("device")
    return flags.get("devices") or ((device,) if isinstance(device, int) else ())
