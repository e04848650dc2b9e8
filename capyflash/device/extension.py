"""The CUDA extension, and the facts about a GPU that choose how its kernels are launched."""

import functools
import importlib
from types import ModuleType
from typing import TYPE_CHECKING

import torch

from capyflash.errors import SettingsError


@functools.cache
def kernels() -> ModuleType:
    """Imports the extension. Ops reach it through `native`, which mypy can check."""
    try:
        return importlib.import_module("capyflash._C")
    except ImportError as error:
        raise SettingsError(
            f"the CUDA extension is not usable ({error}); "
            "build it with launch/run, or pass --device cpu"
        ) from error


if TYPE_CHECKING:
    from capyflash import _C as native
else:

    class _ImportedOnUse:
        """A CPU needs no extension, so it may be missing until a kernel is called."""

        def __getattr__(self, name: str) -> object:
            return getattr(kernels(), name)

    native = _ImportedOnUse()


def stream() -> int:
    # `torch.cuda.current_stream()` builds an object, which takes as long as a launch.
    return torch._C._cuda_getCurrentRawStream(torch._C._cuda_getDevice())


@functools.cache
def sm_count(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


@functools.cache
def shared_bytes_per_sm(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).shared_memory_per_multiprocessor


def activation_dtype(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "cpu" else torch.bfloat16
