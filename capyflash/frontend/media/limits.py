"""What one request may spend on media. Each limit is checked before the cost is paid."""

from dataclasses import dataclass

from capyflash.errors import RequestError

MAX_PARTS = 1024
MAX_FILE_BYTES = 256 * 2**20
MAX_RESIZED_PIXELS = 2**27
MAX_DOWNLOAD_SECONDS = 30.0

MAX_IMAGE_PIXELS = 8192 * 8192
MAX_FRAME_PIXELS = 4096 * 4096
MAX_VIDEO_FRAMES = 100_000
MAX_VIDEO_PIXELS = 2**34
"""This counts all frames, since those between the sampled ones must be decoded too."""


def unreadable(problem: str) -> RequestError:
    """The loader puts the part's name before `problem`, so that starts with a verb."""
    return RequestError(problem, "invalid_media")


def excessive(problem: str) -> RequestError:
    return RequestError(problem, "media_budget_exceeded")


@dataclass
class Budget:
    """What one request may still spend."""

    file_bytes: int = MAX_FILE_BYTES
    pixels: int = MAX_RESIZED_PIXELS
    download_seconds: float = MAX_DOWNLOAD_SECONDS

    def check_bytes(self, count: int) -> None:
        if count > self.file_bytes:
            most = f"{MAX_FILE_BYTES // 2**20} MiB"
            raise excessive(f"takes the request's media over {most}; send fewer or smaller files")

    def check_pixels(self, count: int) -> None:
        if count > self.pixels:
            most = f"{MAX_RESIZED_PIXELS:,} pixels after resizing"
            cure = "send fewer, or lower --max-vision-tokens"
            raise excessive(f"takes the request's media over {most}; {cure}")
