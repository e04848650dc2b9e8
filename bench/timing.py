"""GPU timing that the benchmarks share."""

import re
import statistics
from collections.abc import Callable

import torch
from torch.profiler import ProfilerActivity, profile

_REPEATS = 9


def repeated_ms(enqueue: Callable[[], object]) -> float:
    """The median time on the device of back-to-back calls."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(_REPEATS + 1)]
    for event in events:
        enqueue()
        event.record()
    events[-1].synchronize()
    return statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:]))


def graph_replay_ms(graph: torch.cuda.CUDAGraph) -> float:
    return repeated_ms(graph.replay)


def graph_ms(enqueue: Callable[[], object]) -> float:
    """The same without the host's share: whatever `enqueue` launches, as a graph."""
    enqueue()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        enqueue()
    return graph_replay_ms(graph)


def kernel_times(work: Callable[[], object]) -> list[tuple[str, float]]:
    """Each kernel that `work` runs and its microseconds, in order.

    Dependent launches overlap, so a kernel is charged from the end of the one before it.
    """
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        work()
    events = profiler.profiler.kineto_results.events()
    on_gpu = [e for e in events if e.device_type() == torch.autograd.DeviceType.CUDA]
    times, previous = [], 0
    for event in sorted(on_gpu, key=lambda event: event.end_ns()):
        name = re.sub(r"^void |capy::|\(anonymous namespace\)::", "", event.name()).split("(")[0]
        name = "cuBLAS" if name.startswith("nvjet") else name[:48]
        times.append((name, (event.end_ns() - max(event.start_ns(), previous)) / 1e3))
        previous = event.end_ns()
    return times
