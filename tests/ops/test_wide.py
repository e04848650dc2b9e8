"""Products of many tokens: right against float64, and with the bits of the narrow kernel."""

import pytest
import torch
import torch.nn.functional as F

from capyflash.device.extension import native, stream
from capyflash.doctor.kernels.deviation import error
from capyflash.doctor.kernels.samples import GPU, random_matrix, weight_of
from capyflash.formats.matrix import PLAIN_FORMATS, Format, Matrix
from capyflash.ops.weight import Weight
from tests.gguf_blocks import GGUF_TYPES, random_blocks

gpu, emulated = pytest.mark.gpu, pytest.mark.emulated
kinds = pytest.mark.parametrize(
    "kind", [*PLAIN_FORMATS, *GGUF_TYPES], ids=lambda kind: getattr(kind, "name", kind)
)
MARGIN = 8


def matrix_of(kind, rows, columns):
    if isinstance(kind, Format):
        matrix = random_matrix(kind, rows, columns, GPU)
        return matrix, matrix.decode()
    blocks, values = random_blocks(kind, rows, columns, peaks=(2**-6, 1))
    return Matrix(GGUF_TYPES[kind], blocks.to(GPU)), values.to(GPU)


def product(x, weight, epilogue, parts, sms):
    """`[parts, tokens, width]`. Nothing around it may be written."""
    width = weight.outputs // (2 if epilogue == "SWIGLU" else 1)
    dtype = torch.float32 if epilogue == "FLOAT" else torch.bfloat16
    padded = torch.full((parts * len(x) + 1, width + MARGIN), torch.nan, dtype=dtype, device=GPU)
    out, kind = padded[:-1, :width], getattr(native.Epilogue, epilogue)
    native.gemm(
        weight=weight.handle, x=x, out=out, epilogue=kind, parts=parts, sms=sms, stream=stream()
    )
    assert padded[-1].isnan().all() and padded[:, width:].isnan().all()
    return out.unflatten(0, (parts, -1))


def assert_product(weight, values, tokens, epilogue="FLOAT", parts=1, sms=1, every=1):
    """Every so many tokens are also computed by the kernel for up to eight."""
    x = (torch.randn(tokens, weight.inputs + MARGIN, device=GPU) / 16).bfloat16()[:, MARGIN:]
    got, want = product(x, weight, epilogue, parts, sms), x.double() @ values.double().T
    if epilogue == "SWIGLU":
        gate, up = want.view(tokens, -1, 2, 16).unbind(2)
        want = (F.silu(gate) * up).flatten(1)
    assert error(got.double().sum(0), want) < (2e-5 if epilogue == "FLOAT" else 4e-3)
    narrow = [product(few, weight, epilogue, parts, sms) for few in x[::every].split(8)]
    assert torch.equal(got[:, ::every], torch.cat(narrow, 1))


@gpu
@emulated
@kinds
def test_every_format(kind):
    """The last tile is short. Where the format allows, so is the last stage."""
    group = kind.group if isinstance(kind, Format) else GGUF_TYPES[kind].group
    columns = 768 if group == 256 else 640 + (group or 8)
    matrix, values = matrix_of(kind, 41, columns)
    tokens = 51 if isinstance(kind, Format) else 19
    assert_product(weight_of([matrix], GPU, columns), values, tokens, every=7)


@gpu
@emulated
@pytest.mark.parametrize("format", [Format.NVFP4, Format.FP8, Format.Q4], ids=lambda f: f.name)
@pytest.mark.parametrize(
    ("tokens", "epilogue", "parts", "sms"),
    [
        *((17, "BF16", 1, 1), (33, "SWIGLU", 1, 2), (65, "FLOAT", 3, 4), (121, "FLOAT", 1, 1)),
        *((65, "FLOAT", 1, 2), (80, "SWIGLU", 1, 2)),  # Their last tokens go to the narrow kernel.
    ],
)
def test_passes_over_parts_and_groups_of_tokens(format, tokens, epilogue, parts, sms):
    matrix, values = matrix_of(format, 192, 384)
    assert_product(weight_of([matrix], GPU), values, tokens, epilogue, parts, sms, every=9)


