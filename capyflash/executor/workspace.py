"""The memory that a rank's steps need besides weights, cache and state."""

from dataclasses import dataclass

import torch

from capyflash.device.extension import activation_dtype
from capyflash.executor.features import most_kept_rows
from capyflash.executor.medium_prefill import medium_shapes, room_size
from capyflash.executor.short_prefill import short_shapes
from capyflash.model.look_ahead import most_prefill_bytes
from capyflash.model.text import TextModel
from capyflash.model.vision import VisionTower
from capyflash.ops.batch import MAX_ROUND_TOKENS
from capyflash.ops.delta_net import BLOCK_TOKENS
from capyflash.ops.vendor import EXPAND_ABOVE_TOKENS
from capyflash.runtime.speculation import Speculation

LIBRARY_BYTES = 256 << 20
"""cuBLAS's kernels and workspace, and the allocator's pools of small tensors."""

# In bytes for each value of a token's hidden state: the float32 residual and, in BF16, its norm,
# the sum that is being finished and the one that is being made.
_STREAM_BYTES = 4 + 3 * 2
_BYTES_PER_CAPTURED_SUBLAYER = 18 << 10
_BYTES_PER_INTERRUPTION = 128 << 10
_DRAFT_SUBLAYERS = 24
_UNFUSED_FLOAT32 = 4
"""How many times more the CPU's ops take: they work in float32, and fuse nothing."""


@dataclass(frozen=True)
class Workspace:
    prefill: int
    """One block that serves both a prefill chunk and the vision tower, which never run at once."""
    graphs: int
    """The graphs of rounds and of short and medium prefills, and the memory that they share."""
    picture: int
    """How much of `prefill` the vision tower needs."""

    @property
    def total(self) -> int:
        return LIBRARY_BYTES + self.prefill + self.graphs


def estimate_workspace(
    model: TextModel,
    device: torch.device,
    *,
    ranks: int,
    chunk: int,
    speculation: Speculation,
    taps: int,
    tower: VisionTower | None,
    picture_tokens: int,
) -> Workspace:
    """`taps` counts the layers whose output a drafter reads."""
    hidden = model.config.hidden_size
    scale = _UNFUSED_FLOAT32 if activation_dtype(device) is torch.float32 else 1
    stream = (_STREAM_BYTES + 2 * taps) * hidden
    in_a_layer = most_prefill_bytes(model.sublayers, chunk)
    # After the layers, a drafter joins the taps and expands the weight that projects them.
    after_layers = (
        taps * hidden * (2 * chunk + 2 * hidden * len(model.vocabulary) // model.config.vocab_size)
    )
    prefill = scale * (chunk * stream + max(in_a_layer, after_layers))
    widest = max((shape.width for shape in medium_shapes(chunk)), default=0)
    if widest and device.type != "cpu":
        # A medium prefill holds its room throughout. Its other temporaries are the graphs'.
        copies = max(sublayer.copy_bytes(widest) for sublayer in model.sublayers)
        features = 2 * (1 + taps) * hidden
        beside = max([widest * features, *(a.scratch_bytes(widest) for a in model.attentions)])
        prefill = max(prefill, room_size(copies, features) + beside)
    picture = tower.workspace_bytes(picture_tokens) if tower else 0
    if tower:
        embeddings = scale * 2 * hidden * (picture_tokens + chunk)
        prefill = max(prefill + embeddings, picture)
    round_tokens = speculation.max_sequences * speculation.round_width
    logits = 4 * round_tokens * len(model.vocabulary)
    prefill = max(prefill, logits)  # A wide draw keeps them a second time.

    # In a graph, sums come in up to eight float32 parts, and taps in float32.
    per_token = stream + (32 + 6 * taps) * hidden
    shapes = short_shapes(speculation.max_sequences)
    padded = shapes[-1].blocks * BLOCK_TOKENS - EXPAND_ABOVE_TOKENS
    short = shapes[-1].width * per_token + max(
        layer.prefill_bytes(EXPAND_ABOVE_TOKENS) + padded * layer.bytes_per_token
        for layer in model.sublayers
    )
    medium = widest * (stream + max(layer.bytes_per_token for layer in model.sublayers))
    a_round = round_tokens * per_token + logits
    a_round += max(sublayer.round_bytes(round_tokens) for sublayer in model.sublayers)
    kept = logits + 2 * scale * most_kept_rows(speculation) * (1 + taps) * hidden
    passes, drafts = count_graphs(speculation, chunk)
    # The driver keeps this much on an H200, once every shape has been captured.
    sublayers = passes * len(model.sublayers) + drafts * _DRAFT_SUBLAYERS
    captured = _BYTES_PER_CAPTURED_SUBLAYER * sublayers
    captured += _BYTES_PER_INTERRUPTION * count_interruptions(model, ranks, chunk)
    return Workspace(prefill, kept + max(short, medium, a_round) + captured, picture)


def count_graphs(speculation: Speculation, chunk: int) -> tuple[int, int]:
    """The most that a rank captures: of passes through the model, and of drafts."""
    batches = len(speculation.batch_sizes)
    passes = len(short_shapes(speculation.max_sequences)) + batches * len(speculation.widths)
    passes += len(medium_shapes(chunk)) + speculation.is_plain  # the last is for running ahead
    return passes, 2 * batches * sum(effort.depth > 0 for effort in speculation.efforts)


def count_interruptions(model: TextModel, ranks: int, chunk: int) -> int:
    """How often one graph ends and another begins, in all medium prefills together."""
    widths = [shape.width for shape in medium_shapes(chunk)]
    large_sums = (1 + len(model.sublayers)) * sum(width > MAX_ROUND_TOKENS for width in widths)
    return len(widths) * len(model.attentions) + large_sums * (ranks > 1)
