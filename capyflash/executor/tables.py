"""The integers that describe a step's rows, on their way to the device and back."""

from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from capyflash.comm.group import Group
from capyflash.device.host_memory import host_bytes
from capyflash.errors import EngineError
from capyflash.ops.batch import SPAN_INTS, Span
from capyflash.ops.candidates import CANDIDATES
from capyflash.sizes import round_up

UNKNOWN = -1
# Results travel between the ranks as candidates do: in rows of 64 pairs, without their sign bits.
_RESULT_UNIT = 2 * CANDIDATES
_RESULT_TABLES, _OTHER_TABLES = 3, 4
_START, _COMMIT = map(Span._fields.index, ("start", "commit"))

_Array = TypeVar("_Array", Tensor, np.ndarray)


class Views(NamedTuple, Generic[_Array]):
    """Each is `[sequences, columns]`, but for the last two."""

    tokens: _Array
    skipped: _Array
    samples: _Array
    new_tokens: _Array
    offered_tokens: _Array
    offered_parents: _Array
    offered_chances: _Array
    """The bits of float32 values."""
    depths: _Array
    spans: _Array
    """`[1 + the drafter's passes, sequences, SPAN_INTS]`."""


class Tables:
    """They stay at the same addresses whatever a step's shape, so graphs can share them."""

    def __init__(self, sequences: int, width: int, passes: int, group: Group, device: torch.device):
        self._group, self._shape = group, (sequences, width)
        self._result_size = round_up(_RESULT_TABLES * sequences * width, _RESULT_UNIT)
        size = self._result_size + sequences * (
            _OTHER_TABLES * width + 1 + (1 + passes) * SPAN_INTS
        )
        pinned = host_bytes(4 * (size + group.ranks * self._result_size), device).view(torch.int32)
        self._outgoing, self._incoming = pinned[:size], pinned[size:].view(group.ranks, -1)
        self._staged = torch.zeros(size, dtype=torch.int32, device=device)
        self._outgoing_array, self._incoming_array = self._outgoing.numpy(), self._incoming.numpy()
        self._result_bytes = [row.data for row in self._incoming_array]
        self._without_signs = int.from_bytes(np.full(self._result_size, 2**31 - 1, np.int32).data)
        self._host, self.device = self._views(self._outgoing_array), self._views(self._staged)
        self._blank = np.zeros(size, np.int32)
        blank = self._views(self._blank)
        for table in (blank.tokens, blank.samples, blank.new_tokens, blank.offered_tokens):
            table[:] = UNKNOWN

    def blank(self) -> Views[np.ndarray]:
        """The host's side, to fill in and `send`. The last step's must have been used."""
        self._outgoing_array[:] = self._blank
        return self._host

    def send(self) -> None:
        self._staged.copy_(self._outgoing, non_blocking=True)

    def advance(self) -> None:
        """On the device, turns a lone sequence's plain round into the one after its sample."""
        tables = self.device
        span, sample = tables.spans[0, 0], tables.samples[0, 0]
        span[_START].add_(1)
        span[_COMMIT].fill_(1)
        tables.tokens[0, 0].copy_(sample)
        tables.new_tokens[0, 0].copy_(sample)
        sample.fill_(UNKNOWN)

    def fetch_own(self) -> None:
        """Starts bringing back this rank's tokens, trees and samples."""
        self._incoming[0].copy_(self._staged[: self._result_size], non_blocking=True)

    def fetch_all(self) -> None:
        """The same for every rank, so that `check_agreement` can compare them."""
        own = self._staged[: self._result_size].view(torch.int64).view(-1, CANDIDATES)
        self._incoming.copy_(
            self._group.gather(own).view(torch.int32).flatten(1), non_blocking=True
        )

    def check_agreement(self) -> None:
        """The cards may be waiting, and at this size Python's integers are quicker than NumPy."""
        first, *others = map(int.from_bytes, self._result_bytes)
        if others and (first ^ others[0]) & self._without_signs:
            raise EngineError("the two ranks chose different tokens; run capyflash doctor")

    def fetched(self, sequences: int, width: int) -> list[list[list[int]]]:
        """Rank 0's tokens, trees and samples, each with a list for each sequence."""
        tables = self._tables(self._incoming_array[0], _RESULT_TABLES)
        return tables[:, :sequences, :width].tolist()

    def _tables(self, words: _Array, count: int) -> _Array:
        sequences, width = self._shape
        return words[: count * sequences * width].reshape(count, sequences, width)

    def _views(self, words: _Array) -> Views[_Array]:
        sequences, width = self._shape
        tokens, skipped, samples = self._tables(words, _RESULT_TABLES)
        new_tokens, offered, parents, chances = self._tables(
            words[self._result_size :], _OTHER_TABLES
        )
        rest = words[self._result_size + _OTHER_TABLES * sequences * width :]
        depths, spans = rest[:sequences], rest[sequences:].reshape(-1, sequences, SPAN_INTS)
        return Views(tokens, skipped, samples, new_tokens, offered, parents, chances, depths, spans)
