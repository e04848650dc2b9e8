"""The door to the CUDA extension."""

import functools
import importlib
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
    return torch.cuda.current_stream().cuda_stream


@functools.cache
def sm_count(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


def activation_dtype(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "cpu" else torch.bfloat16


def ceil_div(value: int, unit: int) -> int:
    return -(-value // unit)
