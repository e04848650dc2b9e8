"""A video file, decoded by PyAV."""

import io
import struct
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain

import av
from av.container import InputContainer
from av.stream import Disposition
from av.video.frame import VideoFrame
from av.video.stream import VideoStream
from PIL import Image

from capyflash.frontend.media.clip import Clip
from capyflash.frontend.media.limits import (
    MAX_FRAME_PIXELS,
    MAX_VIDEO_PIXELS,
    Budget,
    excessive,
    unreadable,
)
from capyflash.frontend.media.pixels import Turn, upright_rgb, upright_size
from capyflash.frontend.media.sizing import Grid, sampled_frames, video_grid
from capyflash.frontend.media.timeline import Timeline, read_timeline

_CODECS = "h264,hevc,vp8,vp9,libdav1d,mpeg4,mpeg2video,mjpeg,prores,ffv1,gif"
# FFmpeg also knows playlists and scripts, which name further files and URLs for it to open.
_ONLY_THESE_BYTES = {
    "format_whitelist": "mov,matroska,avi,mpegts,gif",
    "protocol_whitelist": "none",
    "codec_whitelist": _CODECS,
}
# This stops frames that are larger than their header says. FFmpeg counts their padding too.
_DECODER_LIMITS = {"max_pixels": str(MAX_FRAME_PIXELS * 9 // 8)}
_DECODER_THREADS = 4
_MATRIX_TURNS = {
    (-1, 0, 0, 1): Turn.FLIP_LEFT_RIGHT,
    (1, 0, 0, -1): Turn.FLIP_TOP_BOTTOM,
    (-1, 0, 0, -1): Turn.ROTATE_180,
    (0, -1, 1, 0): Turn.ROTATE_90,
    (0, 1, -1, 0): Turn.ROTATE_270,
    (0, 1, 1, 0): Turn.TRANSPOSE,
    (0, -1, -1, 0): Turn.TRANSVERSE,
}


def decode_video(data: bytes, max_tokens: int, budget: Budget) -> Clip:
    with _open(data) as (container, stream):
        timeline = read_timeline(container, stream)
        _check_size(stream.width, stream.height, len(timeline.timestamps))
    sampled = sampled_frames(timeline.frame_count, timeline.rate, max_tokens)
    with _open(data) as (container, stream):
        frames = _frames_at([timeline.source_frame(index) for index in sampled], timeline, stream)
        first = next(frames)
        turn = _turn(first)
        width = max(round(first.width * (stream.sample_aspect_ratio or 1)), 1)
        grid = video_grid(*upright_size(width, first.height, turn), len(sampled) // 2, max_tokens)
        budget.check_pixels(len(sampled) * grid.pixels)
        pixels = (_resized(frame, turn, grid) for frame in chain([first], frames))
        pairs = tuple(earlier + next(pixels) for earlier in pixels)
    seconds = [index / timeline.rate for index in sampled]
    middles = ((a + b) / 2 for a, b in zip(seconds[::2], seconds[1::2], strict=True))
    return Clip(grid, pairs, tuple(middles))


@contextmanager
def _open(data: bytes) -> Iterator[tuple[InputContainer, VideoStream]]:
    try:
        container = av.open(
            io.BytesIO(data),
            "r",
            options=_DECODER_LIMITS,
            container_options=_ONLY_THESE_BYTES,
            metadata_errors="replace",
        )
    except (av.FFmpegError, OSError, ValueError):
        kinds = "MP4, MOV, WebM, MKV, AVI, MPEG-TS or GIF"
        raise unreadable(f"is not a readable video; use a whole {kinds} file") from None
    with container:
        try:
            yield container, _main_stream(container)
        except av.FFmpegError as error:
            raise unreadable(f"is a damaged video ({error.strerror}); export it again") from None


def _main_stream(container: InputContainer) -> VideoStream:
    moving = (s for s in container.streams.video if not s.disposition & Disposition.attached_pic)
    if (stream := next(moving, None)) is None:
        raise unreadable("has no video track")
    if stream.codec_context is None or stream.codec_context.name not in _CODECS.split(","):
        raise unreadable("is in a codec that is not supported; export it as H.264")
    stream.codec_context.options = dict(_DECODER_LIMITS)
    stream.thread_type, stream.thread_count = "AUTO", _DECODER_THREADS
    return stream


def _check_size(width: int, height: int, frames: int) -> None:
    if not width * height:  # FFmpeg withholds a size that its decoder refused.
        raise unreadable(f"has frames that are damaged, or of over {MAX_FRAME_PIXELS:,} pixels")
    if width * height > MAX_FRAME_PIXELS:
        raise excessive(f"has over {MAX_FRAME_PIXELS:,} pixels in a frame; scale it down")
    if width * height * frames > MAX_VIDEO_PIXELS:
        problem = f"has over {MAX_VIDEO_PIXELS:,} pixels in all its frames"
        raise excessive(f"{problem}; shorten it or scale it down")


def _frames_at(indices: list[int], timeline: Timeline, stream: VideoStream) -> Iterator[VideoFrame]:
    """A frame that cannot be decoded is replaced by the one before it, as a player would do."""
    assert isinstance(stream.container, InputContainer)
    stamped = stream.container.format.name != "avi"  # AVI's timestamps follow decoding order.
    shown, yielded = None, 0
    for index, frame in enumerate(stream.container.decode(stream)):
        _check_size(frame.width, frame.height, index + 1)
        if stamped and frame.pts is not None:
            index = bisect_left(timeline.timestamps, frame.pts)
        while yielded < len(indices) and indices[yielded] < index:
            yield shown or frame
            yielded += 1
        shown = frame
    if shown is None:
        raise unreadable("has no frame that can be decoded; export it again")
    yield from [shown] * (len(indices) - yielded)


def _turn(frame: VideoFrame) -> Turn | None:
    """Phones store frames as the sensor saw them, with a matrix that sets them upright."""
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return None
    a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
    scale = max(map(abs, (a, b, c, d))) or 1
    return _MATRIX_TURNS.get(
        (round(a / scale), round(b / scale), round(c / scale), round(d / scale))
    )


def _resized(frame: VideoFrame, turn: Turn | None, grid: Grid) -> bytes:
    transparent = any(component.is_alpha for component in frame.format.components)
    stored = frame.to_ndarray(format="rgba" if transparent else "rgb24", threads=1)
    image = upright_rgb(Image.fromarray(stored), turn)
    # Width first, as torch does it for `transformers`. Pillow would pick the cheaper order.
    for size in ((grid.size[0], image.height), grid.size):
        image = image.resize(size, Image.Resampling.BICUBIC)
    return image.tobytes()
