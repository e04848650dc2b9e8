import pytest
import torch

from capyflash.doctor.kernels.attention import Layer, prefill_then_rounds, window_in_a_ring
from capyflash.doctor.kernels.deviation import error, failures
from capyflash.doctor.kernels.samples import GPU, normal
from capyflash.ops.kv_formats import KV_FORMATS, Codec, round_trip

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
def test_ragged_window_in_a_ring(causal):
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
