"""Products, expansions and the embedding."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from capyflash.doctor.kernels.deviation import Deviation, near, same
from capyflash.doctor.kernels.samples import GPU, random_matrix, tiled, weight_of
from capyflash.formats.matrix import Format
from capyflash.ops.linear import (
    GATE_INTERLEAVE,
    embed,
    linear,
    linear_logits,
    linear_parts,
    linear_swiglu,
)
from capyflash.ops.vendor import EXPAND_ABOVE_TOKENS, expanded

_PREFILL_TOKENS = EXPAND_ABOVE_TOKENS + 9


def products(
    format: Format, rows: int, columns: int, token_counts: tuple[int, ...] = (1, 5, 8, 13, 32, 75)
) -> Iterator[Deviation]:
    matrix = random_matrix(format, rows, columns, GPU)
    weight, values = weight_of([matrix], GPU), matrix.decode()
    x = _inputs(max(token_counts), columns)
    want = x.double() @ values.double().T
    alone = linear_logits(x[:1], weight), linear_parts(x[:1], weight)
    exact = 2e-5
    for tokens in token_counts:
        logits, parts = linear_logits(x[:tokens], weight), linear_parts(x[:tokens], weight)
        yield near(f"logits of {tokens} tokens", logits, want[:tokens], exact)
        yield near(f"parts of {tokens} tokens", parts.sum(0), want[:tokens], exact)
        yield near(f"{tokens} tokens in BF16", linear(x[:tokens], weight), want[:tokens], 4e-3)
        yield same(f"the first of {tokens} tokens' logits", logits[:1], alone[0])
        yield same(f"the first of {tokens} tokens' parts", parts[:, :1], alone[1])
        if weight.takes_tiles:
            yield same(f"{tokens} tiled tokens", linear_parts(tiled(x[:tokens]), weight), parts)
    yield same("the last token alone", linear_logits(x[-1:], weight), logits[-1:])
    misses = (weight.expand().float() - values).abs() / values.abs().clamp(min=1e-30)
    yield Deviation("the worst expanded value", float(misses.max()), 2**-8 + 1e-6)


def swiglu_and_embedding(format: Format, rows: int, columns: int) -> Iterator[Deviation]:
    matrix = random_matrix(format, rows, columns, GPU)
    weight, values = weight_of([matrix], GPU), matrix.decode()
    for tokens in (3, 11, 20, _PREFILL_TOKENS):
        x = _inputs(tokens, columns) / 16
        gate, up = (x.float() @ values.T).view(tokens, -1, 2, GATE_INTERLEAVE).unbind(2)
        got = linear_swiglu(x, expanded(weight, tokens))
        yield near(f"SwiGLU of {tokens} tokens", got, (F.silu(gate) * up).flatten(1), 1e-2)
        if weight.takes_tiles and tokens < _PREFILL_TOKENS:
            tiles = linear_swiglu(tiled(x), weight)
            yield same(f"SwiGLU of {tokens} tiled tokens", tiles.flatten(1), got)

    ids = torch.arange(-1, rows + 127, dtype=torch.int32, device=GPU).view(4, -1)[:, :-3]
    want = F.pad(weight.expand(), (0, 0, 101, 100))[ids.flatten() + 1]
    yield same("embedding", embed(ids, weight, first_id=100)[0], want)


def _inputs(tokens: int, width: int) -> Tensor:
    return torch.randn(tokens, width, device=GPU).bfloat16()
