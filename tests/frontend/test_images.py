"""Image files into pixels, against `transformers` and against the clean file."""

import base64
import random
import struct
import zlib

import numpy as np
import pytest
from PIL import Image
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import (
    Qwen2VLImageProcessorPil,
    smart_resize,
)

from capyflash.errors import RequestError
from capyflash.frontend.chat import Media
from capyflash.frontend.media.limits import MAX_FILE_BYTES, MAX_PARTS
from capyflash.frontend.media.loader import MediaLoader
from capyflash.frontend.media.sizing import image_grid
from capyflash.frontend.options import Policy
from tests.frontend.media_files import (
    data_uri,
    frames_of,
    image_file,
    load,
    noise,
    quarters,
    refused,
)

CLEAN = quarters()
GREY = CLEAN[..., 0]
EXCESSIVE = "media_budget_exceeded"


def seen(data, **policy):
    return frames_of(load("image", data, **policy))[0]


@pytest.mark.parametrize(
    ("width", "height", "tokens"),
    [(320, 256, 16384), (333, 517, 16384), (7, 5, 16384), (1900, 10, 16384), (1000, 700, 200)],
)
def test_pixels_equal_those_of_transformers(width, height, tokens):
    rgba = np.dstack([noise(width, height), noise(width, height, seed=1)[..., 0]])
    size = {"shortest_edge": 65536, "longest_edge": tokens * 1024}
    oracle = Qwen2VLImageProcessorPil(
        size=size, patch_size=16, do_rescale=False, do_normalize=False
    )
    expected = oracle(Image.fromarray(rgba), return_tensors="np")
    _, rows, columns = expected["image_grid_thw"][0] // 2
    patches = expected["pixel_values"].reshape(rows, columns, 2, 2, 3, 2, 16, 16)[..., 0, :, :]
    pixels = patches.transpose(0, 2, 5, 1, 3, 6, 4).reshape(32 * rows, 32 * columns, 3)
    assert np.array_equal(seen(image_file(rgba), max_vision_tokens=tokens), pixels)


def test_sizes_are_those_of_transformers_and_never_pass_the_limit():
    rng, capped = random.Random(0), 0
    for _ in range(2000):
        width, height = (round(2 ** rng.uniform(0, 14)) for _ in range(2))
        tokens = rng.choice([64, 65, 100, 1000, 16384])
        if max(width, height) > 200 * min(width, height):
            with refused("times as long"):
                image_grid(width, height, tokens)
            continue
        grid = image_grid(width, height, tokens)
        high, wide = smart_resize(height, width, 32, 65536, tokens * 1024)
        if high * wide <= tokens * 1024:
            assert grid.size == (wide, high)
        else:
            capped += 1
            assert tokens // 2 <= grid.tokens <= tokens
    assert capped > 50


# How a camera stores the upright picture under each orientation, from the EXIF standard.
STORED = {
    1: CLEAN,
    2: CLEAN[:, ::-1],
    3: CLEAN[::-1, ::-1],
    4: CLEAN[::-1],
    5: CLEAN.transpose(1, 0, 2),
    6: np.rot90(CLEAN),
    7: CLEAN[::-1, ::-1].transpose(1, 0, 2),
    8: np.rot90(CLEAN, -1),
}


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_every_exif_orientation_comes_upright(format):
    for orientation, stored in STORED.items():
        exif = Image.Exif()
        exif[0x0112] = orientation
        assert np.abs(seen(image_file(stored, format, exif=exif)) - CLEAN).mean() < 3, orientation


def with_clear_corner():
    """The white corner is transparent, and black underneath."""
    clear = (CLEAN == 255).all(axis=-1, keepdims=True)
    return Image.fromarray(np.dstack([CLEAN * ~clear, 255 * ~clear]).astype(np.uint8))


def test_lossless_variants_give_the_clean_pixels():
    clean, clear = Image.fromarray(CLEAN), with_clear_corner()
    blackened = clear.convert("RGB").quantize(4)
    black = blackened.getpixel((319, 255))
    for name, data in {
        "alpha": image_file(clear),
        "alpha in WebP": image_file(clear, "WEBP", lossless=True),
        "a transparent colour": image_file(clear.convert("RGB"), transparency=(0, 0, 0)),
        "palette": image_file(clean.quantize(4)),
        "palette with transparency": image_file(blackened, transparency=black),
        "GIF with transparency": image_file(blackened, "GIF", transparency=black),
        "animation": image_file(clean, "GIF", save_all=True, append_images=[clean.rotate(180)]),
        "BMP": image_file(clean, "BMP"),
        "CMYK": image_file(clean.convert("CMYK"), "TIFF", compression="tiff_lzw"),
        "16-bit": png_file(320, 256, 16, CLEAN.astype(">u2") * 257),
        "damaged EXIF": image_file(clean, exif=b"Exif\0\0nonsense"),
    }.items():
        assert np.array_equal(seen(data), CLEAN), name


def test_grey_variants_give_the_clean_pixels():
    deep = GREY.astype(np.uint16) * 257
    for name, data in {
        "8-bit": image_file(GREY),
        "alpha": image_file(Image.fromarray(GREY).convert("LA")),
        "16-bit": image_file(deep),
        "16-bit, a transparent level": image_file(deep * (GREY < 255), transparency=0),
        "big-endian": image_file(Image.fromarray(deep.astype(">u2")), "TIFF"),
    }.items():
        assert np.array_equal(seen(data), np.dstack([GREY] * 3)), name


