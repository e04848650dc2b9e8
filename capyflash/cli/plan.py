"""`capyflash plan`: the memory plan that a start would make, for cards that need not be here."""

import torch

from capyflash.errors import SettingsError
from capyflash.runtime.assembly import Assembly, open_model
from capyflash.runtime.devices import free_host_bytes
from capyflash.runtime.plan import describe, make_plan
from capyflash.runtime.settings import Settings
from capyflash.weights.vocabulary import read_vocabulary

CUDA_CONTEXT_MIB = 620
"""A bare context on a Hopper card. A real start asks the driver what is free instead."""


def run(settings: Settings, *, vram_mib: tuple[int, ...]) -> None:
    if len(vram_mib) != settings.tp:
        raise SettingsError(f"--vram-mib needs one size for each rank, and --tp is {settings.tp}")
    checkpoint, config = open_model(settings)
    tokens = read_vocabulary(checkpoint, config.vocab_size).count
    budgets = [
        Assembly(checkpoint, settings, rank, torch.device("meta"), tokens).budget(
            f"{mib} MiB", (mib - CUDA_CONTEXT_MIB) << 20
        )
        for rank, mib in enumerate(vram_mib)
    ]
    cards = [f"card {rank}" for rank in range(settings.tp)]
    plan = make_plan(settings, config.max_position_embeddings, budgets, cards, free_host_bytes())
    print(describe(settings, plan, budgets, CUDA_CONTEXT_MIB << 20))
