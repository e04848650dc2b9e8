"""GPU timing that the benchmarks share."""

import statistics
from collections.abc import Callable

import torch


def graph_ms(enqueue: Callable[[], object], repeats: int = 9) -> float:
    """The median time of one replay of whatever `enqueue` launches."""
    enqueue()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        enqueue()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    for event in events:
        graph.replay()
        event.record()
    events[-1].synchronize()
    return statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:]))
