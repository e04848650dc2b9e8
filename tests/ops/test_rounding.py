"""The kernels of prefill's int8 products, and those that round tokens for any lossy product."""

import pytest
import torch

from capyflash.doctor.kernels import experts, fusions, rounding
from capyflash.doctor.kernels.deviation import failures
from capyflash.doctor.kernels.samples import GPU, random_matrix, weight_of
from capyflash.formats.matrix import GGUF_FORMATS, PLAIN_FORMATS, Format
from capyflash.ops.int8 import Int8Prefill, rotate
from capyflash.ops.rounded import round_tokens
from capyflash.ops.weight import Weight

pytestmark = [pytest.mark.gpu, pytest.mark.emulated]


@pytest.mark.parametrize(
    ("name", "width"), [("int8", 208), ("int8", 8720), ("fp8", 2320), ("nvfp4", 1088)]
)
def test_tokens_are_rounded_alike_by_every_kernel(name, width):
    assert not failures(rounding.rounded_tokens(name, width))


def test_every_halfway_value_goes_to_the_even_fp4_code():
    ties = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6])
    even = torch.tensor([0, 1, 1, 2, 2, 4, 4, 6])
    x, want = (448 * torch.cat((half, -half)).repeat(1, 4) for half in (ties, even))
    assert rounding.values_of(round_tokens(x.bfloat16().cuda(), "nvfp4")).equal(want)


@pytest.mark.parametrize("format", [*PLAIN_FORMATS, *GGUF_FORMATS], ids=lambda format: format.name)
def test_weights_are_rotated_and_rounded(format):
    assert not failures(rounding.int8_weights(format, 48, 256 if format.is_gguf else 672))


@pytest.mark.parametrize("interleaved", [False, True])
def test_a_weight_may_mix_formats(interleaved):
    formats = (Format.GGUF_Q2_K, Format.GGUF_IQ3_S if interleaved else Format.NVFP4)
    matrices = [random_matrix(format, 64, 256, GPU) for format in formats]
    weight = Weight([(format, 64) for format in formats], 256, GPU, interleaved)
    weight.place(torch.empty(weight.nbytes, dtype=torch.uint8, device=GPU))
    for index, matrix in enumerate(matrices):
        weight.fill(64 * index, matrix)
    runs = [matrix.decode().cpu().view(-1, 16 if interleaved else 64, 256) for matrix in matrices]
    want = rotate(torch.stack(runs, dim=1).flatten(0, 2))
    got = rounding.values_of(Int8Prefill(weight).expand())
    assert ((got - want).abs().amax(1) < 0.52 * want.abs().amax(1) / 127).all()


@pytest.mark.parametrize("wide", [False, True])
@pytest.mark.parametrize("shape", [(137, 288, 400), (3, 32, 64)], ids=["ragged", "one slab"])
def test_int8_products(monkeypatch, shape, wide):
    monkeypatch.setattr("capyflash.ops.int8._takes_wide_tiles", lambda *_: wide)
    assert not failures(rounding.int8_prefill(*shape))


@pytest.mark.parametrize("name", [None, "int8", "fp8", "nvfp4"])
def test_mixers_apply_factors_and_round_as_separate_passes_would(name):
    assert not failures(fusions.in_delta_net(name, (1, 3, 64)))
    assert not failures(fusions.in_attention(name, (2, 1, 256), "rk8v4"))


def test_int8_sums_do_not_depend_on_the_other_tokens():
    weight = weight_of([random_matrix(Format.Q4, 48, 128, GPU)], GPU)
    product, x = Int8Prefill(weight)(), torch.randn(140, 128).bfloat16().cuda()
    assert product(x)[-5:].equal(product(x[-5:]))


@pytest.mark.parametrize(("format", "width"), [(Format.NVFP4, 96), (Format.GGUF_Q4_0, 128)])
def test_int8_experts(format, width):
    assert not failures(experts.int8_mixture(format, 3, 1, 128, width))
