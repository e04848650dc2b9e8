"""The memory that a rank's steps need besides weights, cache and state."""

from dataclasses import dataclass

import torch

from capyflash.device.extension import activation_dtype
from capyflash.executor.short_prefill import WIDTHS
from capyflash.model.text import TextModel
from capyflash.model.vision import VisionTower

LIBRARY_BYTES = 256 << 20
"""cuBLAS's kernels and workspace, CUDA graphs, and the allocator's pools of small tensors."""

# In bytes for each value of a token's hidden state: the float32 residual and, in BF16, its norm,
# the sum that is being finished and the one that is being made.
_STREAM_BYTES = 4 + 3 * 2
_UNFUSED_FLOAT32 = 4
"""How many times more the CPU's ops take: they work in float32, and fuse nothing."""


@dataclass(frozen=True)
class Workspace:
    prefill: int
    """One block that serves both a prefill chunk and the vision tower, which never run at once."""
    graphs: int
    """Shared by the graphs of rounds and of short prefills."""

    @property
    def total(self) -> int:
        return LIBRARY_BYTES + self.prefill + self.graphs


def estimate_workspace(
    model: TextModel,
    device: torch.device,
    *,
    chunk: int,
    round_tokens: int,
    taps: int,
    tower: VisionTower | None,
    picture_tokens: int,
) -> Workspace:
    """`taps` counts the layers whose output a drafter reads."""
    hidden = model.config.hidden_size
    scale = _UNFUSED_FLOAT32 if activation_dtype(device) is torch.float32 else 1
    stream = (_STREAM_BYTES + 2 * taps) * hidden
    in_a_layer = max(sublayer.prefill_bytes(chunk) for sublayer in model.sublayers)
    # After the layers, a drafter joins the taps and expands the weight that projects them.
    after_layers = (
        taps * hidden * (2 * chunk + 2 * hidden * len(model.vocabulary) // model.config.vocab_size)
    )
    prefill = scale * (chunk * stream + max(in_a_layer, after_layers))
    if tower:
        embeddings = scale * 2 * hidden * (picture_tokens + chunk)
        prefill = max(prefill + embeddings, tower.workspace_bytes(picture_tokens))
    # In a graph, sums come in up to eight float32 parts. A round's tokens have two rows of logits.
    per_token = stream + (32 + 6 * taps) * hidden
    short = WIDTHS[-1] * per_token + max(
        layer.prefill_bytes(WIDTHS[-1]) for layer in model.sublayers
    )
    a_round = round_tokens * (per_token + 8 * len(model.vocabulary))
    a_round += max(sublayer.round_bytes(round_tokens) for sublayer in model.sublayers)
    return Workspace(prefill, max(short, a_round))
