"""A point in a device's work that the host can wait for, while later work goes on."""

import torch


class Marker:
    def __init__(self, device: torch.device, sync: str):
        on_gpu = device.type == "cuda"
        self._event = torch.cuda.Event(blocking=sync == "blocking") if on_gpu else None

    def set(self) -> None:
        if self._event:
            self._event.record()

    def wait(self) -> None:
        if self._event:
            self._event.synchronize()
