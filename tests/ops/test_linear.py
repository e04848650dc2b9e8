import pytest
import torch

from capyflash.device.extension import kernels, stream
from capyflash.doctor.kernels.deviation import error, failures
from capyflash.doctor.kernels.linear import products, swiglu_and_embedding
from capyflash.doctor.kernels.samples import GPU, random_matrix, weight_of
from capyflash.formats.matrix import PLAIN_FORMATS, Format
from capyflash.ops.linear import (
    count_parts,
    linear_logits,
)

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
        assert not failures(products(format, rows, columns))


@gpu
@formats
@pytest.mark.parametrize("rows", [352, 384])
def test_ragged_swiglu_and_embedding(format, rows):
    assert not failures(swiglu_and_embedding(format, rows, 608))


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
    kernels().read_all(data, sink, 1, 101376, stream())
    with pytest.raises(ValueError, match="101377 bytes of shared memory"):
        kernels().read_all(data, sink, 1, 101377, stream())


@pytest.mark.parametrize("sms", [36, 70, 84, 132, 170])
def test_narrow_matrices_are_cut_to_fill_any_card(sms):
    for rows, columns in ((5120, 17408), (5120, 8704), (5120, 3072)):
        assert rows // 32 * count_parts(rows // 32, columns, sms) >= 2 * sms