def test_lossy_variants_come_close():
    clean = Image.fromarray(CLEAN)
    for name, data in {
        "progressive": image_file(clean, "JPEG", progressive=True),
        "CMYK": image_file(clean.convert("CMYK"), "JPEG"),
        "a phone's two pictures": image_file(clean, "MPO", save_all=True, append_images=[clean]),
        "WebP": image_file(clean, "WEBP"),
        "AVIF": image_file(clean, "AVIF", speed=10),
    }.items():
        assert np.abs(seen(data) - CLEAN).mean() < 3, name


def png_file(width, height, depth, samples):
    """By hand, as Pillow writes neither 16-bit colour nor a header that lies."""

    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, depth, 2, 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(f">u{depth // 8}").tobytes() for row in samples)
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        map(chunk, [header, b"IDAT" + zlib.compress(rows), b"IEND"])
    )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("side", [8193, 10_000, 2**20])
def test_too_many_pixels_are_refused_from_the_header(side):
    with refused("part has over 67,108,864 pixels", EXCESSIVE):
        load("image", png_file(side, side, 8, []))


def test_other_files_are_refused_with_the_cause():
    for data, wording in [
        (b"", "is not a readable image"),
        (b"<svg/>", "is not a readable image"),
        (image_file(CLEAN, "PPM"), "is not a readable image; use one of JPEG, PNG"),
        (image_file(noise(64, 64), "JPEG")[:-900], "is a damaged image"),
        (image_file(GREY.astype(np.float32), "TIFF"), "32-bit samples"),
        (image_file(noise(402, 2)), "over 200 times as long"),
    ]:
        with refused(f"^part .*{wording}"):
            load("image", data)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF"])
def test_any_damaged_file_is_read_or_refused(format):
    rng, whole, refusals = random.Random(format), image_file(noise(16, 16), format), 0
    for _ in range(60):
        data = bytearray(whole[: rng.choice([len(whole), rng.randrange(1, len(whole))])])
        data[rng.randrange(min(len(data), 200))] = rng.randrange(256)
        try:
            assert load("image", bytes(data), max_vision_tokens=64).grid.tokens <= 64
        except RequestError as error:
            assert error.code in ("invalid_media", EXCESSIVE)
            refusals += 1
    assert refusals > 10


def test_base64_as_clients_write_it():
    data = image_file(noise(256, 256))
    for uri in [
        data_uri(data),
        data_uri(data).rstrip("="),
        data_uri(data).replace("+", "%2B"),
        f"DATA:image/jpeg;BASE64,{base64.encodebytes(data).decode()}".replace("\n", "\r\n"),
        f" data:;base64,{base64.urlsafe_b64encode(data).decode()}",
    ]:
        assert np.array_equal(seen(uri), noise(256, 256))
    for uri, wording in [("data:;base64,é", "not valid base64"), ("data:,a", "without ;base64")]:
        with refused(wording):
            load("image", uri)


def test_files_are_read_only_where_that_is_allowed(tmp_path, monkeypatch):
    path = tmp_path / "café 1.png"
    path.write_bytes(image_file(CLEAN))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in (str(path), path.name, f"~/{path.name}", path.as_uri()):
        assert np.array_equal(seen(name, allow_media_files=True), CLEAN)
        with refused("must hold a base64 data URI"):
            load("image", name, allow_private_media_urls=True)
    for name in ("missing.png", ".", "a\0b"):
        with refused("cannot be read from"):
            load("image", name, allow_media_files=True)
    with path.open("wb") as sparse:
        sparse.truncate(MAX_FILE_BYTES + 1)
    with refused("over 256 MiB", EXCESSIVE):
        load("image", str(path), allow_media_files=True)


def test_the_budget_is_for_the_whole_request():
    def parts(*files):
        return [Media("image", f"part {i}", data) for i, data in enumerate(files)]

    loader, square = MediaLoader(Policy()), image_file(Image.new("1", (1024, 1024)))
    assert len(loader.load(parts(*[square] * 128))) == 128
    # The last has no pixel data, so it is refused before it is decoded.
    for last in (square, png_file(64, 64, 8, [])):
        with refused("part 128 .* pixels after resizing", EXCESSIVE):
            loader.load(parts(*[square] * 128, last))
    with refused(f"over {MAX_PARTS} images", EXCESSIVE):
        loader.load(parts(*[b""] * (MAX_PARTS + 1)))
    with refused("part 7 .* 256 MiB", EXCESSIVE):
        loader.load(parts(*[square + bytes(2**25)] * 8))


def test_the_latest_pictures_are_not_decoded_again():
    loader = MediaLoader(Policy(), cache_bytes=2 * 256 * 256 * 3)

    def clip(seed):
        return loader.load([Media("image", "", data_uri(image_file(noise(8, 8, seed))))])[0]

    first, second = clip(1), clip(2)
    assert first != second and clip(1) is first
    clip(3)
    assert clip(1) is first and clip(2) is not second and clip(2) == second
