"""Whether each rank keeps to its own card. A stray context would cost the other's 0.6 GiB."""

from contextlib import suppress
from typing import Any

import torch

from capyflash.device import smi
from capyflash.doctor.finding import Verdict
from capyflash.doctor.small_model import Reply, small_engine
from capyflash.errors import SettingsError
from capyflash.ranks.cards import Card
from capyflash.runtime.sampling import Sampling


def contexts(first: Card, second: Card) -> Verdict:
    """Needs a process of its own, which becomes rank 0."""
    if first.index == second.index:
        return Verdict("skipped", "one card")
    listed: set[tuple[int, str]] = set()
    # Both ranks pin host memory for the cache and the embedding, the likeliest way to go astray.
    pinning = {"prefix_reuse": True, "embedding_host": True}
    with small_engine(tp=2, devices=(first.index, second.index), **pinning) as core:
        Reply(core, Sampling(), with_logprobs=True)
        with suppress(SettingsError):  # the ranks are then unseen, which is reported
            listed = smi.contexts()
        pids = core.rank_pids
    native: Any = torch._C  # its stubs are incomplete
    if native._cuda_hasPrimaryContext(second.index):
        return Verdict("failed", f"rank 0 has a context on GPU {second.index}")
    return judge_listing(listed, pids, (first, second))


def judge_listing(
    listed: set[tuple[int, str]], pids: list[int], cards: tuple[Card, ...]
) -> Verdict:
    held = [
        {card.index for card in cards if card.board and (pid, card.board.uuid) in listed}
        for pid in pids
    ]
    for rank, (own, indices) in enumerate(zip(cards, held, strict=True)):
        if stray := indices - {own.index}:
            return Verdict("failed", f"rank {rank} has a context on GPU {min(stray)}")
    if not all(held):
        detail = "rank 0 keeps to its card; nvidia-smi does not show rank 1"
        return Verdict("warning", detail, "in a container, run this once with --pid=host")
    return Verdict("ok", "each rank has a context on its own card only")
