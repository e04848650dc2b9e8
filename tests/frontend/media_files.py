"""Pictures and videos for tests, and a loopback server that hands them out."""

import base64
import io
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from fractions import Fraction
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import av
import numpy as np
import pytest
from PIL import Image

from capyflash.errors import RequestError
from capyflash.frontend.chat import Media
from capyflash.frontend.media.loader import MediaLoader
from capyflash.frontend.options import Policy

# Writes media as Qwen's templates do.
TEMPLATE = """\
{%- for message in messages %}
    {{- '<|im_start|>' ~ message.role ~ '\\n' }}
    {%- set content = message.content %}
    {%- for part in ([{'text': content}] if content is string else content) %}
        {{- part.text if 'text' in part else
            '<|vision_start|><|' ~ part.type ~ '_pad|><|vision_end|>' }}
    {%- endfor %}
    {{- '<|im_end|>\\n' }}
{%- endfor %}"""
_PIXEL_FORMATS = {"ffv1": "bgr0", "png": "rgb24", "prores": "yuv422p10le", "mjpeg": "yuvj420p"}
COLOURS = [(200, 30, 30), (30, 200, 30), (30, 30, 200), (255, 255, 255)]


def noise(width, height, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def quarters(width=320, height=256):
    """A colour in each corner, so that every turn and flip looks different."""
    corners = np.array(COLOURS, np.uint8).reshape(2, 2, 3)
    return corners.repeat(height // 2, axis=0).repeat(width // 2, axis=1)


def image_file(image, format="PNG", **options):
    file = io.BytesIO()
    picture = image if isinstance(image, Image.Image) else Image.fromarray(image)
    picture.save(file, format, **options)
    return file.getvalue()


def video_file(*arguments, **options):
    """On a thread of its own: as root, the AV1 encoder leaves its caller at real-time priority."""
    with ThreadPoolExecutor(1) as encoder:
        return encoder.submit(_encode_video, *arguments, **options).result()


def _encode_video(
    frames, rate=4, format="mp4", codec="libx264", stamps=None, prepare=None, **options
):
    """`stamps` count in frames of the rate. `prepare` is given the container and the stream."""
    file = io.BytesIO()
    with av.open(file, "w", format, container_options=options) as container:
        stream = container.add_stream(codec, rate=Fraction(rate))
        stream.height, stream.width, _ = frames[0].shape
        stream.pix_fmt = _PIXEL_FORMATS.get(codec, "yuv420p")
        if prepare:
            prepare(container, stream)
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels))
            frame.pts = stamps[index] if stamps else index
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file.getvalue()


def data_uri(data):
    return f"data:application/octet-stream;base64,{base64.b64encode(data).decode()}"


def load(kind, source, **policy):
    [clip] = MediaLoader(Policy(**policy)).load([Media(kind, "part", source)])
    return clip


def frames_of(clip):
    """`[frames, height, width, 3]`, in a type that can be subtracted."""
    pixels = np.frombuffer(b"".join(clip.pixels), np.uint8)
    return pixels.reshape(-1, 32 * clip.grid.rows, 32 * clip.grid.columns, 3).astype(int)


@contextmanager
def refused(wording, code="invalid_media"):
    with pytest.raises(RequestError, match=wording) as refusal:
        yield refusal
    assert refusal.value.code == code


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append((self.headers["Host"], self.path))
        reply = self.server.replies.get(self.path)
        with suppress(OSError):  # The client may hang up first.
            if callable(reply):
                reply(self.wfile)
            elif isinstance(reply, str):
                self.wfile.write(f"HTTP/1.1 302 Found\r\nLocation: {reply}\r\n\r\n".encode())
            elif reply:
                self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % len(reply))
                self.wfile.write(reply)
            else:
                self.wfile.write(b"HTTP/1.1 404 Not Found\r\n\r\n")


@contextmanager
def file_server(replies, tls=None):
    """A path's reply is a file's bytes, where to redirect, or a function that writes it all."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.replies, server.asked = replies, []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
