import random

import pytest
import torch
import torch.nn.functional as F

from capyflash.doctor.kernels.attention import (
    Layer,
    prefill_in_bytes,
    prefill_then_rounds,
    random_tree,
    window_in_a_ring,
)
from capyflash.doctor.kernels.deviation import error, failures
from capyflash.doctor.kernels.samples import CPU, GPU, activations, batch_of, normal
from capyflash.executor import attention_check
from capyflash.formats.kv_cache import KV_FORMATS, Codec, round_trip
from capyflash.ops import attention
from capyflash.ops.batch import path_to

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


ON_THE_GPU = (pytest.mark.gpu, pytest.mark.emulated)
QUANTISED = [format for format in KV_FORMATS if format != "bf16"]
SIZES = {"bf16": 128, "int8": 256, "fp8": 64, "rk8v4": 64, "k8v4": 128, "nvfp4": 64, "rk4v4": 64}


def agree(got, want):
    return torch.equal(got, want) if got.is_cuda else error(got, want) < 1e-4


@pytest.mark.parametrize(
    ("device", "format", "window"),
    [
        (CPU, "bf16", None),
        (CPU, "bf16", 9),
        *(pytest.param(GPU, format, None, marks=ON_THE_GPU) for format in KV_FORMATS),
        *(pytest.param(GPU, "bf16", window, marks=ON_THE_GPU) for window in (9, 40)),
    ],
)
def test_every_column_of_a_tree_is_plain_decoding_along_its_path(device, format, window):
    generator = random.Random(f"{format} {window}")
    size = 64 if window else SIZES[format]
    trees, plain = (Layer(device, (4, 2, size), format, window, pages=4) for _ in range(2))
    # The first sequence starts with no history, and the second crosses a page and a ring's end.
    history = normal(120, plain.columns)
    for layer in (trees, plain):
        batch = batch_of([(2, 0, 120)], 120, device, prefill=True)
        attention.store_kv(activations(history, device), 4, layer.rotary, batch, layer.cache)
    states = {0: (0, 0, 0), 2: (120, 0, 0)}
    for width in (16, 7, 12):
        counts = {0: generator.randint(2, width), 2: width}
        masks = [random_tree(width, generator) for _ in states]
        spans = [(seq, start, counts[seq], *kept) for seq, (start, *kept) in states.items()]
        qkv = normal(2, width, plain.columns)
        got = trees.round_of_trees(qkv.flatten(0, 1), spans, masks).unflatten(0, (2, width))
        for (seq, start, count, *_), tree, rows, results in zip(
            spans, masks, qkv, got, strict=True
        ):
            assert not results[count:].any()
            kept, cached = generator.randrange(count // 2, count), []
            for column in (*range(count), kept):
                path = path_to(column, tree[column])
                for depth, step in enumerate(path):
                    if cached[depth : depth + 1] != [step]:
                        cached[depth:] = [step]
                        want = plain(rows[step, None], [(seq, start + depth, 1)])
                        assert agree(results[step], want[0]), (width, seq, step)
            states[seq] = (start + len(path), len(path), tree[kept])


@pytest.mark.parametrize("device", [CPU, pytest.param(GPU, marks=ON_THE_GPU)])
def test_one_call_keeps_the_paths_of_unlike_caches(device):
    layouts = [((0, 1 + i % 2, SIZES[format]), format) for i, format in enumerate(KV_FORMATS)] * 7
    tree, path, row = 0b0100110, [0, 3, 4, 6, 7], normal(8, 1024)
    moved, expected = ([Layer(device, *layout, pages=2) for layout in layouts] for _ in range(2))
    chain = [(1, 61, 8)]
    for layers, columns in ((moved, list(range(8))), (expected, [*path, 5, 6, 7])):
        for layer in layers:
            # Without rotation, a row's bytes do not depend on its position.
            rotary = attention.Rotary(0 * layer.rotary.frequencies)
            rows = activations(row[columns], device)
            attention.store_kv(rows, 0, rotary, batch_of(chain, 8, device), layer.cache)
    # A sequence that only commits is moved too, and one that kept a chain is not.
    batch = batch_of([(1, 69, 1, 8, 0), (1, 66, 0, 5, tree)], 1, device)
    attention.keep_paths(batch, [layer.cache for layer in moved])
    for got, want in zip(moved, expected, strict=True):
        assert torch.equal(got.cache.memory, want.cache.memory)


@pytest.mark.gpu
@pytest.mark.emulated
@pytest.mark.parametrize("tokens", [40, 300, 1500])
def test_a_block_may_take_several_splits(monkeypatch, tokens):
    monkeypatch.setattr(attention, "decode_splits", lambda *_: 7)
    ours, torchs = filled((2, 1, 64), "int8", tokens)
    step, results = (normal(9, ours.columns), [(0, tokens, 9)]), []
    for blocks in (7, 3, 1):
        monkeypatch.setattr(attention, "_round_blocks", lambda *_, blocks=blocks: blocks)
        results.append(ours(*step))
    assert error(results[0], torchs(*step)) < 0.008
    assert all(torch.equal(result, results[0]) for result in results)


@pytest.mark.gpu
@pytest.mark.emulated
@pytest.mark.parametrize(("format", "sms", "cached"), [("bf16", 22, 760), ("int8", 3, 3130)])
def test_a_span_of_a_short_prefill_ignores_its_neighbours(monkeypatch, format, sms, cached):
    """With 22 SMs, two spans fill the partial results. With 3, the longest takes two waves."""
    monkeypatch.setattr(attention, "sm_count", lambda _: sms)
    ours, torchs = filled((2, 1, 64), format, cached)
    spans = [(1, 0, 70), (0, 0, 0), (0, cached, 3), (2, 0, 1), (1, 70, 9), (0, cached + 3, 66)]
    spans.append((0, 0, 0))
    qkv = normal(160, ours.columns)
    qkv[149:] = torch.nan
    together = ours.short_prefill(qkv, spans)
    assert error(together, torchs.short_prefill(qkv, spans)) < 0.008
    assert not together[149:].any()
    first = 0
    for span in filter(lambda span: span[2], spans):
        rows = slice(first, first := first + span[2])
        assert torch.equal(ours.short_prefill(qkv[rows], [span]), together[rows])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "format", "tokens"),
    [
        *(pytest.param((1, 1, SIZES[f]), f, 70, marks=pytest.mark.emulated) for f in QUANTISED),
        *((SHAPES[shape], format, 700) for shape in SHAPES for format in QUANTISED),
    ],
)
def test_prefill_in_bytes(shape, format, tokens):
    torch.manual_seed(0)
    assert not failures(prefill_in_bytes(shape, format, tokens))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "tokens", "at_once"),
    [pytest.param((1, 1, 64), 330, 2, marks=pytest.mark.emulated), (SHAPES["whole"], 2000, 7)],
)
def test_pages_in_bytes_come_in_several_runs(monkeypatch, shape, tokens, at_once):
    monkeypatch.setattr(attention, "BYTE_PAGES_AT_ONCE", at_once)
    torch.manual_seed(0)
    assert not failures(prefill_in_bytes(shape, "int8", tokens))


