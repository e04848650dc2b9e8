"""One rank's device. All that differs between a CPU and a GPU, outside the ops, is here."""

import ctypes
import gc
import logging
import os
import resource
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from capyflash.device.extension import native, sm_count
from capyflash.device.graphs import Graphs, Replay
from capyflash.device.host_memory import free_host_bytes
from capyflash.device.targets import built_targets, code_for

log = logging.getLogger(__name__)

# oneDNN and torch each keep 1,024 compiled products, one per shape at half a MiB apiece, so a
# server would grow with every new prompt length. Compiling one again takes under a millisecond.
_CPU_CACHE_SIZES = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "128", "LRU_CACHE_CAPACITY": "128"}
_SYNC_FLAGS = {"auto": 0, "spin": 1, "yield": 2, "blocking": 4}
# The driver sets aside a stack for every thread that the card can hold, and grows it for any kernel
# that needs more. Its default of 1 KiB takes 105 MiB of an RTX 5070 Ti, and our kernels use none.
_STACK_BYTES = 128
BLAS_WORKSPACE_BYTES = 32 << 20
"""The most that torch gives cuBLAS for one thread."""
_FIRST_CAPABILITY_WITH = {"nvfp4": (10, 0), "fp8": (8, 9), "int8": (8, 0)}


def release_caches() -> None:
    """Gives back what libraries keep for reuse. No engine may be open: its graphs point there."""
    gc.collect()
    if torch.cuda.is_initialized():
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # Only glibc has it.
        trim(0)


class Device:
    """A CPU, or if `device` is a GPU the subclass for that. Threads use it only inside `bound`."""

    name = "CPU"
    is_asynchronous = False
    """Whether a step may still be running when its call has returned."""
    transports: tuple[str, ...] = ("gloo",)
    """The ways to join two ranks, best first."""
    fast_precisions: tuple[str, ...] = ()
    """The formats narrower than BF16 in which it multiplies faster, fastest first."""
    needs_warm_up = has_graphs = False
    arithmetic = "cpu"
    """Equal for two devices only if they compute the same bits from the same inputs."""

    def __new__(cls, device: torch.device, *_: Any) -> "Device":
        return super().__new__(_Gpu if device.type == "cuda" else cls)

    def __init__(self, device: torch.device, ranks: int, sync: str):
        self.torch = device
        self._threads = max(1, min(torch.get_num_threads(), len(os.sched_getaffinity(0)) // ranks))
        for variable, size in _CPU_CACHE_SIZES.items():
            os.environ.setdefault(variable, size)

    @contextmanager
    def bound(self) -> Iterator[None]:
        with torch.inference_mode(), self._as_default():
            yield

    def step_limit(self, stall_seconds: float) -> float:
        """After how long a step counts as hung. A CPU may rightly take hours."""
        return float("inf")

    def replayer(self, graphs: bool) -> Replay:
        return lambda key, work: work()

    def synchronize(self) -> None:
        """Waits for all work so far."""

    def free_bytes(self) -> int:
        return free_host_bytes()

    def trim(self) -> None:
        """Gives back memory that no tensor is using."""

    def reserve(self, size: int, hands_over: bool) -> None:
        """Claims one block, from which later temporaries are cut.

        If this thread `hands_over` the steps to another, that must first call `take_over`.
        """

    def take_over(self) -> None:
        """Takes what libraries keep for each thread, which must not come out of that block."""

    def peak_mib(self) -> float:
        """On the CPU, peak resident memory; on a GPU, all that was ever reserved for tensors."""
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10

    def _as_default(self) -> AbstractContextManager[object]:
        return _using_threads(self._threads)


class _Gpu(Device):
    is_asynchronous = needs_warm_up = has_graphs = True
    transports = ("mailbox", "nccl")

    def __init__(self, device: torch.device, ranks: int, sync: str):
        self.torch, self.name = device, torch.cuda.get_device_name(device)
        capability = torch.cuda.get_device_capability(device)
        native.bind_device(index=device.index)
        native.set_device_flags(flags=_SYNC_FLAGS[sync])
        native.set_stack_bytes(size=_STACK_BYTES)
        if code_for(capability, built_targets()) == "ptx":
            log.info(
                "the driver is compiling the kernels for %s; the first time takes minutes",
                self.name,
            )
        # All at once and now, since later the other rank would give up waiting for this one.
        target = native.load_kernels()
        torch.cuda.set_device(device)
        torch.cuda.reset_peak_memory_stats(device)
        # Its work goes before a side stream's, and after the copies that another rank awaits.
        self._stream = torch.cuda.Stream(device, priority=-1)
        in_data_centres = capability == (8, 0) or capability[0] in (9, 10)
        # The chips of GeForce cards run BF16 and FP8 at half rate when they sum in float32.
        order = ("nvfp4", "fp8", "int8") if in_data_centres else ("nvfp4", "int8", "fp8")
        self.fast_precisions = tuple(n for n in order if capability >= _FIRST_CAPABILITY_WITH[n])
        self.arithmetic = f"{self.name}, {sm_count(device)} SMs, code for sm_{target}"

    def step_limit(self, stall_seconds: float) -> float:
        return stall_seconds

    def replayer(self, graphs: bool) -> Replay:
        return Graphs().run if graphs else super().replayer(graphs)

    def synchronize(self) -> None:
        self._stream.synchronize()

    def free_bytes(self) -> int:
        self.trim()
        return torch.cuda.mem_get_info(self.torch)[0]

    def trim(self) -> None:
        torch.cuda.empty_cache()

    def reserve(self, size: int, hands_over: bool) -> None:
        self.take_over()
        spare = BLAS_WORKSPACE_BYTES * hands_over
        self._for_next_thread = torch.empty(spare, dtype=torch.uint8, device=self.torch)
        # Torch keeps the freed block. Left alone, it would claim new ones for each size of tensor,
        # and the vision tower could not reuse what a prefill had left.
        torch.empty(size, dtype=torch.uint8, device=self.torch)

    def take_over(self) -> None:
        # cuBLAS takes its workspace at a thread's first product, from the smallest block that fits.
        square = torch.zeros(16, 16, dtype=torch.bfloat16, device=self.torch)
        self._for_next_thread = torch.empty(0)
        torch.nn.functional.linear(square, square)

    def peak_mib(self) -> float:
        return torch.cuda.max_memory_reserved(self.torch) / 2**20

    def _as_default(self) -> AbstractContextManager[object]:
        native.bind_device(index=self.torch.index)
        torch.cuda.set_device(self.torch)
        return torch.cuda.stream(self._stream)


@contextmanager
def _using_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
