"""The pictures of the prompt that is being read, as a prefill chunk needs them."""

import torch
from torch import Tensor

from capyflash.model.vision import VisionTower, patches_of
from capyflash.runtime.messages import Piece


class PictureEncoder:
    """Prompts with pictures are read one at a time, so only one picture outlasts its chunk."""

    def __init__(self, tower: VisionTower):
        self._tower = tower
        self._unfinished = torch.empty(0)

    def embeddings(self, piece: Piece) -> Tensor | None:
        """`[tokens, hidden]`, with zeros for the text."""
        rows, stop = None, piece.start + len(piece.tokens)
        for picture in piece.pictures:
            whole, self._unfinished = self._unfinished, torch.empty(0)
            if picture.pixels:
                del whole  # A cancelled prompt may have left it, and the workspace holds only one.
                grid = (picture.rows, picture.columns)
                whole = self._tower(patches_of(picture.pixels, *grid, self._tower.device), *grid)
            if rows is None:
                rows = whole.new_zeros(len(piece.tokens), whole.shape[1])
            first, last = max(picture.start, piece.start), min(picture.stop, stop)
            rows[first - piece.start : last - piece.start] = whole[
                first - picture.start : last - picture.start
            ]
            if picture.stop > stop:
                self._unfinished = whole
        return rows
