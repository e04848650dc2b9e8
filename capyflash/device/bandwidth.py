"""How fast a GPU can read its own memory, which no decode step can beat."""

import statistics

import torch

from capyflash.device.extension import native, sm_count, stream

_MOST_BYTES = 8 << 30
_REPEATS = 9


def read_ceiling(device: torch.device) -> float:
    """Bytes a second, over random data many times the size of L2."""
    with torch.cuda.device(device):
        native.bind_device(index=device.index)
        size = min(_MOST_BYTES, torch.cuda.mem_get_info()[0] // 2) >> 20 << 20
        data = torch.empty(size // 8, dtype=torch.int64, device=device).random_().view(torch.uint8)
        sink = torch.zeros(1, dtype=torch.int32, device=device)
        events = [torch.cuda.Event(enable_timing=True) for _ in range(_REPEATS + 1)]
        for event in events:
            native.read_all(
                data=data, sink=sink, blocks=16 * sm_count(device), shared_bytes=0, stream=stream()
            )
            event.record()
        events[-1].synchronize()
        milliseconds = statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:]))
        del data
        torch.cuda.empty_cache()
    return size / milliseconds * 1e3
