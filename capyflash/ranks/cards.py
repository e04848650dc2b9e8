"""The GPUs as CUDA numbers them, which need not be as nvidia-smi does."""

from contextlib import suppress
from dataclasses import dataclass

import torch

from capyflash.device import smi
from capyflash.errors import SettingsError
from capyflash.ranks.selection import choose_devices
from capyflash.runtime.settings import Settings


@dataclass(frozen=True)
class Card:
    index: int
    name: str
    total_mib: int
    capability: tuple[int, int] = (12, 0)
    refusal: str | None = None
    """Why the engine would not start on it."""
    board: smi.Board | None = None

    @property
    def free_mib(self) -> int | None:
        return self.board.free_mib if self.board else None


def find_cards() -> list[Card]:
    """Makes no CUDA context, which would stay on the card for as long as this process lives."""
    if not torch.cuda.is_available():
        return []
    boards = {}
    with suppress(SettingsError):  # each card then has no board, which its users report
        boards = {board.uuid: board for board in smi.boards()}
    cards = []
    for index in range(torch.cuda.device_count()):
        facts = torch.cuda.get_device_properties(index)
        size, capability = facts.total_memory >> 20, (facts.major, facts.minor)
        board = boards.get(f"GPU-{facts.uuid}")
        cards.append(Card(index, facts.name, size, capability, _refusal(index), board))
    return cards


def _refusal(index: int) -> str | None:
    try:
        choose_devices(Settings(model="", device=index))
    except SettingsError as error:
        return str(error)
    return None
