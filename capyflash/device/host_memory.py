"""The host's memory: how much is free, and pieces of it that a GPU or another rank can reach."""

import ctypes
import io
import os
import platform
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from capyflash.device.extension import native
from capyflash.errors import SettingsError

_MFD_CLOEXEC = 1
# For cgroups v2 and v1: the controller's name, its limit, its use, and the part of that use which
# is only a cache of files.
_CGROUP_FILES = (
    ("", "memory.max", "memory.current", ("active_file", "inactive_file")),
    (
        "memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
)


def free_host_bytes(root: Path = Path("/")) -> int:
    """What this process could still take: the machine's free memory, or its container's if less."""
    available = _numbers(root / "proc/meminfo")["MemAvailable:"] * 1024
    return max(0, min([available, *_room_in_cgroups(root)]))


def _room_in_cgroups(root: Path) -> Iterator[int]:
    own = root / "proc/self/cgroup"
    lines = own.read_text().splitlines() if own.exists() else []
    paths = dict(line.split(":", 2)[1:] for line in lines)
    for controller, limit, used, cached in _CGROUP_FILES:
        path = Path(paths.get(controller, "/").lstrip("/"))
        for level in (path, *path.parents):
            folder = root / "sys/fs/cgroup" / controller / level
            with suppress(OSError, ValueError):  # This level is hidden, or its limit is "max".
                most, now = (int((folder / name).read_text()) for name in (limit, used))
                statistics = _numbers(folder / "memory.stat")
                yield most - now + sum(statistics.get(name, 0) for name in cached)


def _numbers(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, path.read_text().splitlines())}


def pinning_is_scarce() -> bool:
    """Under WSL2 and Docker Desktop little can be pinned, and one failure spoils later pins."""
    return "microsoft" in platform.release().lower()


def host_bytes(size: int, device: torch.device) -> Tensor:
    """Host memory that `device` reaches directly. Torch's own would round up to a power of two."""
    if device.type == "cpu":
        return torch.empty(size, dtype=torch.uint8)
    try:
        address = native.allocate_pinned(size)
    except RuntimeError as error:
        raise SettingsError(
            f"cannot pin {size >> 20} MiB of host memory ({error}); drop --embedding-host"
        ) from error
    array = (ctypes.c_ubyte * size).from_address(address)
    weakref.finalize(array, native.free_pinned, address).atexit = False
    return torch.frombuffer(array, dtype=torch.uint8)


def read_buffer(shape: tuple[int, ...], device: torch.device) -> Tensor:
    """Host bytes to read a file into, on their way to `device`."""
    # Torch recycles pinned buffers, which spares a page fault for every page read.
    return torch.empty(shape, dtype=torch.uint8, device="cpu", pin_memory=device.type == "cuda")


def zero_bytes(rows: int, width: int, device: torch.device) -> Tensor:
    if device.type == "cpu":
        # NumPy's zeros take no memory until they are written.
        return torch.from_numpy(np.zeros((rows, width), np.uint8))
    return torch.zeros(rows, width, dtype=torch.uint8, device=device)


def memory_file() -> io.FileIO:
    """An empty file in memory, which no kill can leave behind."""
    # Python has `os.memfd_create` only if it was built against a recent libc; conda's is not.
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"capyflash", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return io.FileIO(descriptor, "r+")


@contextmanager
def shared_file() -> Iterator[str]:
    """The path of such a file, for a process that is running already."""
    with memory_file() as file:
        yield f"/proc/{os.getpid()}/fd/{file.fileno()}"
