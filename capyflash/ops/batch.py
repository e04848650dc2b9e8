"""Which sequences a pass over the model holds."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from torch import Tensor

MAX_ROUND_TOKENS = 256
"""The most tokens in a round, and in a short prefill."""
MAX_TREE_COLUMNS = 16
"""A sequence with more columns than this in a round must be a chain."""


class Span(NamedTuple):
    """One sequence's part in a pass: `count` tokens from position `start`."""

    seq_id: int
    start: int
    count: int  # type: ignore[assignment]
    commit: int = 0
    """Tokens of the previous round that were kept, and are to be folded in first."""
    skipped: int = 0
    """That round's entry of `Batch.skipped` for the last kept column."""


SPAN_INTS = len(Span._fields)


class Kind(Enum):
    ROUND = auto()
    """Each sequence has `width` rows, its columns. Those past its count are padding."""
    SHORT_PREFILL = auto()
    """The spans' rows follow each other, and padding fills up to `width`. Weights stay packed. A
    token's bits depend on its own span alone, and the launches on nothing but the shape."""
    LONG_PREFILL = auto()
    """One span, padded to `width` tokens if need be, for which the weights are expanded."""


@dataclass
class Batch:
    """Kernels read the spans from device memory, so one CUDA graph serves every length."""

    spans: Tensor
    """int32 `[sequences, SPAN_INTS]`. One with no tokens is padding, unless it commits."""
    width: int
    kind: Kind = Kind.ROUND
    start: int = 0
    """A long prefill's first position, by which the host divides attention's work. In a graph
    it is read again at every replay."""
    skipped: Tensor | None = None
    """A round's trees, int32 `[sequences, width]`. Bit `j` of column `c` is set if `j < c` is not
    among its ancestors, so a chain is all zeros, as None is. A column's position is the span's
    start plus its number of ancestors."""
    blocks: Tensor | None = None
    """A prefill's `delta_blocks`, int32 `[any, BLOCK_INTS]`. Rows of zeros pad them."""

    @property
    def sequences(self) -> int:
        return self.spans.shape[0]

    @property
    def is_prefill(self) -> bool:
        return self.kind is not Kind.ROUND

    @property
    def prefill_tokens(self) -> int:
        """The tokens for which weights are expanded."""
        return self.width if self.kind is Kind.LONG_PREFILL else 0

    def __iter__(self) -> Iterator[tuple[Span, slice]]:
        """Each span that has tokens, with its rows. For the torch ops; this reads the device."""
        first = 0
        for values in self.spans.tolist():
            span = Span(*values)
            if span.count:
                yield span, slice(first, first + span.count)
            first += span.count if self.is_prefill else self.width

    def paths(self, rows: slice) -> list[list[int]]:
        """For the torch ops: `path_to` each column of the span that has these rows."""
        count = rows.stop - rows.start
        masks = [0] * count if self.skipped is None else self.skipped.flatten()[rows].tolist()
        return [path_to(column, mask) for column, mask in enumerate(masks)]


def path_to(column: int, skipped: int) -> list[int]:
    """A column's ancestors from the anchor on, and then itself."""
    return [other for other in range(column + 1) if not skipped >> other & 1]


def kept_columns(span: Span) -> list[int]:
    """The path that the span's previous round kept."""
    return path_to(span.commit + span.skipped.bit_count() - 1, span.skipped)
