"""The GPUs as CUDA numbers them, which need not be as nvidia-smi does."""

import logging
from contextlib import suppress
from dataclasses import dataclass

import torch

from capyflash.device import smi
from capyflash.errors import SettingsError
from capyflash.planning.planner import PlannedCard
from capyflash.ranks.selection import gpu_count, require_usable

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Card:
    index: int
    name: str
    total_mib: int
    capability: tuple[int, int]
    bandwidth_gb_s: float
    refusal: str | None
    """Why the engine would not start on it."""
    board: smi.Board | None

    @property
    def free_mib(self) -> int | None:
        return self.board.free_mib if self.board else None

    def for_planning(self) -> PlannedCard:
        if (free_mib := self.free_mib) is None:
            log.warning("nvidia-smi gives no free memory for GPU %d; taking it as idle", self.index)
            free_mib = self.total_mib
        return PlannedCard(self.index, self.name, free_mib, self.bandwidth_gb_s)


def find_cards() -> list[Card]:
    """Makes no CUDA context, which would stay on the card for as long as this process lives."""
    if not gpu_count():
        return []
    boards = {}
    with suppress(SettingsError):  # `Card.board` is then None, and free memory unknown.
        boards = {board.uuid: board for board in smi.boards()}
    return [_describe(index, boards) for index in range(gpu_count())]


def _describe(index: int, boards: dict[str, smi.Board]) -> Card:
    facts = torch.cuda.get_device_properties(index)
    refusal = None
    try:
        require_usable(index)
    except SettingsError as error:
        refusal = str(error)
    return Card(
        index=index,
        name=facts.name,
        total_mib=facts.total_memory >> 20,
        capability=(facts.major, facts.minor),
        # The clock is in kHz, and each of the bus's lines carries two bits a cycle.
        bandwidth_gb_s=2 * facts.memory_clock_rate * 1e3 * facts.memory_bus_width / 8 / 1e9,
        refusal=refusal,
        board=boards.get(f"GPU-{facts.uuid}"),
    )
