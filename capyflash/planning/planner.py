"""The memory plan that a start would make, from headers alone and for any cards."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import msgspec
import torch

from capyflash.device.host_memory import free_host_bytes
from capyflash.executor.assembly import Assembly, open_model
from capyflash.formats.matrix import Format
from capyflash.planning.memory import make_plan
from capyflash.runtime.messages import Budget, Plan
from capyflash.runtime.settings import Settings
from capyflash.weights.open import headers_of
from capyflash.weights.sizing import SizingCheckpoint
from capyflash.weights.vocabulary import read_vocabulary

CUDA_CONTEXT_MIB = 620
"""What a bare context takes on a Hopper card. A real start asks the driver what is free instead."""
_MODEL_FIELDS = ("random_weights", "quantize", "drafter", "mmproj", "rope_yarn_factor")


@dataclass(frozen=True)
class PlannedCard:
    """A card as it is before any rank has touched it."""

    index: int
    name: str
    free_mib: int
    bandwidth_gb_s: float = 1.0
    """Only the ratio between cards matters."""


class Planner:
    """Plans one model under any settings. It reads no weights and touches no GPU."""

    def __init__(self, located: Settings) -> None:
        self._located = located
        checkpoint, config = open_model(located)
        self._checkpoint = SizingCheckpoint(checkpoint)
        self._token_count = read_vocabulary(checkpoint, config.vocab_size).count
        self.components = set(checkpoint.configs)
        self.positions = config.max_position_embeddings
        self.ties_embedding = config.tie_word_embeddings

    def budgets(
        self, settings: Settings, cards: Sequence[PlannedCard], context_mib: int = CUDA_CONTEXT_MIB
    ) -> list[Budget]:
        """`cards` has an entry for each rank."""
        return [
            self._assembly(settings, rank).budget(card.name, (card.free_mib - context_mib) << 20)
            for rank, card in enumerate(cards)
        ]

    def plan(self, settings: Settings, cards: Sequence[PlannedCard], budgets: list[Budget]) -> Plan:
        names = [f"card {card.index}" for card in cards]
        return make_plan(settings, self.positions, budgets, names, free_host_bytes())

    def plan_on_cpu(self, settings: Settings) -> Plan:
        free, ranks = free_host_bytes(), range(settings.tp)
        budgets = [self._assembly(settings, rank, "cpu").budget("CPU", free) for rank in ranks]
        return make_plan(settings, self.positions, budgets, ["cpu"] * settings.tp, free)

    def weight_bytes(self) -> int:
        """Of the text model alone, on one GPU."""
        return self._text_model().loader.nbytes

    def is_weight_only(self) -> bool:
        """Whether it is quantised, and its files say nothing of rounding the activations."""
        model = self._text_model().model
        weights = model.expandable + model.banks
        formats = {segment.format for weight in weights for segment in weight.segments}
        return formats != {Format.DENSE} and all(w.activation_bits == 16 for w in weights)

    def _text_model(self) -> Assembly:
        return self._assembly(msgspec.structs.replace(self._located, spec="off", drafter=None), 0)

    def _assembly(self, settings: Settings, rank: int, device: str = "meta") -> Assembly:
        """On torch's `meta` device a rank is laid out as on a GPU, with no memory behind it."""
        return Assembly(self._checkpoint, settings, rank, torch.device(device), self._token_count)


@contextmanager
def open_planner(model: str, flags: Mapping[str, Any]) -> Iterator[Planner]:
    """Reads only the flags that say what the model is, so the others may still await a profile."""
    about_model = {name: flags[name] for name in _MODEL_FIELDS if name in flags}
    settings = Settings(model=model, spec="auto", **about_model)
    with headers_of(model, settings.drafter, settings.random_weights is None) as (path, drafter):
        yield Planner(msgspec.structs.replace(settings, model=path, drafter=drafter))


@contextmanager
def without_warnings() -> Iterator[None]:
    """For trial plans, which would each repeat the warnings that the real start gives once."""
    before = logging.root.manager.disable
    logging.disable(max(before, logging.WARNING))
    try:
        yield
    finally:
        logging.disable(before)
