import pytest
import torch

from capyflash.ops.block_draft import Selector, select_drafts
from capyflash.ops.sampling import Draws, Rule, SamplerState, count_outputs, pick, top_candidates
from tests.ops.common import CPU, GPU, activations, batch_of, normal

RULES = [
    Rule(0.0, 1.0, 0.0, 1.5, 0.25, 1, 0),
    Rule(0.7, 0.8, 0.0, 1.5, 0.0, 20, 2**64 - 3),
    Rule(1.3, 1.0, 0.05, 0.0, -0.5, 64, 12345),
    Rule(1.0, 0.95, 0.0, 0.0, 0.0, 7, 2**40),
]
devices = pytest.mark.parametrize(
    "device", [CPU, pytest.param(GPU, marks=pytest.mark.gpu)], ids=str
)


def draws_on(device, rules, spans, tokens, vocabulary, columns):
    counts = torch.zeros(len(rules), vocabulary, dtype=torch.int32, device=device)
    state = SamplerState(torch.stack([rule.pack() for rule in rules]).to(device), counts)
    batch = batch_of(spans, tokens.shape[1], device)
    return Draws(state, batch, tokens.to(device, torch.int32, copy=True), columns)


def candidates_of(logits, draws, token_count, raw_top_k=0):
    """As two ranks with uneven shares would find them."""
    logits = logits.to(draws.tokens.device)
    ids = torch.arange(logits.shape[1], dtype=torch.int32, device=logits.device)
    cut = (logits.shape[1] // 3,)
    halves = zip(logits.tensor_split(cut, 1), ids.tensor_split(cut), strict=True)
    return torch.stack([top_candidates(*half, token_count, draws, raw_top_k) for half in halves])


@pytest.mark.gpu
@pytest.mark.parametrize("vocabulary", [248320, 90], ids=["whole", "ragged"])
def test_kernels_equal_torch(vocabulary):
    logits = normal(16, vocabulary, scale=2)  # full of ties
    favourites = logits.topk(4).indices.view(4, 16)
    logits[:, -3:] = 100
    tokens, spans = favourites[:, ::4].clone(), [(slot, 1000 * slot, 4) for slot in (2, 0, 3, 1)]
    tokens[:, 1:] = favourites[:, 4::4]
    books, hidden = normal(2, vocabulary, 64, scale=0.5), normal(2, 12, 64, scale=0.5)
    results = []
    for device in (CPU, GPU):
        draws = draws_on(device, RULES, spans, tokens, vocabulary, range(4))
        fresh = favourites[:, 1::2].int().masked_fill(torch.eye(4, 8).bool(), -1)
        count_outputs(draws.state, draws.batch, fresh.to(device))
        candidates = candidates_of(logits, draws, vocabulary - 3)
        out = torch.full((4, 4), -1, dtype=torch.int32, device=device)
        out[1, 2] = 5
        pick(candidates, draws, out)

        block = draws_on(device, RULES, spans, tokens, vocabulary, range(3))
        block.tokens[1:, 1:] = -1
        raw = candidates_of(logits[:12], block, vocabulary - 3, raw_top_k=16)
        selector = Selector(*activations(books, device), top_k=16)
        select_drafts(raw, hidden.to(device), selector, block)
        results.append([t.cpu() for t in (draws.state.counts, candidates, out, raw, block.tokens)])
    for want, got in zip(*results, strict=True):
        assert torch.equal(got, want)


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