@pytest.mark.gpu
@pytest.mark.emulated
def test_a_window_in_bytes():
    torch.manual_seed(0)
    pair = [Layer(device, (2, 1, 64), "int8", 100, eight_bits=True) for device in (GPU, CPU)]
    for start in range(0, 400, 80):
        qkv = normal(80, pair[0].columns)
        got, want = (layer(qkv, [(1, start, 80)], prefill=True).cpu() for layer in pair)
        assert (got - want).norm() < 0.009 * want.norm()


@pytest.mark.parametrize("device", [CPU, pytest.param(GPU, marks=ON_THE_GPU)])
@pytest.mark.parametrize("lead", [7.0, 300.0])
def test_bytes_keep_small_weights_beside_a_sink(device, lead):
    """The first key's score is `lead` above the others', whose weights are thus below 1 / 1,000."""
    torch.manual_seed(0)
    size, history, count = 64, 1000, 20
    direction = torch.ones(size) / size**0.5
    q, k, v = normal(3, history + count, size, scale=0.1)
    q, k[0], v[1:] = 0 * q + 8 * direction, lead * direction, v[1:] + 1
    v[0], v[500] = -1, 0
    layer = Layer(device, (1, 1, size), "int8")
    qkv, rotary = torch.cat((q, k, v), 1), attention.Rotary(0 * layer.rotary.frequencies)
    for rows in (slice(0, history), slice(history, history + count)):
        part = activations(qkv[rows], device)
        batch = batch_of([(0, rows.start, len(part))], len(part), device, prefill=True)
        queries = attention.store_kv(part, 1, rotary, batch, layer.cache)
    got = attention.attend(queries, None, batch, layer.cache, eight_bits=True)
    want = F.scaled_dot_product_attention(q[None], k[None], v[None], is_causal=True)[0, history:]
    # Losing the keys on the sink's own page costs 0.03, and losing all would cost 0.5.
    assert (got.cpu() - want).abs().max() < 0.04


@pytest.mark.parametrize("device", [CPU, pytest.param(GPU, marks=ON_THE_GPU)])
def test_only_a_long_prefill_over_a_quantised_cache_is_in_bytes(device):
    qkv, spans = normal(40, 256), [(0, 0, 40)]
    for format in ("bf16", "int8"):
        pair = [Layer(device, (1, 1, 64), format, eight_bits=asked) for asked in (True, False)]
        assert torch.equal(*(layer(qkv, spans) for layer in pair))
        assert torch.equal(*(layer.short_prefill(qkv, spans) for layer in pair))
        assert torch.equal(*(layer(qkv, spans, True) for layer in pair)) == (format == "bf16")


@pytest.mark.gpu
@pytest.mark.emulated
@pytest.mark.parametrize("fault", [None, "wrong", "nan", "raises"])
def test_the_check_at_start_warns_of_a_faulty_kernel(monkeypatch, caplog, fault):
    def faulty(*arguments, **options):
        out = attention.attend(*arguments, **options)
        if out.is_cuda and fault == "raises":
            raise RuntimeError("no kernel image")
        return out * {"wrong": 1.05, "nan": torch.nan}.get(fault, 1) if out.is_cuda else out

    monkeypatch.setattr(attention_check, "attend", faulty)
    assert attention_check.eight_bit_attention_works(KV_FORMATS["int8"], 64, GPU) == (not fault)
    assert ("using 16 bits" in caplog.text) == bool(fault)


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
