"""From the model that the user named to local files, refusing first what could never start."""

import msgspec
import torch

from capyflash.planning.planner import Planner, without_warnings
from capyflash.ranks.cards import find_cards
from capyflash.ranks.selection import announce_devices
from capyflash.runtime.settings import Settings
from capyflash.weights.open import resolve_pair


def locate(settings: Settings) -> Settings:
    """The same settings with local paths for hub ids, which are downloaded if need be."""
    devices = announce_devices(settings)

    def with_paths(model: str, drafter: str | None) -> Settings:
        return msgspec.structs.replace(settings, model=model, drafter=drafter)

    def vet(model: str, drafter: str | None) -> None:
        with without_warnings():
            _require_room(with_paths(model, drafter), devices)

    has_weights = settings.random_weights is None
    return with_paths(*resolve_pair(settings.model, settings.drafter, has_weights, vet))


def _require_room(settings: Settings, devices: list[torch.device]) -> None:
    """Every estimate leans to the model's side, so that no start is refused that would work."""
    modest = msgspec.structs.replace(
        settings,
        max_context=settings.max_context or 2,
        kv_capacity=None if settings.kv_capacity == "auto" else settings.kv_capacity,
        vram_headroom_mib=None,
    )
    planner = Planner(modest)
    if devices[0].type == "cpu":
        planner.plan_on_cpu(modest)
        return
    present = find_cards()
    cards = [present[device.index].for_planning() for device in devices]
    planner.plan(modest, cards, planner.budgets(modest, cards, context_mib=0))
