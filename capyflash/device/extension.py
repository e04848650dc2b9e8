"""The door to the CUDA extension."""

import ctypes
import functools
import importlib
import weakref
from typing import Any

import torch

from capyflash.errors import SettingsError


@functools.cache
def kernels() -> Any:
    try:
        return importlib.import_module("capyflash._C")
    except ImportError as error:
        raise SettingsError(
            f"the CUDA extension is not usable ({error}); "
            "build it with launch/run, or pass --device cpu"
        ) from error


def stream() -> int:
    # Torch's own search for the device takes as long as a launch.
    return torch.cuda.current_stream(torch.cuda.current_device()).cuda_stream


@functools.cache
def sm_count(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


@functools.cache
def shared_bytes_per_sm(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).shared_memory_per_multiprocessor


def activation_dtype(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "cpu" else torch.bfloat16


def host_bytes(size: int, device: torch.device) -> torch.Tensor:
    """Host memory that `device` reaches directly. Torch's own would round up to a power of two."""
    if device.type == "cpu":
        return torch.empty(size, dtype=torch.uint8)
    try:
        address = kernels().allocate_pinned(size)
    except RuntimeError as error:
        raise SettingsError(
            f"cannot pin {size >> 20} MiB of host memory ({error}); "
            "lower --host-kv-mib and --host-state-slots, or drop --embedding-host"
        ) from error
    array = (ctypes.c_ubyte * size).from_address(address)
    weakref.finalize(array, kernels().free_pinned, address).atexit = False
    return torch.frombuffer(array, dtype=torch.uint8)
