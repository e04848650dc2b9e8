"""Cards that are not there: torch's view of them, and an `nvidia-smi` on the PATH."""

import os
from types import SimpleNamespace

import torch

from capyflash.ranks import selection as devices

SCRIPT = """#!/bin/sh
case "$1" in
  --query-gpu=*) cat "$0.gpus" ;;
  --query-compute-apps=*) cat "$0.apps" ;;
esac
"""


def card(
    free=15900, total=16303, capability=(12, 0), link="5, 5, 16, 16", driver="580.95.05", bus=256
):
    return SimpleNamespace(**locals())


def install_smi(monkeypatch, folder, cards, apps=""):
    """It lists the cards in the reverse of CUDA's order, as it may."""
    rows = [
        f"GPU-{index}, RTX, {c.driver}, {c.total}, {c.free}, {c.link}\n"
        for index, c in enumerate(cards)
    ]
    (folder / "nvidia-smi.gpus").write_text("".join(reversed(rows)))
    (folder / "nvidia-smi.apps").write_text(apps)
    (folder / "nvidia-smi").write_text(SCRIPT)
    (folder / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(folder), prepend=os.pathsep)


def install(monkeypatch, folder, cards, apps=""):
    def properties(index):
        major, minor = cards[index].capability
        return SimpleNamespace(
            name="RTX",
            uuid=index,
            total_memory=cards[index].total << 20,
            major=major,
            minor=minor,
            memory_clock_rate=14_001_000,  # With 256 lines this is an RTX 5070 Ti's 896 GB/s.
            memory_bus_width=cards[index].bus,
        )

    install_smi(monkeypatch, folder, cards, apps)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(cards))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(cards))
    monkeypatch.setattr(torch.cuda, "get_device_properties", properties)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: cards[index].capability)
    monkeypatch.setattr(devices, "built_targets", lambda: "89-real 120a-real")
