"""Lets a derived proposal head take in the tokens of the conversations."""

from collections import OrderedDict
from collections.abc import Iterable

import numpy as np
import torch

from capyflash.formats.matrix import Format, Matrix
from capyflash.formats.packing import TILE_ROWS
from capyflash.model.heads import Head
from capyflash.ops.linear import embed
from capyflash.sizes import round_up
from capyflash.weights.rounding import quantise

_MOST_SPARE_ROWS = 4096
_REFILL_ROWS = 512
_ROUNDS_BETWEEN_REFILLS = 16
_WEIGHT_OF_AN_IDLE_ROUND = 1 / 16
"""Not zero, since a reply may have stopped drafting just because the shortlist lacks its tokens."""


class Shortlist:
    """Its last rows, whose tokens are the rarest, go to tokens that a prompt or a reply has used.

    A rank can copy only the rows of the output head that it holds, so it looks after those tokens.
    """

    def __init__(
        self, head: Head, source: Head, vocabulary: range, listed: np.ndarray, mine: range
    ):
        """`listed` has the token of every rank's rows, of which this rank's are `mine`."""
        self._head, self._source, self._vocabulary = head, source, vocabulary
        self._ids = listed[mine.start : mine.stop].astype(np.int32)
        # Whole tiles are written at once. The last two hold the control tokens.
        stop = max(0, len(mine) // TILE_ROWS - 2) * TILE_ROWS
        first = max(0, stop - min(_MOST_SPARE_ROWS, round_up(len(mine) // 4, TILE_ROWS)))
        spare = range(first, stop)
        self._rows = OrderedDict((int(self._ids[row]), row) for row in reversed(spare))
        """The row of each token that may be replaced, the least recently used first."""
        self._changeable = np.ones(source.token_count, bool)
        self._changeable[listed] = False
        self._changeable[[*self._rows]] = True
        self._changeable &= self._holds(np.arange(source.token_count))
        self._stale_tiles: set[int] = set()
        self._rounds_since_refill = 0.0

    def note_prompt(self, key: bytes) -> None:
        tokens = np.frombuffer(key, np.uint32)
        tokens = tokens[tokens < len(self._changeable)]  # not those of pictures
        newest_first = dict.fromkeys(tokens[self._changeable[tokens]][::-1].tolist())
        self._use(reversed([*newest_first][: len(self._rows)]))
        self._rounds_since_refill = _ROUNDS_BETWEEN_REFILLS

    def note_round(self, outputs: list[int], drafted: bool) -> None:
        self._use(token for token in outputs if self._changeable[token])
        self._rounds_since_refill += 1 if drafted else _WEIGHT_OF_AN_IDLE_ROUND

    def refill(self) -> None:
        """Writes the rows that changed. That takes the host about a round, so it is rare."""
        if not self._stale_tiles or self._rounds_since_refill < _ROUNDS_BETWEEN_REFILLS:
            return
        self._rounds_since_refill = 0
        while self._stale_tiles:
            first = min(self._stale_tiles)
            near = {tile for tile in self._stale_tiles if (tile - first) * TILE_ROWS < _REFILL_ROWS}
            self._stale_tiles -= near
            self._write(slice(first * TILE_ROWS, (max(near) + 1) * TILE_ROWS))

    def _holds(self, tokens: np.ndarray) -> np.ndarray:
        return (self._vocabulary.start <= tokens) & (tokens < self._vocabulary.stop)

    def _use(self, tokens: Iterable[int]) -> None:
        for token in tokens:
            if token in self._rows:
                self._rows.move_to_end(token)
            elif self._rows:
                _, row = self._rows.popitem(last=False)
                self._rows[token], self._ids[row] = row, token
                self._stale_tiles.add(row // TILE_ROWS)

    def _write(self, rows: slice) -> None:
        # Under an uneven split a tile may still list the other rank's tokens. They become padding.
        held = np.where(self._holds(self._ids[rows]), self._ids[rows], self._head.token_count)
        ids = self._head.ids[rows].copy_(torch.from_numpy(held), non_blocking=True)
        values = embed(ids[None], self._source.weight, self._vocabulary.start)[0].float()
        format = self._head.weight.segments[0].format
        matrix = Matrix(format, values) if format is Format.DENSE else quantise(values, format)
        self._head.weight.fill(rows.start, matrix)
