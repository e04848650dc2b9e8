"""Where a graph leaves the target's hidden states, for the drafter and the head to read later."""

import torch

from capyflash.device.extension import activation_dtype
from capyflash.model.text import Features
from capyflash.ops.batch import MAX_ROUND_TOKENS
from capyflash.ops.vendor import EXPAND_ABOVE_TOKENS
from capyflash.runtime.speculation import Speculation


def most_kept_rows(speculation: Speculation) -> int:
    """A lone sequence's round is narrower than its longest short prefill."""
    return MAX_ROUND_TOKENS if speculation.max_sequences > 1 else EXPAND_ABOVE_TOKENS


class KeptFeatures:
    """Graphs share their memory, so nothing that one computes may stay there."""

    def __init__(self, rows: int, hidden: int, taps: int, device: torch.device):
        self._hidden, self._taps = (
            torch.zeros(rows, width, dtype=activation_dtype(device), device=device)
            for width in (hidden, taps * hidden)
        )

    def keep(self, features: Features) -> None:
        rows = len(features.hidden)
        self._hidden[:rows] = features.hidden
        if features.taps:
            self._taps[:rows] = torch.cat(features.taps, dim=1)

    def first(self, rows: int) -> Features:
        """The taps come side by side, as one."""
        return Features(self._hidden[:rows], [self._taps[:rows]])
