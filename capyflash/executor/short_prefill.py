"""Short pieces of one or more prompts, replayed as one graph.

Launching a pass kernel by kernel takes the host longer than a GPU takes to run it for an agent's
short turn. So such a step is padded to one of a few shapes, each of which has a graph.
"""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from capyflash.device.graphs import Replay
from capyflash.device.uploads import Uploads
from capyflash.executor.features import KeptFeatures
from capyflash.model.text import Features, Tokens
from capyflash.ops.batch import MAX_ROUND_TOKENS, SPAN_INTS, Batch, Kind, Span
from capyflash.ops.delta_net import BLOCK_INTS, BLOCK_TOKENS, Block
from capyflash.ops.vendor import EXPAND_ABOVE_TOKENS
from capyflash.runtime.messages import MAX_PIECE_CUTS
from capyflash.sizes import ceil_div

_WIDTHS = (8, 16, 32, 48, 64, 96, EXPAND_ABOVE_TOKENS)
_SHARED_WIDTHS = (64, 128, 160, 208, MAX_ROUND_TOKENS)
_PADDING = -1


class Shape(NamedTuple):
    sequences: int
    width: int

    @property
    def blocks(self) -> int:
        """The most that DeltaNet may need: every piece and every cut can leave one part full."""
        return ceil_div(self.width, BLOCK_TOKENS) + self.sequences * (1 + MAX_PIECE_CUTS) - 1

    @property
    def sections(self) -> tuple[int, int, int]:
        return self.sequences * SPAN_INTS, self.blocks * BLOCK_INTS, self.width


def short_shapes(max_sequences: int) -> list[Shape]:
    """Smallest first."""
    shared = sorted({min(size, max_sequences) for size in (2, 4, 16)} - {1})
    alone = [Shape(1, width) for width in _WIDTHS]
    return alone + [Shape(size, width) for size in shared for width in _SHARED_WIDTHS]


class PaddedInputs:
    """Where the graphs of prefills read their spans, DeltaNet's blocks and their tokens."""

    def __init__(self, largest: Shape, upload: Uploads, device: torch.device):
        self._memory = torch.zeros(sum(largest.sections), dtype=torch.int32, device=device)
        self._upload = upload

    def fill(
        self, shape: Shape, spans: list[Span], blocks: list[Block], tokens: list[int]
    ) -> tuple[Tensor, Tensor, Tensor]:
        values: list[int] = []
        tables = ([*itertools.chain(*spans)], [*itertools.chain(*blocks)])
        for numbers, size in zip(tables, shape.sections[:2], strict=True):
            values += numbers + [0] * (size - len(numbers))
        values += tokens + [_PADDING] * (shape.width - len(tokens))
        parts = self._memory[: len(values)].copy_(self._upload(values)).split(shape.sections)
        return parts[0].view(-1, SPAN_INTS), parts[1].view(-1, BLOCK_INTS), parts[2]


class ShortPrefill:
    def __init__(
        self,
        forward: Callable[[list[tuple[Tokens, Batch]]], Features],
        kept: KeptFeatures,
        upload: Uploads,
        max_sequences: int,
        device: torch.device,
    ):
        self._forward, self._kept = forward, kept
        self._shapes = short_shapes(max_sequences)
        self._inputs = PaddedInputs(self._shapes[-1], upload, device)

    def __call__(
        self, spans: list[Span], blocks: list[Block], tokens: list[int], replay: Replay
    ) -> Features:
        """The features stay valid until the next step."""
        shape = next(
            s for s in self._shapes if s.sequences >= len(spans) and s.width >= len(tokens)
        )
        inputs = self._inputs.fill(shape, spans, blocks, tokens)
        replay(("prefill", shape), functools.partial(self._enqueue, *inputs))
        return self._kept.first(len(tokens))

    def _enqueue(self, spans: Tensor, blocks: Tensor, tokens: Tensor) -> None:
        batch = Batch(spans, len(tokens), Kind.SHORT_PREFILL, blocks=blocks)
        self._kept.keep(self._forward([(Tokens(tokens[None]), batch)]))
