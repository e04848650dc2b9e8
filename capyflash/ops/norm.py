"""Residual addition fused with RMSNorm."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from capyflash.device.extension import native, stream
from capyflash.ops.rounded import Rounded, Rounding
from capyflash.ops.tiles import new_activations


@dataclass(frozen=True)
class Norm:
    """`x / sqrt(mean(x²) + eps) * gain`; the gain is float32, with any `1 +` already applied."""

    gain: Tensor
    eps: float
    rounding: Rounding | None = None
    """With this, a GPU's `add_norm` rounds its result for the product that follows."""
    keeps_unrounded: bool = False
    tiled: bool = False
    """Whether all that read its result on a GPU take it tiled."""

    def __call__(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.gain.shape, self.gain, self.eps)


def add_norm(
    parts: Tensor, residual: Tensor | None, norm: Norm, peer: Tensor | None = None
) -> tuple[Tensor, Any]:
    """Returns the new float32 residual, `residual + Σ parts`, and its norm as activations: a
    tensor, or `Rounded` if the norm has a rounding.

    `parts` is `[parts, tokens, width]`. `peer` is the other rank's BF16 share; the two shares'
    sum is rounded to BF16, as NCCL's is. No argument is overwritten.
    """
    if not parts.is_cuda:
        total = parts[0] if len(parts) == 1 else parts.sum(0)
        if peer is not None:
            total = (total + peer).bfloat16().float()
        total = total if residual is None else residual + total
        return total, norm(total)
    _, tokens, width = parts.shape
    total = parts.new_empty((tokens, width), dtype=torch.float32)
    normed = rounded = None
    if not norm.rounding or norm.keeps_unrounded:
        normed = new_activations(parts, tokens, width, norm.tiled)
    if norm.rounding:
        rounded = Rounded(norm.rounding, tokens, width, parts)
        rounded.unrounded = normed
    native.add_norm(
        parts=parts,
        peer=peer,
        residual=residual,
        gain=norm.gain,
        eps=norm.eps,
        total=total,
        normed=normed,
        rounded=None if rounded is None else rounded.handle,
        stream=stream(),
    )
    return total, normed if rounded is None else rounded


def sum_parts(parts: Tensor) -> Tensor:
    """The parts as one, in the activations' dtype. Torch's order of adding may follow the shape."""
    if not parts.is_cuda:
        return parts.sum(0, keepdim=True)
    out = parts.new_empty((1, *parts.shape[1:]), dtype=torch.bfloat16)
    native.sum_parts(parts=parts, out=out, stream=stream())
    return out
