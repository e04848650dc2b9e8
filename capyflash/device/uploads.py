"""Small lists of integers on their way to a device."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from capyflash.device.devices import Device
from capyflash.device.host_memory import host_bytes


class Uploads:
    """They pass through one pinned buffer, so that nothing has to be pinned while serving."""

    def __init__(self, device: Device, capacity: int):
        self._device = device
        self._buffer = host_bytes(4 * capacity, device.torch).view(torch.int32)
        self._array = self._buffer.numpy()
        self._used = 0

    def __call__(self, values: Sequence[int] | Sequence[Sequence[int]]) -> Tensor:
        """int32. On a GPU the copy is only enqueued."""
        array = np.asarray(values, np.int32)
        if self._used + array.size > len(self._array):
            self._device.synchronize()
            self.forget()
        place = slice(self._used, self._used + array.size)
        self._array[place], self._used = array.ravel(), place.stop
        return (
            self._buffer[place]
            .view(array.shape)
            .to(self._device.torch, non_blocking=True, copy=True)
        )

    def forget(self) -> None:
        """Frees the buffer. The device must have finished all copies so far."""
        self._used = 0
