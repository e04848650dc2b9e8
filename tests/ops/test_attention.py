import pytest
import torch

from capyflash.ops.attention import KvCache, Rotary, attend, store_kv
from capyflash.ops.kv_formats import KV_FORMATS, Codec, round_trip
from capyflash.ops.norm import Norm
from tests.ops.common import CPU, GPU, activations, batch_of, error, normal

SLOTS = 3
SHAPES = {
    "whole": (24, 4, 256),
    "half": (12, 2, 256),
    "ragged-128": (4, 1, 128),
    "ragged-64": (9, 3, 64),
}


class Layer:
    def __init__(self, device, shape, format="bf16", window=None, causal=True, pages=40):
        self.heads, kv_heads, size = shape
        self.device, self.options = device, (window, causal)
        self.columns = 2 * (self.heads + kv_heads) * size
        generator = torch.Generator().manual_seed(1)
        page = KvCache.page_bytes(kv_heads, size, KV_FORMATS[format], device)
        table = torch.randperm(SLOTS * pages, generator=generator).view(SLOTS, -1).int().to(device)
        rows, width = (SLOTS, page * (window // 64 + 2)) if window else (SLOTS * pages, page)
        memory = torch.zeros(rows, width + 256, dtype=torch.uint8, device=device)[:, 256:]
        self.cache = KvCache(memory, None if window else table, kv_heads, size, KV_FORMATS[format])
        pairs = 32 if size == 256 else size // 2
        gains = (1 + torch.rand(2, size, generator=generator)).to(device)
        norms = [Norm(gain, 1e-6) for gain in gains] if size > 64 else []
        self.rotary = Rotary((1e7 ** (-torch.arange(pairs) / pairs)).to(device), 1.1, *norms)

    def __call__(self, qkv, spans, prefill=False):
        qkv = activations(qkv, self.device)
        batch = batch_of(spans, len(qkv) // len(spans), self.device, prefill)
        queries = store_kv(qkv, self.heads, self.rotary, batch, self.cache)
        gate = qkv[:, -queries[0].numel() :] if self.cache.head_dim == 256 else None
        return attend(queries, gate, batch, self.cache, *self.options)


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
    ours, torchs = (Layer(device, SHAPES[shape], format) for device in (GPU, CPU))
    long = 2200 if shape == "whole" and format in ("bf16", "int8") else 300
    steps = [([span], span[2], True) for span in ((0, 0, 129), (0, 129, long), (2, 0, 1))]
    steps += [([(0, 129 + long, 37)], 37, True), ([(0, 166 + long, 1)], 1, False)]
    for width in (4, 8, 20):
        steps.append(([(2, 1, width), (0, 167 + long, width - 2), (1, 0, 0)], width, False))
    for spans, width, prefill in steps:
        qkv = normal(len(spans) * width, ours.columns)
        got, want = ours(qkv, spans, prefill), torchs(qkv, spans, prefill)
        assert error(got, want) < (0.015 if format == "bf16" else 0.008), (spans, prefill)


@pytest.mark.gpu
@pytest.mark.parametrize("causal", [True, False])
def test_ragged_window_in_a_ring(causal):
    ours, torchs = (Layer(device, (8, 2, 128), "bf16", 100, causal) for device in (GPU, CPU))
    for start in range(0, 480, 16):
        qkv, spans = normal(16, ours.columns), [(1, start, 16)]
        assert error(ours(qkv, spans), torchs(qkv, spans)) < 0.015


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["bf16", "int8", "nvfp4"])
def test_rounds_are_batch_invariant(format):
    layer = Layer(GPU, SHAPES["whole"], format)
    layer(normal(2100, layer.columns), [(1, 0, 2100)], prefill=True)
    qkv = normal(32, layer.columns)
    singly = torch.cat([layer(qkv[16 + i, None], [(1, 2100 + i, 1)]) for i in range(16)])
    assert torch.equal(layer(qkv, [(0, 0, 9), (1, 2100, 16)])[16:], singly)
    assert torch.equal(layer(qkv[19:23], [(1, 2103, 4)]), singly[3:7])
