"""CUDA graphs, captured the first time that each shape is needed."""

import functools
from collections.abc import Callable, Hashable
from contextvars import ContextVar
from typing import Protocol

import torch
from torch import Tensor

from capyflash.device.addresses import borrowed


class Replay(Protocol):
    def __call__(self, shape: Hashable, enqueue: Callable[[], None], address: int = 0, /) -> None:
        """Runs work that is the same for every call with this shape.

        Work that uses a temporary of the caller's names its `address`, as that may change.
        """


def run_directly(shape: Hashable, enqueue: Callable[[], None], address: int = 0) -> None:
    enqueue()


def between_graphs(work: Callable[..., object], *tensors: Tensor | None) -> None:
    """Calls `work(*tensors)`: now, or during a capture at this point of every replay.

    It is for launches that differ from one replay to the next. Kernels must come before and after
    it, and no other stream may be forked. `work` itself must hold none of the pass's temporaries.
    """
    if recording := _capturing.get():
        recording.interrupt(work, tensors)
    else:
        work(*tensors)


class Graphs:
    """All share one memory pool: only one runs at a time, and none leaves results there."""

    def __init__(self) -> None:
        self._recordings: dict[Hashable, _Recording] = {}
        self._pool = torch.cuda.graph_pool_handle()

    def run(self, shape: Hashable, enqueue: Callable[[], None], address: int = 0) -> None:
        recording = self._recordings.get(shape)
        if recording is None or recording.address != address:
            recording = self._recordings[shape] = _Recording(enqueue, self._pool, address)
        for step in recording.steps:
            step()


class _Recording:
    """One graph, or several with the host's own launches between them."""

    def __init__(self, enqueue: Callable[[], None], pool: "torch.cuda._POOL_HANDLE", address: int):
        self.address, self._pool = address, pool
        self.steps: list[Callable[[], object]] = []
        torch.cuda.current_blas_handle()  # Each thread has its own, which no capture may make.
        self._begin()
        outside = _capturing.set(self)
        try:
            enqueue()
        finally:
            _capturing.reset(outside)
            self._graph.capture_end()

    def interrupt(self, work: Callable[..., object], tensors: tuple[Tensor | None, ...]) -> None:
        self._graph.capture_end()
        try:
            # Were they held, each layer's temporaries would need memory of their own.
            arguments = [None if tensor is None else borrowed(tensor) for tensor in tensors]
            self.steps.append(functools.partial(work, *arguments))
        finally:
            self._begin()

    def _begin(self) -> None:
        self._graph = torch.cuda.CUDAGraph()
        self._graph.capture_begin(self._pool, capture_error_mode="thread_local")
        self.steps.append(self._graph.replay)


_capturing = ContextVar[_Recording | None]("capturing", default=None)
