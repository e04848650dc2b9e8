"""What the vision tower reads in one pass: an image, or two neighbouring frames of a video."""

import msgspec

TOKEN_PIXELS = 32
"""A prompt token stands for a square of this side."""


class Picture(msgspec.Struct, array_like=True, frozen=True):
    start: int
    """The first of its pad tokens in the prompt."""
    rows: int
    columns: int
    pixels: bytes
    """RGB, `[1 or 2 frames, 32 rows, 32 columns, 3]`."""

    @property
    def stop(self) -> int:
        return self.start + self.rows * self.columns
