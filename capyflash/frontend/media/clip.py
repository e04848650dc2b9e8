"""A decoded image or video, and its place in a prompt."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from capyflash.errors import RequestError
from capyflash.frontend.media.sizing import Grid
from capyflash.runtime.picture import Picture

PADS = {"image": "<|image_pad|>", "video": "<|video_pad|>"}
_START, _END = "<|vision_start|>", "<|vision_end|>"
# A video brings a start and an end for each pair of frames, which replace the template's.
_PLACEHOLDER = re.compile("|".join(map(re.escape, (_START + PADS["video"] + _END, *PADS.values()))))


@dataclass(frozen=True)
class Clip:
    grid: Grid
    pixels: tuple[bytes, ...]
    """RGB: of the image, or of each pair of frames."""
    seconds: tuple[float, ...] = ()
    """When each pair is shown. An image has none."""

    @property
    def pad(self) -> str:
        return PADS["video" if self.seconds else "image"]

    @property
    def size(self) -> int:
        return sum(map(len, self.pixels))

    def markup(self) -> str:
        pads = self.pad * self.grid.tokens
        return "".join(f"<{at:.1f} seconds>{_START}{pads}{_END}" for at in self.seconds) or pads


def expand_pads(markup: str, clips: Sequence[Clip]) -> str:
    """Gives each clip its tokens. Users' text is shielded, so every pad is the template's."""
    found = _PLACEHOLDER.findall(markup)
    if len(found) != len(clips) or any(c.pad not in f for c, f in zip(clips, found, strict=True)):
        problem = "the chat template does not write one pad token for each image and video"
        raise RequestError(f"{problem}; use the model's own", "invalid_prompt", "messages")
    remaining = iter(clips)
    return _PLACEHOLDER.sub(lambda _: next(remaining).markup(), markup)


def place_pictures(
    prompt: Sequence[int], clips: Sequence[Clip], controls: Mapping[str, int]
) -> tuple[Picture, ...]:
    pictures: list[Picture] = []
    for clip in clips:
        for pixels in clip.pixels:
            start = prompt.index(controls[clip.pad], pictures[-1].stop if pictures else 0)
            pictures.append(Picture(start, clip.grid.rows, clip.grid.columns, pixels))
    return tuple(pictures)
