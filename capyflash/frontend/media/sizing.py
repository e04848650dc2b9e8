"""Qwen's rules for the size at which the model sees a picture, and for a video's frames."""

import math
from typing import NamedTuple

from capyflash.frontend.media.limits import unreadable
from capyflash.runtime.picture import TOKEN_PIXELS

_TOKEN_AREA = TOKEN_PIXELS**2
_MAX_ASPECT = 200
_MIN_IMAGE_AREA = 65_536
_MIN_VIDEO_VOLUME, _MAX_VIDEO_VOLUME = 4096, 25_165_824
_SAMPLES_PER_SECOND = 2
_MIN_SAMPLES, _MAX_SAMPLES = 4, 768
_MIN_TOKENS_PER_PAIR = 16
"""Under a low `max_tokens`, a video gives up frames rather than shrink to nothing."""


class Grid(NamedTuple):
    """A size in tokens."""

    rows: int
    columns: int

    @property
    def tokens(self) -> int:
        return self.rows * self.columns

    @property
    def pixels(self) -> int:
        return self.tokens * _TOKEN_AREA

    @property
    def size(self) -> tuple[int, int]:
        """Width and height in pixels."""
        return self.columns * TOKEN_PIXELS, self.rows * TOKEN_PIXELS


def image_grid(width: int, height: int, max_tokens: int) -> Grid:
    grid = _bounded(width, height, 1, _MIN_IMAGE_AREA, max_tokens * _TOKEN_AREA)
    return _capped(grid, width, height, max_tokens)


def video_grid(width: int, height: int, pairs: int, max_tokens: int) -> Grid:
    if (scale := TOKEN_PIXELS / min(width, height)) > 1:
        width, height = int(width * scale), int(height * scale)
    most = min(_MAX_VIDEO_VOLUME, 2 * max_tokens * _TOKEN_AREA)
    grid = _bounded(width, height, 2 * pairs, _MIN_VIDEO_VOLUME, most)
    return _capped(grid, width, height, max_tokens // pairs)


def sampled_frames(count: int, rate: float, max_tokens: int) -> list[int]:
    """An even number of indices into `count` frames that come `rate` to the second."""
    by_duration = max(int(count / rate * _SAMPLES_PER_SECOND), _MIN_SAMPLES)
    samples = min(by_duration, _MAX_SAMPLES, count, 2 * (max_tokens // _MIN_TOKENS_PER_PAIR))
    step = (count - 1) / max(samples - 1, 1)
    indices = [round(i * step) for i in range(samples)]
    return indices + indices[-1:] * (samples % 2)


def _bounded(width: int, height: int, frames: int, least: int, most: int) -> Grid:
    """The nearest grid, unless that puts all the frames' pixels outside the bounds."""
    if max(width, height) > _MAX_ASPECT * min(width, height):
        raise unreadable(f"is over {_MAX_ASPECT} times as long as it is wide; crop it")
    grid = Grid(round(height / TOKEN_PIXELS), round(width / TOKEN_PIXELS))
    if frames * grid.pixels > most:
        return _shrunk(width, height, math.sqrt(frames * height * width / most))
    if frames * grid.pixels < least:
        growth = math.sqrt(least / (frames * height * width))
        return Grid(*(math.ceil(side * growth / TOKEN_PIXELS) for side in (height, width)))
    return grid


def _capped(grid: Grid, width: int, height: int, max_tokens: int) -> Grid:
    """Qwen's rounding can exceed `max_tokens` for a thin picture, which the tower cannot take."""
    if grid.tokens <= max_tokens:
        return grid
    grid = _shrunk(width, height, math.sqrt(height * width / (max_tokens * _TOKEN_AREA)))
    return Grid(min(grid.rows, max_tokens), min(grid.columns, max_tokens))


def _shrunk(width: int, height: int, factor: float) -> Grid:
    return Grid(*(max(1, math.floor(side / factor / TOKEN_PIXELS)) for side in (height, width)))
