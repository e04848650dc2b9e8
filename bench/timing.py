"""GPU timing that the benchmarks share."""

import re
import statistics
from collections.abc import Callable, Hashable
from typing import NamedTuple
from unittest import mock

import torch
from torch.profiler import ProfilerActivity, profile

from bench.context import PROMPT_TOKENS
from capyflash.cli.bench import generate
from capyflash.device.graphs import Graphs
from capyflash.engine.core import Core
from capyflash.runtime.settings import Settings

_REPEATS, _ROUNDS = 9, 32


def repeated_ms(enqueue: Callable[[], object]) -> float:
    """The median time on the device of back-to-back calls."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(_REPEATS + 1)]
    for event in events:
        enqueue()
        event.record()
    events[-1].synchronize()
    return statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:]))


def round_graph_ms(settings: Settings) -> float:
    """How long rank 0's GPU is busy in a plain round: from its graph's start to its end."""
    marks: list[tuple[torch.cuda.Event, ...]] = []
    run = Graphs.run

    def marked(graphs: Graphs, shape: Hashable, enqueue: Callable[[], None]) -> None:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        run(graphs, shape, enqueue)
        end.record()
        marks.append((start, end))

    # An engine keeps the method that it finds when it starts.
    with mock.patch.object(Graphs, "run", marked), Core(settings) as core:
        generate(core, PROMPT_TOKENS, 2 * _ROUNDS, 1)
    return statistics.median(start.elapsed_time(end) for start, end in marks[-_ROUNDS:])


def graph_ms(enqueue: Callable[[], object]) -> float:
    """The time of whatever `enqueue` launches, as a graph, and so without the host's share."""
    enqueue()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        enqueue()
    return repeated_ms(graph.replay)


class GpuEvent(NamedTuple):
    end_us: float
    start_us: float
    name: str


def gpu_events(work: Callable[[], object]) -> list[GpuEvent]:
    """The kernels and copies that `work` runs, in the order in which they end."""
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        work()
    events = profiler.profiler.kineto_results.events()
    on_gpu = [e for e in events if e.device_type() == torch.autograd.DeviceType.CUDA]
    zero = min(event.start_ns() for event in on_gpu)
    return sorted(
        GpuEvent((e.end_ns() - zero) / 1e3, (e.start_ns() - zero) / 1e3, e.name()) for e in on_gpu
    )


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
