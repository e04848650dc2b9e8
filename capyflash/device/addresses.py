"""Tensors over device memory that they do not own."""

from types import SimpleNamespace

import torch
from torch import Tensor


def bytes_at(address: int, size: int) -> Tensor:
    interface = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device="cuda")


def borrowed(tensor: Tensor) -> Tensor:
    """The same elements, but holding this does not keep the allocator from reusing them."""
    storage = tensor.untyped_storage()
    whole = bytes_at(storage.data_ptr(), storage.nbytes()).view(tensor.dtype)
    return whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
