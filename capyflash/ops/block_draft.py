"""DFlash2's convolution over the tokens of a block."""

import torch
import torch.nn.functional as F
from torch import Tensor

from capyflash.device.extension import activation_dtype, native, stream


def block_convolution(z: Tensor, offsets: Tensor, base: Tensor, side: int, width: int) -> Tensor:
    """`out[i] = Σ_lag (base[side, lag] + offset[i, side, lag]) * z[i - lag]`, as one part.

    `z` is one part, `[1, tokens, hidden]`; nothing crosses its blocks of `width` tokens. `base`
    is float32 `[2, lags, hidden]`. `offsets` are parts of `[tokens, 2 * lags * groups]`, each
    value serving a group of channels.
    """
    _, tokens, hidden = z.shape
    lags = base.shape[1]
    if z.is_cuda:
        out = torch.empty_like(z, dtype=activation_dtype(z.device))
        native.block_convolution(
            z=z, offsets=offsets, base=base, side=side, width=width, out=out, stream=stream()
        )
        return out
    offset = offsets.sum(0).view(tokens, 2, lags, -1)[:, side]
    kernel = base[side] + offset.repeat_interleave(hidden // offset.shape[-1], dim=-1)
    blocks = F.pad(z.view(-1, width, hidden), (0, 0, lags - 1, 0))
    shifted = blocks.unfold(1, lags, 1).flip(-1).flatten(0, 1).mT
    return (kernel * shifted).sum(1)[None]
