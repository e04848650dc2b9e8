"""Residual addition fused with RMSNorm."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from capyflash.device.extension import native, stream


@dataclass(frozen=True)
class Norm:
    """`x / sqrt(mean(x²) + eps) * gain`; the gain is float32, with any `1 +` already applied."""

    gain: Tensor
    eps: float

    def __call__(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.gain.shape, self.gain, self.eps)


def add_norm(
    parts: Tensor, residual: Tensor | None, norm: Norm, peer: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Returns the new float32 residual, `residual + Σ parts`, and its norm as activations.

    `parts` is `[parts, tokens, width]`. `peer` is the other rank's BF16 share; the two shares'
    sum is rounded to BF16, as NCCL's is. No argument is overwritten.
    """
    if not parts.is_cuda:
        total = parts[0] if len(parts) == 1 else parts.sum(0)
        if peer is not None:
            total = (total + peer).bfloat16().float()
        total = total if residual is None else residual + total
        return total, norm(total)
    total, normed = norm_outputs(parts)
    native.add_norm(
        parts=parts,
        peer=peer,
        residual=residual,
        gain=norm.gain,
        eps=norm.eps,
        total=total,
        normed=normed,
        stream=stream(),
    )
    return total, normed


def sum_parts(parts: Tensor) -> Tensor:
    """The parts as one, in the activations' dtype. Torch's order of adding may follow the shape."""
    if not parts.is_cuda:
        return parts.sum(0, keepdim=True)
    out = parts.new_empty((1, *parts.shape[1:]), dtype=torch.bfloat16)
    native.sum_parts(parts=parts, out=out, stream=stream())
    return out


def norm_outputs(parts: Tensor) -> tuple[Tensor, Tensor]:
    shape = parts.shape[1:]
    return parts.new_empty(shape, dtype=torch.float32), parts.new_empty(shape, dtype=torch.bfloat16)