@gpu
@emulated
@pytest.mark.parametrize(("tiles", "tokens"), [(2, 64), (4, 20), (5, 64), (9, 40), (11, 30)])
def test_nvfp4_in_passes_of_every_size(tiles, tokens):
    """Six stages give two chains a second one, and the others none."""
    matrix, values = matrix_of(Format.NVFP4, 32 * tiles - 7, 6 * 128 - 16)
    assert_product(weight_of([matrix], GPU), values, tokens, "BF16", every=9)


@gpu
@emulated
@pytest.mark.parametrize("format", [Format.NVFP4, Format.FP8], ids=lambda format: format.name)
@pytest.mark.parametrize(
    ("tiles", "parts", "sms", "epilogue"),
    [(3, 1, 2, "SWIGLU"), (11, 1, 2, "BF16"), (9, 1, 2, "SWIGLU"), (5, 2, 7, "FLOAT")],
)
def test_blocks_that_share_a_tile(format, tiles, parts, sms, epilogue):
    """Each gets an odd number of halves. In FP8 a chain's slabs are odd in number too, so its
    barrier starts the next pass in the other phase. Parts leave some shared tiles alone in a pass.
    """
    matrix, values = matrix_of(format, 32 * tiles - 7 * (epilogue != "SWIGLU"), 6 * 64)
    assert_product(weight_of([matrix], GPU), values, 40, epilogue, parts, sms, every=9)


@gpu
@emulated
def test_nvfp4_of_inputs_smaller_than_one_copy():
    """Its one stage leaves the first part of K empty."""
    matrix, values = matrix_of(Format.NVFP4, 32, 48)
    assert_product(weight_of([matrix], GPU), values, 17, parts=2)


@gpu
@emulated
@pytest.mark.parametrize(
    "runs",
    [
        [(Format.Q4, 32), (Format.DENSE, 96), (Format.Q5, 9)],
        [("iq2_s", 32), ("iq1_m", 32), (Format.FP8, 32), ("q8_0", 9)],
        [(Format.NVFP4, 96), (Format.NVFP4, 41)],
    ],
    ids=["plain", "gguf", "nvfp4"],
)
def test_segments_of_several_formats(runs):
    matrices, values = zip(*(matrix_of(kind, rows, 512) for kind, rows in runs), strict=True)
    assert_product(weight_of(matrices, GPU, 512), torch.cat(values), 52, parts=2, sms=3, every=7)


@gpu
@emulated
@pytest.mark.parametrize("names", [("iq1_s", "iq2_s"), ("q8_0", "iq3_s")], ids="-".join)
def test_gate_and_up_of_two_types(names):
    (gate, gate_values), (up, up_values) = (matrix_of(name, 96, 256) for name in names)
    weight = Weight([(gate.format, 96), (up.format, 96)], 256, GPU, interleaved=True)
    weight.place(torch.empty(weight.nbytes, dtype=torch.uint8, device=GPU))
    weight.fill(0, gate)
    weight.fill(96, up)
    values = torch.cat([v.view(-1, 16, 256) for v in (gate_values, up_values)], 1).view(-1, 256)
    assert_product(weight, values, 35, "SWIGLU", sms=2, every=5)


@gpu
@kinds
def test_long_products_on_many_sms(kind):
    """Only a real card can show a race."""
    matrix, values = matrix_of(kind, 1280, 5120)
    weight = weight_of([matrix], GPU, 5120)
    for tokens, parts, sms in ((24, 1, 3), (64, 4, 33), (64, 1, 9), (100, 1, 9), (256, 2, 70)):
        assert_product(weight, values, tokens, parts=parts, sms=sms)
