"""Splits a step of the running engine by kernel."""

from collections import Counter
from collections.abc import Callable
from re import sub

import torch
from torch.profiler import ProfilerActivity, profile


def breakdown(work: Callable[[], object], steps: int) -> list[tuple[str, float, float]]:
    """Name, launches and microseconds per step, longest first, idle time included.

    Dependent launches overlap, so each kernel is charged from the end of the one before it.
    """
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        work()
    events = [e for e in profiler.events() if e.device_type == torch.autograd.DeviceType.CUDA]
    events.sort(key=lambda event: event.time_range.end)
    time: Counter[str] = Counter()
    launches: Counter[str] = Counter()
    previous = events[0].time_range.start
    for event in events:
        start, end = event.time_range.start, event.time_range.end
        name = sub(r"^void |capy::|\(anonymous namespace\)::", "", event.name).split("(")[0][:48]
        time["idle"] += max(0, start - previous)
        time[name] += end - max(start, previous)
        launches[name] += 1
        previous = end
    return [(name, launches[name] / steps, total / steps) for name, total in time.most_common()]
