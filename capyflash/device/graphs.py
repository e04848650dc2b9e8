"""CUDA graphs, captured the first time that each shape is needed."""

import functools
from collections.abc import Callable, Hashable
from contextvars import ContextVar

import torch
from torch import Tensor

from capyflash.device.addresses import borrowed

Replay = Callable[[Hashable, Callable[[], None]], None]
"""Runs work that is the same for every call with this key."""


def between_graphs(work: Callable[..., object], *tensors: Tensor | None) -> None:
    """Calls `work(*tensors)`: now, or during a capture at this point of every replay.

    It is for launches that differ from one replay to the next. Kernels must come before and after
    it, and no other stream may be forked. `work` itself must own none of the pass's temporaries,
    though it may hold their handles, which are only addresses.
    """
    if recording := _capturing.get():
        recording.interrupt(work, tensors)
    else:
        work(*tensors)


class Graphs:
    """All share one memory pool: only one runs at a time, and none leaves results there.

    None may be destroyed before the rest, as torch then frees cuBLAS's workspace, which they share.
    """

    def __init__(self) -> None:
        self._recordings: dict[Hashable, _Recording] = {}
        self._pool = torch.cuda.graph_pool_handle()

    def run(self, shape: Hashable, enqueue: Callable[[], None]) -> None:
        if shape not in self._recordings:
            self._recordings[shape] = _Recording(enqueue, self._pool)
        for step in self._recordings[shape].steps:
            step()


class _Recording:
    """One graph, or several with the host's own launches between them."""

    def __init__(self, enqueue: Callable[[], None], pool: "torch.cuda._POOL_HANDLE"):
        self._pool = pool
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
