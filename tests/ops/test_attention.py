import pytest
import torch

from capyflash.doctor.kernels.attention import Layer, prefill_then_rounds, window_in_a_ring
from capyflash.doctor.kernels.deviation import error, failures
from capyflash.doctor.kernels.samples import CPU, GPU, activations, batch_of, normal
from capyflash.formats.kv_cache import KV_FORMATS, Codec, round_trip
from capyflash.ops import attention

SHAPES = {
    "whole": (24, 4, 256),
    "half": (12, 2, 256),
    "ragged-128": (4, 1, 128),
    "ragged-64": (9, 3, 64),
}


@pytest.mark.parametrize(
    ("codec", "expected"),
    [
        (Codec.INT8, 0.006),
        (Codec.FP8, 0.026),
        (Codec.INT4, 0.097),
        (Codec.FP4, 0.095),
        (Codec.LLOYD4, 0.094),
    ],
)
def test_codecs_have_their_published_error(codec, expected):
    x = torch.randn(2000, 256)
    assert error(round_trip(x, codec, rotate=True), x) == pytest.approx(expected, rel=0.03)
    assert not round_trip(0 * x, codec, rotate=True).any()


@pytest.mark.gpu
@pytest.mark.parametrize("format", KV_FORMATS)
@pytest.mark.parametrize("shape", SHAPES)
def test_prefill_then_rounds(shape, format):
    long = 2200 if shape == "whole" and format in ("bf16", "int8") else 300
    assert not failures(prefill_then_rounds(SHAPES[shape], format, long))


@pytest.mark.gpu
@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("splits", [None, 1, 3])
def test_ragged_window_in_a_ring(monkeypatch, causal, splits):
    if splits:  # so few that a block takes several tiles, as it does in a real window
        monkeypatch.setattr(attention, "decode_splits", lambda *_: splits)
    assert not failures(window_in_a_ring(causal))


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["bf16", "int8", "nvfp4"])
def test_rounds_are_batch_invariant(format):
    layer = Layer(GPU, SHAPES["whole"], format)
    layer(normal(2100, layer.columns), [(1, 0, 2100)], prefill=True)
    qkv = normal(32, layer.columns)
    singly = torch.cat([layer(qkv[16 + i, None], [(1, 2100 + i, 1)]) for i in range(16)])
    assert torch.equal(layer(qkv, [(0, 0, 9), (1, 2100, 16)])[16:], singly)
    assert torch.equal(layer(qkv[19:23], [(1, 2103, 4)]), singly[3:7])


def filled(shape, format, tokens):
    """A layer on the GPU and one on the CPU that have cached the same tokens."""
    layers = [Layer(device, shape, format, pages=tokens // 64 + 2) for device in (GPU, CPU)]
    for start in range(0, tokens, 4096):
        qkv = normal(min(4096, tokens - start), layers[0].columns)
        for layer in layers:
            batch = batch_of([(0, start, len(qkv))], len(qkv), layer.device, prefill=True)
            rows = activations(qkv, layer.device)
            attention.store_kv(rows, layer.heads, layer.rotary, batch, layer.cache)
    return layers


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("size", "format", "tokens", "splits"),
    [
        pytest.param(256, "rk8v4", 2100, 2, id="ragged-packed", marks=pytest.mark.emulated),
        pytest.param(64, "bf16", 2100, 1, id="ragged-plain", marks=pytest.mark.emulated),
        pytest.param(128, "int8", 1100, 1, id="ragged-128", marks=pytest.mark.emulated),
        pytest.param(256, "int8", 110_000, None, id="long"),
    ],
)
def test_blocks_that_take_more_tiles_than_they_look_up_at_once(
    monkeypatch, size, format, tokens, splits
):
    for chooser in ("decode_splits", "_prefill_splits") if splits else ():
        monkeypatch.setattr(attention, chooser, lambda *_: splits)
    ours, torchs = filled((6, 1, size), format, tokens)
    qkv, results = normal(8, ours.columns), []
    for width, prefill in ((8, True), (1, False), (4, False), (8, False)):
        step = (qkv[:width], [(0, tokens, width)], prefill)
        results.append(ours(*step))
        assert error(results[-1], torchs(*step)) < (0.015 if format == "bf16" else 0.008)
    assert all(torch.equal(narrow, results[-1][: len(narrow)]) for narrow in results[1:-1])
