"""`capyflash plan`: the memory plan that a start would make, for cards that need not be here."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import msgspec
import torch

from capyflash.api import locate
from capyflash.cli.arguments import Arguments
from capyflash.device.devices import free_host_bytes
from capyflash.errors import SettingsError
from capyflash.executor.assembly import Assembly, open_model
from capyflash.flags.table import PLAN
from capyflash.planning.memory import describe, make_plan
from capyflash.runtime.messages import Budget, Plan
from capyflash.runtime.settings import Settings
from capyflash.weights.vocabulary import read_vocabulary

CUDA_CONTEXT_MIB = 620
"""A bare context on a Hopper card. A real start asks the driver what is free instead."""
_MODEL_FIELDS = ("random_weights", "quantize", "drafter", "rope_yarn_factor")


@dataclass(frozen=True)
class Room:
    """A card before any rank has touched it."""

    index: int
    name: str
    free_mib: int


class Planner:
    """Plans one model under any settings. It reads headers only, and touches no GPU."""

    def __init__(self, located: Settings) -> None:
        self._bare = located
        self._checkpoint, config = open_model(located)
        self._tokens = read_vocabulary(self._checkpoint, config.vocab_size).count
        self.components = set(self._checkpoint.configs)
        self.positions = config.max_position_embeddings
        self.ties_embedding = config.tie_word_embeddings

    @classmethod
    def of(cls, arguments: Arguments) -> Self:
        """From the flags that say what the model is; the rest may still await a profile's."""
        bare = Settings(model=arguments.model, spec="auto", **arguments.pick(_MODEL_FIELDS))
        return cls(locate(bare, fetch_weights=arguments.command != PLAN))

    def plan(self, settings: Settings, cards: Sequence[Room]) -> tuple[Plan, list[Budget]]:
        budgets = [
            self._budget(settings, rank, card.name, card.free_mib - CUDA_CONTEXT_MIB)
            for rank, card in enumerate(cards)
        ]
        names = [f"card {card.index}" for card in cards]
        return make_plan(settings, self.positions, budgets, names, free_host_bytes()), budgets

    def weight_bytes(self) -> int:
        plain = msgspec.structs.replace(self._bare, spec="off", drafter=None)
        return self._budget(plain, 0, "", 0).weights

    def _budget(self, settings: Settings, rank: int, name: str, free_mib: int) -> Budget:
        assembly = Assembly(self._checkpoint, settings, rank, torch.device("meta"), self._tokens)
        return assembly.budget(name, free_mib << 20)


def rooms_of(vram_mib: Sequence[int]) -> list[Room]:
    return [Room(index, f"{mib} MiB", mib) for index, mib in enumerate(vram_mib)]


def run(arguments: Arguments) -> None:
    settings = arguments.settings()
    cards = _cards_of_ranks(settings, rooms_of(arguments.given["vram_mib"]))
    plan, budgets = Planner.of(arguments).plan(settings, cards)
    print(describe(settings, plan, budgets, CUDA_CONTEXT_MIB << 20))


def _cards_of_ranks(settings: Settings, cards: list[Room]) -> list[Room]:
    named = settings.devices or ([settings.device] if settings.tp == 1 else [])
    chosen = [card for index in named for card in cards if card.index == index]
    if len(chosen) == settings.tp:
        return chosen
    if len(cards) != settings.tp:
        raise SettingsError(f"--vram-mib needs one size for each rank, and --tp is {settings.tp}")
    return cards
