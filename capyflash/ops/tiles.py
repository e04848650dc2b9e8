"""A round's activations in the order in which the decode GEMM reads them.

One of its loads takes 32 columns of eight tokens. In plain rows those are halves of eight cache
lines, and tiled they are four whole ones. A tiled tensor is a `[tokens, columns / 32, 32]` view of
memory that is laid out as `[columns / 32, 8 or 16, 32]`, so `flatten(1)` gives plain rows.
"""

import torch
from torch import Tensor

from capyflash.sizes import round_up

_RUN_COLUMNS = 32
_MOST_TOKENS = 16


def is_tiled(x: Tensor) -> bool:
    return x.dim() == 3


def new_activations(beside: Tensor, tokens: int, columns: int, tiled: bool) -> Tensor:
    """Room for BF16 values on a GPU. A shape that tiles do not suit comes in plain rows."""
    if not tiled or not 1 < tokens <= _MOST_TOKENS or columns % _RUN_COLUMNS:
        return beside.new_empty((tokens, columns), dtype=torch.bfloat16)
    shape = (columns // _RUN_COLUMNS, round_up(tokens, 8), _RUN_COLUMNS)
    return beside.new_empty(shape, dtype=torch.bfloat16)[:, :tokens].transpose(0, 1)
