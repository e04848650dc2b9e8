"""ggml's block types on the GPU, against the values that the `gguf` package gives."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from capyflash.doctor.kernels.deviation import error
from capyflash.doctor.kernels.samples import CPU, GPU, random_matrix, weight_of
from capyflash.formats.matrix import Format, Matrix
from capyflash.formats.packing import tile_bytes
from capyflash.ops.fp8 import Fp8Prefill
from capyflash.ops.linear import embed, linear, linear_logits, linear_parts, linear_swiglu
from capyflash.ops.weight import Weight
from tests.gguf_blocks import GGUF_TYPES, random_blocks

gpu, emulated = pytest.mark.gpu, pytest.mark.emulated
types = pytest.mark.parametrize("name", GGUF_TYPES)


def matrix_of(name, rows, columns, device=GPU):
    blocks, values = random_blocks(name, rows, columns, peaks=(2**-12, 64))
    return Matrix(GGUF_TYPES[name], blocks.to(device)), values.to(device)


def inputs(tokens, width):
    return torch.randn(tokens, width, device=GPU).bfloat16()


def assert_products(weight, values, counts):
    x = inputs(max(counts), weight.inputs + 64)[:, 64:]
    want, alone = x.double() @ values.double().T, linear_logits(x[-1:], weight)
    for tokens in counts:
        logits = linear_logits(x[-tokens:], weight)
        assert error(logits, want[-tokens:]) < 2e-5
        assert torch.equal(logits[-1:], alone)


def assert_expansions(weight, values):
    assert torch.equal(weight.expand(), values.bfloat16())
    fp8 = Fp8Prefill(weight)
    scaled = values / fp8.scales[:, None]
    assert torch.allclose(fp8.codes().float(), scaled, rtol=2**-4 + 1e-6, atol=2**-10 + 1e-6)


@types
def test_layouts_are_about_as_large_as_the_blocks(name):
    kind = GGUF_TYPES[name].blocks
    stored = 32 * 256 // kind.values * kind.size
    assert 1 <= tile_bytes(GGUF_TYPES[name], 256) / stored <= (1.16 if name == "iq1_s" else 1.06)


@gpu
@emulated
@types
def test_ragged_products_expansions_and_embedding(name):
    columns = 1280 if GGUF_TYPES[name].group == 256 else 1152 + GGUF_TYPES[name].group
    matrix, values = matrix_of(name, 57, columns)
    weight = weight_of([matrix], GPU, columns)
    assert_products(weight, values, (4, 5, 17))
    tokens = torch.tensor([[-1, 9, 10, 27], [45, 66, 67, 33]], dtype=torch.int32, device=GPU)
    rows = F.pad(values, (0, 0, 11, 1))[tokens.flatten() + 1]
    assert torch.equal(embed(tokens, weight, first_id=10)[0], rows.bfloat16())
    assert_expansions(weight, values)


@gpu
@types
def test_products_at_real_widths(name):
    for rows, columns in ((5120, 17408), (16384, 5120), (5120, 3072)):
        matrix, values = matrix_of(name, 320, columns)
        picks = torch.randint(320, (rows,), device=GPU)
        weight = weight_of([replace(matrix, codes=matrix.codes[picks])], GPU, columns)
        assert_products(weight, values[picks], (1, 5, 8, 13, 32, 75))
        x = inputs(9, columns)
        assert error(linear_parts(x, weight).sum(0), x.double() @ values[picks].double().T) < 2e-5


@gpu
@emulated
@pytest.mark.parametrize("name", ["q4_k", "iq2_xxs", "iq1_s", "q8_0", "mxfp4"])
def test_ragged_halves_of_blocks_in_another_order(name):
    matrix, values = matrix_of(name, 32, 768)
    columns = torch.arange(768).view(6, 128)[[3, 0, 5]].flatten()
    weight = weight_of([replace(matrix, columns=columns)], GPU, len(columns))
    assert_products(weight, values[:, columns], (2,))
    with pytest.raises(ValueError, match="128 at a time"):
        weight.fill(0, replace(matrix, columns=columns.roll(16)))


@gpu
@emulated
@pytest.mark.parametrize(
    "runs",
    [
        [("iq2_s", 64), ("q6_k", 64), ("iq1_m", 64), ("iq4_xs", 41)],
        [("iq3_s", 32), (Format.DENSE, 32), (Format.Q5, 32), ("q2_k", 7)],
        [(Format.FP8, 64), ("q3_k", 32), (Format.Q4, 20)],
    ],
    ids=["gguf", "plain inside", "plain outside"],
)
def test_ragged_mixed_formats(runs):
    def made(kind, rows):
        if isinstance(kind, str):
            return matrix_of(kind, rows, 2048)
        matrix = random_matrix(kind, rows, 2048, GPU)
        return matrix, matrix.decode()

    matrices, values = zip(*(made(*run) for run in runs), strict=True)
    weight, values, x = weight_of(matrices, GPU, 2048), torch.cat(values), inputs(11, 2048)
    want, parts = x.double() @ values.double().T, linear_parts(x, weight)
    assert len(parts) == 2 and error(parts.sum(0), want) < 2e-5
    assert error(linear(x[:3], weight), want[:3]) < 4e-3
    assert_expansions(weight, values)


@pytest.mark.parametrize("device", [CPU, pytest.param(GPU, marks=[gpu, emulated])], ids=str)
@pytest.mark.parametrize(
    "names",
    [("iq2_xxs", "iq2_xs"), ("q2_k", "iq1_m"), ("q8_0", "q6_k"), ("q8_0", "iq4_xs")],
    ids="-".join,
)
def test_ragged_gate_and_up_of_two_types(names, device):
    (gate, gate_values), (up, up_values) = (matrix_of(name, 128, 256, device) for name in names)
    weight = Weight([(gate.format, 128), (up.format, 128)], 256, device, interleaved=True)
    weight.place(torch.empty(weight.nbytes, dtype=torch.uint8, device=device))
    for first, matrix in ((0, gate), (128, up)):
        for rows in (slice(32), slice(32, 128)):
            weight.fill(first + (rows.start or 0), replace(matrix, codes=matrix.codes[rows]))
    x = (torch.randn(19, 256, device=device) / 64).bfloat16().float()
    want = F.silu(x @ gate_values.T) * (x @ up_values.T)
    if device == CPU:
        assert error(linear_swiglu(x, weight), want) < 1e-5
        return
    few, many = linear_swiglu(x[:3].bfloat16(), weight), linear_swiglu(x.bfloat16(), weight)
    assert error(many, want) < 4e-3 and torch.equal(few, many[:3])
    halves = [values.view(-1, 16, 256) for values in (gate_values, up_values)]
    assert_expansions(weight, torch.cat(halves, 1).view(-1, 256))
