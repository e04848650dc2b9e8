"""Memory for copies of weights, where they must land at the same addresses in every pass."""

import math

import torch
from torch import Tensor

from capyflash.sizes import round_up

ROOM_ALIGNMENT = 512


class Room:
    """Hands out consecutive parts of a uint8 tensor, with the call that allocates beside one."""

    def __init__(self, memory: Tensor):
        self._free = memory

    def new_empty(self, shape: tuple[int, ...], *, dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        part, self._free = self._free[:size], self._free[round_up(size, ROOM_ALIGNMENT) :]
        return part.view(dtype).view(shape)
