"""Which cards `--profile auto` may put the model on, best first."""

import itertools
import logging
from dataclasses import dataclass

from capyflash.cli.plan import Planner, Room, rooms_of
from capyflash.errors import SettingsError
from capyflash.flags.parser import Given
from capyflash.ranks.cards import Card, find_cards

log = logging.getLogger(__name__)

_WORTH_SPLITTING_BYTES = 4 << 30
"""An estimate of the size at which reading half the weights saves more than the exchanges cost."""
_PARTS = 16


@dataclass(frozen=True)
class Placement:
    cards: tuple[Room, ...]
    """One for each rank."""

    @property
    def flags(self) -> Given:
        numbers = tuple(card.index for card in self.cards)
        return {"tp": 2, "devices": numbers} if numbers[1:] else {"tp": 1, "device": numbers[0]}

    def uneven_splits(self) -> list[tuple[int, int]]:
        """By free memory, and one part further, since the few KV heads may still split evenly."""
        first = round(_PARTS * self.cards[0].free_mib / max(1, sum(c.free_mib for c in self.cards)))
        if len(self.cards) == 1 or 2 * first == _PARTS:
            return []
        further = first + (1 if 2 * first > _PARTS else -1)
        return [(parts, _PARTS - parts) for parts in (first, further) if 0 < parts < _PARTS]


def cards_in_view(typed: Given) -> list[Room]:
    """Empty means the CPU."""
    if "vram_mib" in typed:
        return rooms_of(typed["vram_mib"])
    if typed.get("device") == "cpu":
        return []
    cards, named = find_cards(), _named(typed)
    if not cards and not named:
        log.warning("no GPU found; running on the CPU in float32")
        return []
    if absent := [index for index in named if index not in range(len(cards))]:
        raise SettingsError(f"there is no GPU {absent[0]}: this machine has {len(cards)}")
    needed = [cards[index] for index in named] or [min(cards, key=lambda c: bool(c.refusal))]
    if refusal := next((card.refusal for card in needed if card.refusal), None):
        raise SettingsError(refusal)
    return [Room(card.index, card.name, _free_mib(card)) for card in cards if not card.refusal]


def placements(cards: list[Room], typed: Given, planner: Planner) -> list[Placement]:
    by_index, named = {card.index: card for card in cards}, _named(typed)
    if named:
        if "devices" not in typed and typed.get("tp") == 2:
            named = (0, 1)
        if not by_index.keys() >= {*named}:
            raise SettingsError(f"there is no usable GPU {max(named)}; name others, or use --tp 1")
        return [Placement(tuple(by_index[index] for index in named))]
    alone = Placement((max(cards, key=lambda card: card.free_mib),))
    pairs = itertools.combinations(cards, 2)
    pair = max(pairs, key=lambda two: sum(card.free_mib for card in two), default=None)
    needs_two = "tp_split" in typed or typed.get("tp_ar_payload") == "int8"
    ranks = typed.get("tp", 2 if needs_two else None)
    if ranks == 2 and not pair:
        raise SettingsError("two ranks need two usable GPUs, and there is one; use --tp 1")
    if ranks == 1 or not pair:
        return [alone]
    if ranks == 2:
        return [Placement(pair)]
    large = planner.weight_bytes() > _WORTH_SPLITTING_BYTES
    return [Placement(pair), alone] if large else [alone, Placement(pair)]


def _named(typed: Given) -> tuple[int, ...]:
    device = typed.get("device")
    return typed.get("devices") or ((device,) if isinstance(device, int) else ())


def _free_mib(card: Card) -> int:
    if card.free_mib is None:
        log.warning("nvidia-smi gives no free memory for GPU %d; taking it as idle", card.index)
        return card.total_mib
    return card.free_mib
