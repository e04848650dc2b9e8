"""Video files into pairs of frames, against `transformers` and against the clean file."""

import io
import random
from fractions import Fraction

import av
import numpy as np
import pytest
import torch
from PIL import Image
from transformers.models.qwen3_vl.processing_qwen3_vl import Qwen3VLProcessor
from transformers.models.qwen3_vl.video_processing_qwen3_vl import (
    Qwen3VLVideoProcessor,
    smart_resize,
)
from transformers.video_utils import VideoMetadata, read_video_pyav

from capyflash.errors import RequestError
from capyflash.frontend.media import timeline, video
from capyflash.frontend.media.limits import Budget
from capyflash.frontend.media.sizing import sampled_frames, video_grid
from tests.frontend.media_files import (
    COLOURS,
    file_server,
    frames_of,
    image_file,
    load,
    noise,
    quarters,
    refused,
    video_file,
)

ORACLE = Qwen3VLVideoProcessor()
VOLUME = {"factor": 32, "min_pixels": 4096, "max_pixels": 25_165_824}
EXCESSIVE = "media_budget_exceeded"


def plain(colour, width=64, height=64):
    return np.full((height, width, 3), colour, np.uint8)


RAMP = [plain(12 * step) for step in range(20)]
"""Each frame's brightness says which it is."""


@pytest.mark.parametrize(
    ("count", "rate", "width", "height"),
    [(12, 4, 96, 64), (3, 30, 64, 64), (106, Fraction(30000, 1001), 50, 76), (7, 1, 20, 12)],
)
def test_frames_and_times_equal_those_of_transformers(count, rate, width, height):
    data = video_file([noise(width, height, seed) for seed in range(count)], rate)
    frames, metadata = read_video_pyav(io.BytesIO(data), ORACLE.sample_frames)
    times = Qwen3VLProcessor._calculate_timestamps(None, metadata.frames_indices, metadata.fps)
    size = smart_resize(len(frames), height, width, **VOLUME)
    # This is the call that torchvision makes for `transformers`.
    resized = torch.nn.functional.interpolate(
        torch.from_numpy(frames).permute(0, 3, 1, 2), size, mode="bicubic", antialias=True
    ).permute(0, 2, 3, 1)
    expected = torch.cat([resized, resized[-1:]])[: 2 * len(times)].numpy()

    clip = load("video", data)
    assert list(clip.seconds) == times
    assert frames_of(clip).shape == expected.shape
    error = np.abs(frames_of(clip) - expected)
    # Pillow and torch round the filter's weights differently.
    assert error.max() <= (0 if size == (height, width) else 2) and error.mean() < 0.02


def test_sampling_and_sizes_are_those_of_transformers_and_never_pass_the_limit():
    rng = random.Random(0)
    for _ in range(1500):
        count, rate = round(2 ** rng.uniform(1, 16)), rng.choice([0.5, 10, 24000 / 1001, 25, 60])
        width, height = (round(2 ** rng.uniform(4, 11)) for _ in range(2))
        expected = ORACLE.sample_frames(VideoMetadata(count, rate)).tolist()
        indices = sampled_frames(count, rate, 16384)
        assert indices == expected + expected[-1:] * (len(expected) % 2)
        high, wide = smart_resize(len(expected), height, width, **VOLUME)
        if len(indices) // 2 * high * wide <= 16384 * 1024:
            assert video_grid(width, height, len(indices) // 2, 16384).size == (wide, high)

        tokens = rng.choice([64, 100, 4096, 16384])
        indices = sampled_frames(count, rate, tokens)
        pairs = len(indices) // 2
        assert (indices[0], indices[-1]) == (0, count - 1)
        assert 0 < pairs * video_grid(width, height, pairs, tokens).tokens <= tokens


def assert_same(clip, clean, tolerance=3):
    assert (clip.grid, clip.seconds) == (clean.grid, clean.seconds)
    assert np.abs(frames_of(clip) - frames_of(clean)).mean(axis=(1, 2, 3)).max() <= tolerance


@pytest.mark.parametrize(
    ("format", "codec"),
    [
        ("mov", "libx264"),
        ("mp4", "mpeg4"),
        ("mp4", "libsvtav1"),
        ("mov", "prores"),
        ("matroska", "libx264"),
        ("matroska", "ffv1"),
        ("webm", "libvpx"),
        ("webm", "libvpx-vp9"),
        ("avi", "libx264"),
        ("avi", "mpeg4"),
        ("avi", "mjpeg"),
        ("mpegts", "libx264"),
        ("mpegts", "mpeg2video"),
    ],
)
def test_every_container_gives_the_same_frames(format, codec):
    clean = load("video", video_file(RAMP, 5))
    assert_same(load("video", video_file(RAMP, 5, format, codec)), clean)


def test_a_phones_ten_bit_hevc_with_sound():
    def prepare(container, stream):
        stream.pix_fmt, stream.options = "yuv420p10le", {"x265-params": "log-level=none"}
        context = stream.codec_context
        context.colorspace, context.color_primaries, context.color_trc = 9, 9, 18  # BT.2020, HLG
        sound = container.add_stream("aac", rate=8000, layout="mono")
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 48000), np.float32), "fltp", "mono")
        silence.sample_rate = 8000
        container.mux(sound.encode(silence) + sound.encode())

    data = video_file(RAMP, 5, "mov", "libx265", prepare=prepare)
    assert_same(load("video", data), load("video", video_file(RAMP, 5)))


