"""An image file, decoded by Pillow."""

import io
import struct
import threading
import warnings

from PIL import ExifTags, Image

from capyflash.errors import RequestError
from capyflash.frontend.media.clip import Clip
from capyflash.frontend.media.limits import MAX_IMAGE_PIXELS, Budget, excessive, unreadable
from capyflash.frontend.media.pixels import Turn, upright_rgb
from capyflash.frontend.media.sizing import image_grid

# Pillow knows dozens more, some through outside programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_EXIF_TURNS = {
    2: Turn.FLIP_LEFT_RIGHT,
    3: Turn.ROTATE_180,
    4: Turn.FLIP_TOP_BOTTOM,
    5: Turn.TRANSPOSE,
    6: Turn.ROTATE_270,
    7: Turn.TRANSVERSE,
    8: Turn.ROTATE_90,
}
_WARNING_FILTERS = threading.Lock()


def decode_image(data: bytes, max_tokens: int, budget: Budget) -> Clip:
    """Of an animation or a file with pages, the first."""
    try:
        with _open(data) as image:
            if image.width * image.height > MAX_IMAGE_PIXELS:
                raise _too_large()
            budget.check_pixels(image_grid(*image.size, max_tokens).pixels)
            image.load()  # Before the orientation is read: a TIFF turns itself here.
            upright = upright_rgb(image, _turn(image))
            grid = image_grid(*upright.size, max_tokens)
            return Clip(grid, (upright.resize(grid.size, Image.Resampling.BICUBIC).tobytes(),))
    except (RequestError, MemoryError, AttributeError, ImportError, NameError):
        raise  # The last three mean a bug or a changed library, not a damaged file.
    except Image.DecompressionBombError:
        raise _too_large() from None
    except Image.UnidentifiedImageError:
        raise unreadable(f"is not a readable image; use one of {', '.join(_FORMATS)}") from None
    except Exception as error:  # Pillow's parsers fail in many ways.
        raise unreadable(f"is a damaged image ({error}); save it again") from None


def _open(data: bytes) -> Image.Image:
    # Pillow warns of sizes that are about to be refused, and of flaws in metadata.
    with _WARNING_FILTERS, warnings.catch_warnings(action="ignore"):
        return Image.open(io.BytesIO(data), formats=_FORMATS)


def _turn(image: Image.Image) -> Turn | None:
    try:
        return _EXIF_TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except (SyntaxError, ValueError, struct.error):  # Viewers, too, show it as it is stored.
        return None


def _too_large() -> RequestError:
    return excessive(f"has over {MAX_IMAGE_PIXELS:,} pixels; scale it down")
