"""CUDA graphs, captured the first time that each shape is needed."""

from collections.abc import Callable, Hashable

import torch


class Graphs:
    """All share one memory pool: only one runs at a time, and none leaves results there."""

    def __init__(self) -> None:
        self._graphs: dict[Hashable, torch.cuda.CUDAGraph] = {}
        self._pool = torch.cuda.graph_pool_handle()

    def run(self, shape: Hashable, enqueue: Callable[[], None]) -> None:
        if shape not in self._graphs:
            torch.cuda.current_blas_handle()  # Each thread has its own, which no capture may make.
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                enqueue()
            finally:
                graph.capture_end()
            self._graphs[shape] = graph
        self._graphs[shape].replay()
