"""`capyflash plan`: the memory plan that a start would make, for cards that need not be here."""

import logging

from capyflash.cli.arguments import Arguments
from capyflash.errors import SettingsError
from capyflash.planning.memory import describe
from capyflash.planning.planner import CUDA_CONTEXT_MIB, PlannedCard, open_planner
from capyflash.profiles.placement import usable_cards
from capyflash.ranks.cards import find_cards
from capyflash.ranks.selection import choose_devices, driver_problem
from capyflash.runtime.settings import Settings

log = logging.getLogger(__name__)


def run(arguments: Arguments) -> None:
    settings = arguments.settings()
    cards = usable_cards(arguments.flags)
    if "vram_mib" in arguments.flags:
        cards = _cards_of_ranks(settings, cards)
        for problem in filter(None, [driver_problem(), *(card.refusal for card in find_cards())]):
            log.warning("on this machine, %s", problem)
    elif cards:
        cards = [card for d in choose_devices(settings) for card in cards if card.index == d.index]
    else:
        problem = driver_problem() or "there is no GPU to plan for"
        raise SettingsError(f"{problem}; describe the cards with --vram-mib A[,B]")
    with open_planner(settings.model, arguments.flags) as planner:
        budgets = planner.budgets(settings, cards)
        plan = planner.plan(settings, cards, budgets)
    print(describe(settings, plan, budgets, CUDA_CONTEXT_MIB << 20))


def _cards_of_ranks(settings: Settings, cards: list[PlannedCard]) -> list[PlannedCard]:
    named = settings.devices or ([settings.device] if settings.tp == 1 else [])
    chosen = [card for index in named for card in cards if card.index == index]
    if len(chosen) == settings.tp:
        return chosen
    if len(cards) != settings.tp:
        raise SettingsError(f"--vram-mib needs one size for each rank, and --tp is {settings.tp}")
    return cards
