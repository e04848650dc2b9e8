"""What `capyflash bench --json` says beside its figures, so that a result can be sent to others."""

import platform
from dataclasses import asdict
from pathlib import Path
from typing import Any

import msgspec
import torch

from capyflash.executor.transports import grants_peer_access
from capyflash.flags.parser import installed_version
from capyflash.ranks.cards import Card, find_cards
from capyflash.runtime.settings import Settings

_MODEL_FILES = ("model", "drafter", "mmproj")
_RECIPES = ("quantize", "random_weights")
_FOLDERS = ("disk_cache_dir", "slot_save_path")


def describe_setup(settings: Settings, devices: list[torch.device]) -> dict[str, Any]:
    """`settings` is as the user gave them. No path, host name or card's serial number is kept."""
    present = find_cards()
    indices = [device.index for device in devices if device.type == "cuda"]
    return {
        "versions": {
            "capyflash": installed_version(),
            "torch": torch.__version__,
            "cuda": torch.version.cuda,
            "python": platform.python_version(),
            "system": platform.platform(),
        },
        "cpu": _cpu_name(),
        "cards": [_card(present[index]) for index in indices],
        "peer_access": grants_peer_access(*indices) if len(indices) == 2 else None,
        "settings": _without_paths(msgspec.structs.asdict(settings)),
    }


def _card(card: Card) -> dict[str, Any]:
    facts = asdict(card)
    facts = (facts.pop("board") or {}) | facts
    return {name: value for name, value in facts.items() if name not in ("uuid", "refusal")}


def _cpu_name() -> str | None:
    lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    return next((value.strip() for name, _, value in lines if name.strip() == "model name"), None)


def _without_paths(fields: dict[str, Any]) -> dict[str, Any]:
    """A hub id stays whole, a local file keeps its name, and a folder becomes true or false."""
    for name in (*_MODEL_FILES, *_RECIPES):
        if fields[name] and (path := Path(fields[name]).expanduser()).exists():
            fields[name] = path.absolute().name
    return fields | {name: bool(fields[name]) for name in _FOLDERS}
