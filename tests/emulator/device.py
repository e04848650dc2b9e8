"""Makes torch believe in one GPU, whose tensors are host memory that is marked as being there."""

import ctypes
import functools
import sys
import weakref
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from capyflash.device.extension import kernels
from capyflash.ranks.spawn import spawn
from tests.emulator.build import extension
from tests.emulator.cublas import STAND_INS
from tests.emulator.graph import Graph, captured_module

SMS = 4
GPU = torch.device("cuda", 0)
MIXES_DEVICES = {"copy_", "__getitem__", "__setitem__", "to"}
READS_BACK = {"item", "tolist", "cpu", "nonzero", "__bool__", "__int__", "__float__", "__index__"}
UNINITIALISED = {"empty", "empty_like", "new_empty"}
pinned = weakref.WeakSet()


class OnGpu(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    is_cuda, device = True, GPU

    def __repr__(self):
        return repr(self.cpu())


class HostGenerator:
    """A class, since libraries that are imported meanwhile use it in annotations."""

    def __new__(cls, device="cpu"):
        return torch._C.Generator()


def is_device(value):
    return isinstance(value, torch.device) or (isinstance(value, str) and value[:2] in ("cp", "cu"))


class Placement(TorchFunctionMode):
    """Follows where tensors are, and refuses what CUDA would refuse."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        if name in ("__get__", "device", "as_subclass") and not (
            name == "__get__" and function.__self__.__name__ in ("T", "mT")
        ):
            return function(*args, **kwargs)
        tensors = [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
        on_gpu = any(isinstance(t, OnGpu) for t in tensors)
        on_host = any(t.dim() and not isinstance(t, OnGpu) for t in tensors)
        if on_gpu and on_host and name not in MIXES_DEVICES:
            raise RuntimeError(f"{name} was given tensors on the GPU and on the host")
        if on_gpu and (name == "numpy" or (Graph.capturing and name in READS_BACK)):
            raise RuntimeError(f"{name} cannot read the GPU's memory here")

        target = {"cuda": GPU, "cpu": "cpu"}.get(name, kwargs.get("device"))
        if name == "to" and len(args) > 1 and isinstance(args[1], torch.Tensor):
            target, args = args[1].device, (args[0], args[1].dtype)
        elif name == "to" and len(args) > 1 and is_device(args[1]):
            target, args = args[1], (args[0], "cpu", *args[2:])
        if target is not None and torch.device(target).type == "meta":
            return (
                torch.empty_like(args[0], device="meta")
                if name == "to"
                else function(*args, **kwargs)
            )
        pins = kwargs.pop("pin_memory", name == "pin_memory")
        if "device" in kwargs:
            kwargs["device"] = "cpu"
        if name in ("cuda", "cpu", "pin_memory"):
            function, args, kwargs = torch.Tensor.to, (args[0], "cpu"), {}
        if name in MIXES_DEVICES or name in ("cuda", "cpu"):
            on_gpu = isinstance(args[0], OnGpu)
        function = STAND_INS.get(name, function)
        result = Graph.call(name, function, args, kwargs)
        if target is not None and on_gpu != (on_gpu := torch.device(target).type == "cuda"):
            result = result.clone()
        if pins:
            pinned.add(result.untyped_storage())
        if on_gpu and name in UNINITIALISED:
            result.untyped_storage().fill_(0xFF)  # NaN, or -1
        return tree_map_only(torch.Tensor, mark, result) if on_gpu else result


def mark(tensor):
    return tensor if isinstance(tensor, OnGpu) else tensor.as_subclass(OnGpu)


@contextmanager
def on_stream(stream=None):
    """Modes belong to a thread, and every thread that uses the GPU comes through here."""
    with ExitStack() as stack:
        if not torch._C._is_torch_function_mode_enabled():
            stack.enter_context(Placement())
        yield


def pinning(make):
    def pinned_tensor(*args, **kwargs):
        tensor = make(*args, **kwargs)
        pinned.add(tensor.untyped_storage())
        return tensor

    return pinned_tensor


def at_address(address, size):
    array = (ctypes.c_ubyte * size).from_address(address)
    return mark(torch.from_numpy(np.ctypeslib.as_array(array)))


def spawn_emulated(target, *args, **options):
    return spawn(functools.partial(call_emulated, target), *args, **options)


def call_emulated(target, *args):
    with emulated_gpu():
        target(*args)


def ignore(*args, **kwargs):
    pass


@contextmanager
def emulated_gpu():
    stream = SimpleNamespace(
        cuda_stream=0, synchronize=ignore, wait_event=ignore, record_event=lambda: stream
    )
    cuda = {
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "get_device_capability": lambda device=0: (9, 0),
        "get_device_name": lambda device=0: "emulator",
        "get_device_properties": lambda device: SimpleNamespace(
            multi_processor_count=SMS, shared_memory_per_multiprocessor=100 << 10
        ),
        "mem_get_info": lambda device=0: (4 << 30, 4 << 30),
        "max_memory_reserved": lambda device=0: 0,
        "Event": lambda **kwargs: SimpleNamespace(record=ignore, synchronize=ignore),
        "Stream": lambda *args, **kwargs: stream,
        "is_current_stream_capturing": lambda: bool(Graph.capturing),
        "CUDAGraph": Graph,
        "current_device": lambda: 0,
        "current_stream": lambda device=0: stream,
        "stream": on_stream,
        **dict.fromkeys(("set_device", "synchronize", "empty_cache"), ignore),
        **dict.fromkeys(("reset_peak_memory_stats", "graph_pool_handle"), ignore),
        "current_blas_handle": ignore,
    }
    with (
        mock.patch.multiple(torch.cuda, **cuda),
        mock.patch.multiple(
            torch._C, create=True, _cuda_getCurrentRawStream=lambda _: 0, _cuda_getDevice=lambda: 0
        ),
        mock.patch.object(torch, "Generator", HostGenerator),
        mock.patch.object(torch.Tensor, "is_pinned", lambda t: t.untyped_storage() in pinned),
        mock.patch.object(torch, "frombuffer", pinning(torch.frombuffer)),
        mock.patch("capyflash.comm.routes.bytes_at", at_address),
        mock.patch("capyflash.device.addresses.bytes_at", at_address),
        mock.patch("capyflash.ranks.peer.spawn", spawn_emulated),
        on_stream(),
    ):
        sys.modules["capyflash._C"] = captured_module(extension())
        kernels.cache_clear()
        try:
            yield
        finally:
            del sys.modules["capyflash._C"]
            kernels.cache_clear()
