"""The pictures of the prompt that is being read, as a prefill chunk needs them."""

import torch
from torch import Tensor

from capyflash.model.vision import VisionTower, patches_of
from capyflash.runtime.messages import Prefill


class PictureEncoder:
    """Prompts with pictures are read one at a time, so only one picture outlasts its chunk."""

    def __init__(self, tower: VisionTower):
        self._tower = tower
        self._unfinished = torch.empty(0)

    def embeddings(self, step: Prefill) -> Tensor | None:
        """`[tokens, hidden]`, with zeros for the text."""
        rows, stop = None, step.start + len(step.tokens)
        for picture in step.pictures:
            whole, self._unfinished = self._unfinished, torch.empty(0)
            if picture.pixels:
                del whole  # A cancelled prompt may have left it, and the workspace holds only one.
                grid = (picture.rows, picture.columns)
                whole = self._tower(patches_of(picture.pixels, *grid, self._tower.device), *grid)
            if rows is None:
                rows = whole.new_zeros(len(step.tokens), whole.shape[1])
            first, last = max(picture.start, step.start), min(picture.stop, stop)
            rows[first - step.start : last - step.start] = whole[
                first - picture.start : last - picture.start
            ]
            if picture.stop > stop:
                self._unfinished = whole
        return rows
