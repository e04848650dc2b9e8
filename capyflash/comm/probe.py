"""Proves that a group really carries data."""

import torch

from capyflash.comm.group import Group
from capyflash.device.extension import activation_dtype
from capyflash.errors import EngineError
from capyflash.ops.norm import Norm


def probe(
    group: Group,
    rank: int,
    width: int,
    token_counts: tuple[int, ...],
    device: torch.device | str = "cuda",
) -> None:
    """Raises `EngineError` unless sums of these sizes come out right. Both ranks call it."""
    norm = Norm(torch.ones(width, device=device), 1e-6)
    dtype = activation_dtype(torch.device(device))
    for turn, tokens in enumerate(token_counts):
        # Sums of small integers are exact in BF16. They change each turn, to expose a stale one.
        values = torch.arange(turn, turn + tokens * width, device=device).view(1, tokens, -1) % 61
        total, _ = group.all_reduce((values * (rank + 1)).to(dtype))(None, norm)
        right = torch.equal(total, 3.0 * values[0])
        group.check()
        if not right:
            raise EngineError(f"{group.transport} returned a wrong sum")
