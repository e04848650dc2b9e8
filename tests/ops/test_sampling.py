from dataclasses import replace

import pytest
import torch

from capyflash.doctor.kernels.deviation import failures
from capyflash.doctor.kernels.samples import CPU, GPU
from capyflash.doctor.kernels.sampling import draw_alone, draws_on, tokens, trees
from capyflash.ops.rule import Rule
from capyflash.ops.sampling import Masks

devices = pytest.mark.parametrize(
    "device", [CPU, pytest.param(GPU, marks=pytest.mark.gpu)], ids=str
)
VOCABULARY = 192


@pytest.mark.gpu
@pytest.mark.parametrize("compare", [tokens, trees])
@pytest.mark.parametrize("vocabulary", [248320, 90], ids=["whole", "ragged"])
def test_kernels_equal_torch(compare, vocabulary):
    assert not failures(compare(vocabulary))


@devices
@pytest.mark.parametrize(
    ("top_k", "top_p", "min_p"), [(20, 0.9, 0.03), (100, 0.95, 0.0), (VOCABULARY, 0.97, 0.04)]
)
def test_draws_follow_the_masked_penalised_and_filtered_distribution(device, top_k, top_p, min_p):
    import transformers as hf

    torch.manual_seed(top_k)
    count = 1500 if device == CPU else 60000
    logits, bias, allowed = (
        torch.randn(1, VOCABULARY) / 2,
        torch.randn(VOCABULARY) / 4,
        torch.rand(VOCABULARY) < 0.8,
    )
    prompt, outputs = torch.arange(30), torch.tensor([40, 41, 41, 42, 42, 42, *range(50, 90)])
    counts = outputs.bincount(minlength=VOCABULARY)

    scores = hf.RepetitionPenaltyLogitsProcessor(1.5)(
        torch.cat((prompt, outputs))[None], logits + bias
    )
    scores = (scores - 0.4 * (counts > 0) - 0.2 * counts).masked_fill(~allowed, -torch.inf)
    scores = hf.TopKLogitsWarper(top_k)(None, scores) / 0.8
    scores = hf.TopPLogitsWarper(top_p)(None, hf.MinPLogitsWarper(min_p)(None, scores))
    expected = count * scores.softmax(1)[0]

    rule = Rule(0.8, top_p, min_p, 0.4, 0.2, 1.5, top_k, has_bias=True, seed=7)
    spans = [(0, position, 1) for position in range(count)]
    draws = draws_on(device, [rule], spans, torch.zeros(count, 1), VOCABULARY, range(1))
    draws.state.bias[0], draws.state.counts[0] = bias, counts
    draws.state.last_seen[0] = (counts > 0) | (torch.arange(VOCABULARY) < len(prompt))
    bits = (allowed.view(1, -1, 32) << torch.arange(32)).sum(2).int()
    masks = Masks(torch.zeros(count, dtype=torch.int32, device=device), bits.to(device))
    drawn = draw_alone(logits.repeat(count, 1), replace(draws, masks=masks), VOCABULARY)

    seen, kept = drawn.flatten().cpu().bincount(minlength=VOCABULARY), expected > 0
    assert min(top_k // 2, 64) < kept.sum() < top_k and not seen[~kept].any()
    assert device == CPU or seen[kept].all()
    chi_square = ((seen - expected)[kept].square() / expected[kept]).sum()
    assert torch.special.gammaincc((kept.sum() - 1) / 2, chi_square / 2) > 1e-3
