"""Which device each rank gets, and what that device has."""

import ctypes
import gc
import os
import resource
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from capyflash.device.extension import kernels

# oneDNN and torch each keep 1,024 compiled products, one per shape at half a MiB apiece, so a
# server would grow with every new prompt length. Compiling one again takes under a millisecond.
_CPU_CACHE_SIZES = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "128", "LRU_CACHE_CAPACITY": "128"}
_SYNC_FLAGS = {"auto": 0, "spin": 1, "yield": 2, "blocking": 4}


def free_host_bytes() -> int:
    fields = dict(line.split(":") for line in Path("/proc/meminfo").read_text().splitlines())
    return int(fields["MemAvailable"].split()[0]) * 1024


def release_caches() -> None:
    """Gives back what libraries keep for reuse. No engine may be open: its graphs point there."""
    gc.collect()
    if torch.cuda.is_initialized():
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # Only glibc has it.
        trim(0)


class Device:
    """One rank's device. Every thread that touches it does so inside `bound`."""

    def __init__(self, device: torch.device, ranks: int, sync: str):
        self.torch = device
        self.is_cuda = device.type == "cuda"
        self._threads = max(1, min(torch.get_num_threads(), len(os.sched_getaffinity(0)) // ranks))
        if self.is_cuda:
            kernels().bind_device(device.index)
            kernels().set_device_flags(_SYNC_FLAGS[sync])
            torch.cuda.set_device(device)
            torch.cuda.reset_peak_memory_stats(device)
            self.stream = torch.cuda.Stream(device)
        else:
            for variable, size in _CPU_CACHE_SIZES.items():
                os.environ.setdefault(variable, size)
        self.name = torch.cuda.get_device_name(device) if self.is_cuda else "CPU"

    @contextmanager
    def bound(self) -> Iterator[None]:
        with torch.inference_mode():
            if self.is_cuda:
                kernels().bind_device(self.torch.index)
                torch.cuda.set_device(self.torch)
                with torch.cuda.stream(self.stream):
                    yield
                return
            before = torch.get_num_threads()
            torch.set_num_threads(self._threads)
            try:
                yield
            finally:
                torch.set_num_threads(before)

    def synchronize(self) -> None:
        if self.is_cuda:
            self.stream.synchronize()

    def free_bytes(self) -> int:
        if self.is_cuda:
            torch.cuda.empty_cache()
            return torch.cuda.mem_get_info(self.torch)[0]
        return free_host_bytes()

    def peak_mib(self) -> float:
        """On a GPU, all that was ever reserved for tensors; on the CPU, peak resident memory."""
        if self.is_cuda:
            return torch.cuda.max_memory_reserved(self.torch) / 2**20
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10
