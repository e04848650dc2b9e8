"""The two operations that only DFlash2 has."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from capyflash.device.extension import activation_dtype, native, stream
from capyflash.ops.sampling import Draws, Rule, merge_candidates

MAX_SELECTOR_CANDIDATES = 32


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


@dataclass(frozen=True)
class Selector:
    """Codebooks `[vocabulary, rank]` that score a candidate by the token before it."""

    predecessor: Tensor
    successor: Tensor
    top_k: int


def select_drafts(candidates: Tensor, hidden: Tensor, selector: Selector, draws: Draws) -> None:
    """Fills the negative drafts in `draws.tokens`, left to right, with the best of

        logit + Σ predecessor[previous token] * hidden * successor[candidate]

    over the `top_k` candidates of `[ranks, rows, CANDIDATES]`. `hidden` is parts of
    `[rows, rank]`. A sampled request adds the target's noise.
    """
    if candidates.is_cuda:
        native.select_drafts(
            candidates=candidates,
            hidden=hidden,
            predecessor=selector.predecessor,
            successor=selector.successor,
            top_k=selector.top_k,
            draws=draws.handle,
            stream=stream(),
        )
        return
    for row, (sequence, seq_id, column, position) in enumerate(draws.each()):
        if draws.tokens[sequence, column + 1] >= 0:
            continue
        logits, ids = (t[: selector.top_k] for t in merge_candidates(candidates[:, row]))
        context = selector.predecessor[draws.tokens[sequence, column]] * hidden[:, row].sum(0)
        scores = logits + selector.successor[ids] @ context
        rule = Rule.unpack(draws.state.rules[seq_id])
        if rule.temperature:
            scores = scores / rule.temperature + rule.noise(ids, position)
        draws.tokens[sequence, column + 1] = ids[scores.argmax()]
