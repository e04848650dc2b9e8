"""A second CUDA stream, for work that fills the SMs which the current stream leaves idle."""

import torch


class SideStream:
    def __init__(self) -> None:
        self._stream, self._event = torch.cuda.Stream(), torch.cuda.Event()

    def fork(self, main: torch.cuda.Stream) -> int:
        """The raw stream. What is launched there next follows all of `main`'s work so far."""
        self._event.record(main)
        self._stream.wait_event(self._event)
        return self._stream.cuda_stream

    def join(self, main: torch.cuda.Stream) -> None:
        self._event.record(self._stream)
        main.wait_event(self._event)
