"""GPU timing that the benchmarks share."""

import re
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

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


class GpuEvent(NamedTuple):
    end_us: float
    start_us: float
    name: str


def gpu_events(work: Callable[[], object], trace: Path | None = None) -> list[GpuEvent]:
    """The kernels and copies that `work` runs, in the order in which they end."""
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        work()
    if trace:
        profiler.export_chrome_trace(str(trace))
    events = profiler.profiler.kineto_results.events()
    on_gpu = [e for e in events if e.device_type() == torch.autograd.DeviceType.CUDA]
    zero = min(event.start_ns() for event in on_gpu)
    return sorted(
        GpuEvent((e.end_ns() - zero) / 1e3, (e.start_ns() - zero) / 1e3, e.name()) for e in on_gpu
    )


def covered_us(events: list[GpuEvent]) -> float:
    """How long at least one of them runs."""
    total = reached = 0.0
    for event in sorted(events, key=lambda event: event.start_us):
        total += max(0, event.end_us - max(event.start_us, reached))
        reached = max(reached, event.end_us)
    return total


def kernel_times(work: Callable[[], object]) -> list[tuple[str, float]]:
    """Each kernel that `work` runs and its microseconds, in order.

    Dependent launches overlap, so a kernel is charged from the end of the one before it.
    """
    times, previous = [], 0.0
    for end, start, name in gpu_events(work):
        name = re.sub(r"^void |capy::|\(anonymous namespace\)::", "", name).split("(")[0]
        name = "cuBLAS" if name.startswith("nvjet") else name[:48]
        times.append((name, end - max(start, previous)))
        previous = end
    return times
