"""A piece of a few hundred tokens, replayed from graphs.

It expands the weights as any long piece does, but a GPU is through with it sooner than the host
could launch it kernel by kernel. Only attention and the large sums between ranks are still
launched one by one.
"""

import functools
import logging
from collections.abc import Callable

import torch
from torch import Tensor

from capyflash.device.devices import BLAS_WORKSPACE_BYTES
from capyflash.device.extension import activation_dtype
from capyflash.device.graphs import Replay
from capyflash.device.uploads import Uploads
from capyflash.executor.short_prefill import PaddedInputs, Shape
from capyflash.model.text import Features, Tokens
from capyflash.ops.batch import Batch, Kind, Span
from capyflash.ops.delta_net import Block
from capyflash.ops.room import Room

log = logging.getLogger(__name__)

MAX_MEDIUM_TOKENS = 512
# Padding costs products little, as they take up to 128 tokens at a time, but it crosses the link.
_SHAPES = [Shape(1, width) for width in (160, 208, 256, 320, 384, MAX_MEDIUM_TOKENS)]


def medium_shapes(chunk: int) -> list[Shape]:
    """Those that are needed, smallest first."""
    return [shape for shape in _SHAPES if shape.width <= chunk]


def room_size(copy_bytes: int, feature_bytes: int) -> int:
    """For the weights' copies, and then for each token's features. Even a small model's is too
    large for any block but the workspace, so that the allocator has no choice."""
    return max(copy_bytes, MAX_MEDIUM_TOKENS * feature_bytes, BLAS_WORKSPACE_BYTES + (1 << 20))


class MediumPrefill:
    def __init__(
        self,
        forward: Callable[..., Features],
        copy_bytes: int,
        features: tuple[int, int],
        upload: Uploads,
        device: torch.device,
    ):
        """`features` are how many a token has, with its hidden state, and their size."""
        self._forward, self._features = forward, features
        self._inputs = PaddedInputs(_SHAPES[-1], upload, device)
        self._device, self._dtype = device, activation_dtype(device)
        self._room_size = room_size(copy_bytes, features[0] * features[1] * self._dtype.itemsize)
        self._home: int | None = None
        """The room's address in the graphs."""
        self._batches: dict[Shape, Batch] = {}

    def __call__(
        self, span: Span, blocks: list[Block], tokens: list[int], replay: Replay
    ) -> Features:
        shape = next(s for s in _SHAPES if s.width >= len(tokens))
        spans, padded_blocks, ids = self._inputs.fill(shape, [span], blocks, tokens)
        # The graphs keep the batch with which they were captured.
        batch = self._batches.setdefault(
            shape, Batch(spans, shape.width, Kind.LONG_PREFILL, blocks=padded_blocks)
        )
        batch.start = span.start
        room, (count, size) = self._claim_room(), self._features
        # Once the copies are dead, the results take their place.
        results = Room(room).new_empty((count, shape.width, size), dtype=self._dtype)
        enqueue = functools.partial(self._enqueue, Tokens(ids[None]), batch, room, results)
        self._home = self._home or room.data_ptr()
        if room.data_ptr() == self._home:
            replay(("prefill", shape), enqueue)
        else:  # The launches are the same, so the other rank need not know.
            log.debug("no graphs for this piece: a picture or the like is in their workspace")
            enqueue()
        hidden, *taps = (rows[: span.count].clone() for rows in results)
        return Features(hidden, taps)

    def _claim_room(self) -> Tensor:
        """It is cut from the workspace of longer pieces, as a rule at the same address. In the
        graphs' pool, the copies would take that much memory a second time."""
        return torch.empty(self._room_size, dtype=torch.uint8, device=self._device)

    def _enqueue(self, tokens: Tokens, batch: Batch, room: Tensor, results: Tensor) -> None:
        features = self._forward([(tokens, batch)], room=room)
        torch.stack((features.hidden, *features.taps), out=results)
