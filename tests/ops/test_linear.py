import pytest
import torch
import torch.nn.functional as F

from capyflash.ops.linear import (
    count_parts,
    embed,
    fp8_products_work,
    linear,
    linear_logits,
    linear_parts,
    linear_swiglu,
)
from capyflash.ops.matrix import PLAIN_FORMATS, Format
from capyflash.ops.native import kernels, stream
from capyflash.ops.weight import expanded
from tests.ops.common import GPU, error, random_matrix, weight_of

gpu = pytest.mark.gpu
formats = pytest.mark.parametrize("format", PLAIN_FORMATS, ids=lambda format: format.name)
WHOLE = [(34816, 5120), (5120, 17408), (16384, 5120), (14336, 5120), (5120, 6144)]
HALF = [(17408, 5120), (5120, 8704), (8192, 5120), (7168, 5120), (5120, 3072)]
RAGGED = [(7, 16), (96, 576), (250, 208), (192, 4304)]


def inputs(tokens, width):
    return torch.randn(tokens, width, device=GPU).bfloat16()


@gpu
@formats
@pytest.mark.parametrize("shapes", [WHOLE, HALF, RAGGED], ids=["whole", "half", "ragged"])
def test_products(format, shapes):
    for rows, columns in shapes:
        columns += columns % 32 * (format is Format.Q4_ZEROS)
        matrix = random_matrix(format, rows, columns, GPU)
        weight, values = weight_of([matrix], GPU), matrix.decode()
        x = inputs(75, columns)
        want = x.double() @ values.double().T
        alone = linear_logits(x[:1], weight), linear_parts(x[:1], weight)
        for tokens in (1, 5, 8, 13, 32, 75):
            logits, parts = linear_logits(x[:tokens], weight), linear_parts(x[:tokens], weight)
            assert error(logits, want[:tokens]) < 2e-5
            assert error(parts.sum(0), want[:tokens]) < 2e-5
            assert error(linear(x[:tokens], weight), want[:tokens]) < 4e-3
            assert torch.equal(logits[:1], alone[0]) and torch.equal(parts[:, :1], alone[1])
        assert torch.equal(linear_logits(x[70:71], weight), logits[70:71])
        assert torch.allclose(weight.expand().float(), values, rtol=2**-8 + 1e-6, atol=0)


@gpu
@formats
def test_ragged_swiglu_and_embedding(format):
    matrix = random_matrix(format, 352, 608, GPU)
    weight, values = weight_of([matrix], GPU), matrix.decode()
    for tokens in (3, 20, 200):
        x = inputs(tokens, 608) / 16
        gate, up = (x.float() @ values.T).view(tokens, -1, 2, 16).unbind(2)
        with expanded((weight,), tokens):
            assert error(linear_swiglu(x, weight), (F.silu(gate) * up).flatten(1)) < 1e-2

    tokens = torch.arange(-1, 479, dtype=torch.int32, device=GPU).view(4, 120)[:, :117]
    rows = F.pad(weight.expand(), (0, 0, 101, 100))[tokens.flatten() + 1]
    assert torch.equal(embed(tokens, weight, first_id=100)[0], rows)


@gpu
@pytest.mark.parametrize("format", [Format.FP8, Format.NVFP4, Format.Q5], ids=lambda f: f.name)
def test_ragged_fp8_prefill_equals_its_emulation(format):
    def rounded(values, scales):
        return (values / scales).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scales

    assert fp8_products_work(GPU)
    matrix, x = random_matrix(format, 352, 2320, GPU), inputs(201, 2320)
    weight, values = weight_of([matrix], GPU), matrix.decode()
    weight.expand_to_fp8()
    with expanded((weight,), len(x)):
        got, held = linear(x, weight), weight.dense.float() * weight.fp8_scales[:, None]
    assert error(held, values) < (1e-6 if format is Format.FP8 else 0.03)
    assert (
        error(got, rounded(x.float(), x.float().abs().amax(1, keepdim=True) / 448) @ held.T) < 0.01
    )


@gpu
def test_ragged_mixed_formats_in_one_launch():
    runs = ((Format.Q4, 96), (Format.DENSE, 32), (Format.NVFP4, 64), (Format.Q5, 41))
    matrices = [random_matrix(format, rows, 1088, GPU) for format, rows in runs]
    weight, values = weight_of(matrices, GPU), torch.cat([m.decode() for m in matrices])
    assert error(weight.expand(), values) < 4e-3
    for tokens in (2, 16, 40):
        x = inputs(tokens, 1200)[:, 64:1152]
        assert error(linear_logits(x, weight), x.double() @ values.double().T) < 2e-5


@gpu
def test_launches_stay_within_the_shared_memory_of_sm_120():
    data, sink = torch.zeros(64, dtype=torch.uint8, device=GPU), torch.zeros(1, device=GPU).int()
    kernels().read_all(data, 64, sink, 1, 101376, stream())
    with pytest.raises(ValueError, match="101377 bytes of shared memory"):
        kernels().read_all(data, 64, sink, 1, 101377, stream())


@pytest.mark.parametrize("sms", [36, 70, 84, 132, 170])
def test_narrow_matrices_are_cut_to_fill_any_card(sms):
    for rows, columns in ((5120, 17408), (5120, 8704), (5120, 3072)):
        assert rows // 32 * count_parts(rows // 32, columns, sms) >= 2 * sms
