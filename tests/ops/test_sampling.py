import pytest
import torch

from capyflash.doctor.kernels.deviation import failures
from capyflash.doctor.kernels.samples import CPU, GPU
from capyflash.doctor.kernels.sampling import candidates_of, draws_on, tokens
from capyflash.ops.sampling import Rule, pick

devices = pytest.mark.parametrize(
    "device", [CPU, pytest.param(GPU, marks=pytest.mark.gpu)], ids=str
)


@pytest.mark.gpu
@pytest.mark.parametrize("vocabulary", [248320, 90], ids=["whole", "ragged"])
def test_kernels_equal_torch(vocabulary):
    assert not failures(tokens(vocabulary))


@devices
def test_draws_follow_the_filtered_distribution(device):
    from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

    count, logits = 3000 if device == CPU else 60000, torch.randn(1, 40)
    scores = TopKLogitsWarper(20)(None, logits) / 0.8
    expected = (
        count * TopPLogitsWarper(0.9)(None, MinPLogitsWarper(0.03)(None, scores)).softmax(1)[0]
    )

    spans = [(0, position, 1) for position in range(count)]
    rule = Rule(0.8, 0.9, 0.03, 0.0, 0.0, 20, 7)
    draws = draws_on(device, [rule], spans, torch.zeros(count, 1), 40, range(1))
    out = torch.full_like(draws.tokens, -1)
    pick(candidates_of(logits.repeat(count, 1), draws, 40), draws, out)
    seen, kept = out.flatten().cpu().bincount(minlength=40), expected > 0
    assert 8 < kept.sum() < 20 and not seen[~kept].any()
    chi_square = ((seen - expected)[kept].square() / expected[kept]).sum()
    assert torch.special.gammaincc((kept.sum() - 1) / 2, chi_square / 2) > 1e-3
