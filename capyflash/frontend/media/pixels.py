"""Any of Pillow's images as the RGB that a viewer would show."""

import numpy as np
from PIL import Image

from capyflash.frontend.media.limits import unreadable

Turn = Image.Transpose
_SIDEWAYS = (Turn.ROTATE_90, Turn.ROTATE_270, Turn.TRANSPOSE, Turn.TRANSVERSE)


def upright_size(width: int, height: int, turn: Turn | None) -> tuple[int, int]:
    return (height, width) if turn in _SIDEWAYS else (width, height)


def upright_rgb(image: Image.Image, turn: Turn | None) -> Image.Image:
    image = _opaque(_eight_bit(image))
    return image if turn is None else image.transpose(turn)


def _eight_bit(image: Image.Image) -> Image.Image:
    """Pillow narrows 16-bit colour itself, but would clip 16-bit grey to white."""
    if image.mode in ("I", "F"):
        raise unreadable("has signed or 32-bit samples, whose range is unknown; save it as PNG")
    if not image.mode.startswith("I;16"):
        return image
    samples = np.asarray(image)
    grey = (samples >> 8).astype(np.uint8)
    if (transparent := image.info.get("transparency")) is not None:
        grey[samples == transparent] = 255
    return Image.fromarray(grey)


def _opaque(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