@pytest.mark.parametrize("format", ["mp4", "matroska"])
def test_a_variable_rate_is_sampled_by_time(format):
    # A screen recorder writes a frame only when something changes.
    stamps = [0, 1, 2, 3, 4, 5, 17, 18, 30, 31, 32, 38, 39]
    held = [RAMP[np.searchsorted(stamps, slot, "right") - 1] for slot in range(40)]
    variable = video_file(RAMP[: len(stamps)], 10, format, stamps=stamps)
    assert_same(load("video", variable), load("video", video_file(held, 10)))


def test_an_animated_gif_keeps_its_delays_and_its_transparency_is_white():
    clear = Image.new("RGBA", (64, 64))
    rest = [Image.new("RGBA", (64, 64), colour) for colour in COLOURS[:3]]
    timing = {"duration": [500, 2000, 500, 1000], "disposal": 2}
    gif = image_file(clear, "GIF", save_all=True, append_images=rest, **timing)
    held = [plain(COLOURS[i]) for i in (3, 0, 0, 0, 0, 1, 2, 2)]
    assert_same(load("video", gif), load("video", video_file(held, 2, "matroska", "ffv1")), 0)


def test_the_trimmed_start_of_a_video_is_left_out():
    trimmed = video_file(RAMP, 4, stamps=range(-8, 12))
    assert_same(load("video", trimmed), load("video", video_file(RAMP[8:], 4)))


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_a_rotated_video_comes_upright(turns, mirrored):
    def prepare(_, stream):
        stream.set_display_rotation(90 * turns, hflip=mirrored)

    upright = quarters(96, 64)
    stored = np.rot90(upright[:, ::-1] if mirrored else upright, -turns)
    clip = load("video", video_file([stored] * 2, prepare=prepare))
    assert np.abs(frames_of(clip) - upright).mean() < 3


def test_oblong_pixels_are_made_square():
    def prepare(_, stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)

    assert load("video", video_file(RAMP, prepare=prepare)).grid == (2, 4)


def test_a_single_frame_is_a_pair():
    clip = load("video", video_file([plain(90)]))
    assert clip.seconds == (0,) and np.abs(frames_of(clip) - [plain(90)] * 2).max() < 3


def test_playlists_open_nothing(tmp_path, monkeypatch):
    segment = video_file(RAMP, format="mpegts")
    (tmp_path / "private.ts").write_bytes(segment)
    monkeypatch.chdir(tmp_path)
    playlist = "#EXTM3U\n#EXT-X-TARGETDURATION:5\n#EXTINF:5,\n{}\n#EXT-X-ENDLIST\n"
    with file_server({"/a.ts": segment}) as server:
        for text in [
            "ffconcat version 1.0\nfile private.ts\n",
            playlist.format(tmp_path / "private.ts"),
            playlist.format(f"{server.url}/a.ts"),
        ]:
            with refused("is not a readable video"):
                load("video", text.encode())
    assert not server.asked


def test_other_files_are_refused_with_the_cause():
    frames = [noise(64, 64, seed) for seed in range(20)]
    for data, wording in [
        (b"", "is not a readable video"),
        (image_file(frames[0]), "is not a readable video"),
        (video_file(frames, format="flv"), "is not a readable video"),
        (video_file(frames)[:9000], "is not a readable video"),
        (video_file(frames, format="matroska")[:20000], "a part missing"),
        (video_file(frames, format="mov", codec="png"), "codec that is not supported"),
    ]:
        with refused(f"^part .*{wording}"):
            load("video", data)


@pytest.mark.parametrize("format", ["mp4", "matroska", "avi", "mpegts"])
def test_any_damaged_file_is_read_or_refused(format):
    rng, whole, refusals = random.Random(format), video_file(RAMP[:6], format=format), 0
    for _ in range(40):
        data = bytearray(whole[: rng.choice([len(whole), rng.randrange(1, len(whole))])])
        for _ in range(4):
            data[rng.randrange(len(data))] = rng.randrange(256)
        try:
            assert load("video", bytes(data), max_vision_tokens=64).size <= 64 * 6144
        except RequestError as error:
            assert error.code in ("invalid_media", EXCESSIVE)
            refusals += 1
    assert refusals > 2


def test_limits_are_checked_before_decoding(monkeypatch):
    def gif(side, count):
        """A large canvas on which each frame draws one pixel."""
        head = b"GIF89a" + side.to_bytes(2, "little") * 2 + b"\x80\0\0" + b"\0\0\0\xff\xff\xff"
        frame = b"\x21\xf9\x04\0\x0a\0\0\0" + b"\x2c\0\0\0\0\x01\0\x01\0\0" + b"\x02\x02\x44\x01\0"
        return head + frame * count + b"\x3b"

    with refused("pixels after resizing", EXCESSIVE):
        video.decode_video(gif(64, 4), 16384, Budget(pixels=4 * 64 * 64 - 1))
    monkeypatch.delattr(video, "_frames_at")
    with refused("damaged, or of over 16,777,216 pixels"):
        load("video", gif(30_000, 2))
    for data, wording in [
        (gif(4097, 2), "16,777,216 pixels in a frame"),
        (gif(1024, 16385), "17,179,869,184 pixels in all its frames"),
        (gif(8, timeline.MAX_VIDEO_FRAMES + 1), "100,000 frames"),
    ]:
        with refused(wording, EXCESSIVE):
            load("video", data)
