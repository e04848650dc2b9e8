"""Which sequences a pass over the model holds."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

MAX_ROUND_TOKENS = 256


class Span(NamedTuple):
    """One sequence's part in a pass: `count` tokens from position `start`."""

    seq_id: int
    start: int
    count: int  # type: ignore[assignment]
    commit: int = 0
    """Tokens of the previous round to fold into the recurrent state first."""


@dataclass(frozen=True)
class Batch:
    """Activations have `width` rows per sequence; rows past a span's count are padding.

    Kernels read the spans from device memory, so one CUDA graph serves every length.
    """

    spans: Tensor
    """int32 `[sequences, 4]`."""
    width: int
    prefill_start: int | None = None
    """Set for a prefill chunk: one sequence, whose state is kept at once. Kernels take the start
    from the span; this one only decides how attention's work is split."""

    @property
    def sequences(self) -> int:
        return self.spans.shape[0]

    @property
    def prefill_tokens(self) -> int:
        return 0 if self.prefill_start is None else self.width

    def __iter__(self) -> Iterator[tuple[Span, slice]]:
        """Each span that has tokens, with its rows. For the torch ops; this reads the device."""
        for index, values in enumerate(self.spans.tolist()):
            span = Span(*values)
            if span.count:
                yield span, slice(index * self.width, index * self.width + span.count)
