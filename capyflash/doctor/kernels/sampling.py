"""Counting, ranking and drawing tokens, and growing drafts. Both versions must choose the same."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from capyflash.doctor.kernels.deviation import Deviation, near, same
from capyflash.doctor.kernels.samples import CPU, GPU, Spans, activations, batch_of, normal
from capyflash.ops.draft_tree import Offers, Selector, grow_tree, score_lattice
from capyflash.ops.rule import Rule
from capyflash.ops.sampling import (
    Draws,
    Masks,
    SamplerState,
    add_scores,
    count_outputs,
    pick,
    read_scores,
    top_candidates,
)
from capyflash.ops.wide_sampling import draw_wide
from capyflash.sizes import ceil_div

_RULES = [
    Rule(0.0, presence_penalty=1.5, frequency_penalty=0.25, has_bias=True),
    Rule(0.7, 0.8, 0.0, 1.5, 0.3, 1.2, top_k=20, window=5, prompt_length=3, seed=2**64 - 3),
    Rule(1.3, 1.0, 0.05, 0.0, -0.5, top_k=64, seed=12345),
    Rule(1.0, 0.95, repetition_penalty=0.8, top_k=80, seed=2**40),
]
_MOST_POSITIONS = 64


def draws_on(
    device: torch.device,
    rules: list[Rule],
    spans: Spans,
    tokens: Tensor,
    vocabulary: int,
    columns: range,
) -> Draws:
    packed = torch.stack([rule.pack() for rule in rules]).to(device)
    last_seen, counts = packed.new_zeros(2, len(rules), vocabulary)
    outputs = packed.new_zeros(len(rules), _MOST_POSITIONS)
    state = SamplerState(packed, counts.float(), last_seen, counts, outputs)
    batch = batch_of(spans, tokens.shape[1], device)
    return Draws(state, batch, tokens.to(device, torch.int32, copy=True), columns)


def candidates_of(logits: Tensor, draws: Draws, token_count: int, least: int = 1) -> Tensor:
    """As two ranks with uneven shares would find them."""
    logits = logits.to(draws.tokens.device)
    ids = torch.arange(logits.shape[1], dtype=torch.int32, device=logits.device)
    cut = (logits.shape[1] // 3,)
    shares = zip(logits.tensor_split(cut, 1), ids.tensor_split(cut), strict=True)
    return torch.stack(
        [top_candidates(*share, token_count, draws, least=least) for share in shares]
    )


def draw_alone(logits: Tensor, draws: Draws, token_count: int) -> Tensor:
    """As one rank draws, whatever the rules."""
    logits = logits.to(draws.tokens.device)
    ids = torch.arange(logits.shape[1], dtype=torch.int32, device=logits.device)
    adjusted, out = torch.empty_like(logits), torch.full_like(draws.tokens, -1)
    candidates = top_candidates(logits, ids, token_count, draws, adjusted=adjusted)[None]
    pick(candidates, draws, out)
    draw_wide(
        adjusted,
        ids,
        draws,
        candidates,
        by_count=True,
        by_mass=True,
        gather=lambda x: x[None],
        out=out,
    )
    return out


def tokens(vocabulary: int) -> Iterator[Deviation]:
    logits, bias = normal(16, vocabulary, scale=2), normal(vocabulary)  # full of ties
    favourites = logits.topk(4).indices.view(4, 16)
    logits[:, -3:] = 100
    inputs, spans = favourites[:, ::4], [(seq_id, 10 + seq_id, 4) for seq_id in (2, 0, 3, 1)]
    new_tokens = favourites[:, 1::2].int().masked_fill(torch.ones(4, 8).triu(5).bool(), -1)
    skipped = torch.tensor([[0, 0, 0, 0], [0, 0, 2, 2], [0, 0, 0, 4], [0, 0, 2, 4]]).int()
    bits = torch.randint(-(2**31), 2**31, (3, ceil_div(vocabulary, 32)), dtype=torch.int32)
    bits[2] = 0
    numbers = torch.tensor([-1, 0, 1, 2] * 4).int()
    count, scores = vocabulary - 3, []

    def on(device: torch.device) -> dict[str, Tensor]:
        draws = draws_on(device, _RULES, spans, inputs, vocabulary, range(4))
        batch = replace(draws.batch, skipped=skipped.to(device))
        draws = replace(draws, batch=batch, masks=Masks(numbers.to(device), bits.to(device)))
        draws.state.bias[0] = bias
        count_outputs(draws.state, draws.batch, new_tokens.to(device))
        candidates = candidates_of(logits, draws, count)
        picked = torch.full((4, 4), -1, dtype=torch.int32, device=device)
        picked[1, 2] = 5
        pick(candidates, draws, picked)

        own, ids = logits.to(device), torch.arange(vocabulary, dtype=torch.int32, device=device)
        raw = top_candidates(own, ids, count, draws, least=5, raw=True)
        add_scores(own, ids, count, 0, (favourites[:2] % count).int().to(device), raw)
        named, best, best_ids = map(torch.from_numpy, read_scores(raw[None].cpu().numpy(), 5))
        scores.append(torch.cat((named, best), dim=1))
        return {
            "counts": draws.state.counts,
            "last positions": draws.state.last_seen,
            "candidates": candidates,
            "picks": picked,
            "wide picks": draw_alone(logits, draws, count),
            "raw candidates": best_ids,
        }

    got, want = on(GPU), on(CPU)
    yield from (same(case, got[case], want[case]) for case in want)
    yield near("log-probabilities", scores[0], scores[1], 1e-5)


def trees(vocabulary: int) -> Iterator[Deviation]:
    depth, spans = 3, [(2, 5, 16), (0, 9, 4), (3, 1, 9), (1, 7, 3)]
    logits = torch.randn(4 * depth, vocabulary) * 3
    books, hidden = normal(2, vocabulary, 72, scale=0.4), normal(2, 4 * depth, 72, scale=0.4)
    inputs = torch.full((4, 16), -1)
    inputs[:, 0] = torch.arange(4)
    # The first offer is a runner-up of the drafter's. The others run on past the lattice.
    offered = torch.randint(vocabulary, (4, 7)).int()
    offered[:, 1], offered[:, 6] = logits[::depth].topk(2).indices[:, 1], -1
    offers = (offered, torch.tensor([[0, 0, 1, 2, 3, 0, 0]] * 4).int(), 0.9 + torch.rand(4, 7) / 11)

    for branches, pairs in ((True, True), (True, False), (False, True)):
        results = []
        for device in (GPU, CPU):
            rows = spans if branches else [(seq_id, start, depth + 1) for seq_id, start, _ in spans]
            draws = draws_on(device, _RULES, rows, inputs, vocabulary, range(depth))
            selector = Selector(hidden.to(device), *activations(books, device)) if pairs else None
            candidates = candidates_of(logits, draws, vocabulary, least=16)
            lattice = score_lattice(candidates, 16, selector, vocabulary, draws)
            skipped = torch.zeros_like(draws.tokens)
            depths = torch.tensor([depth, depth, depth, 0], dtype=torch.int32, device=device)
            own = Offers(*(table.to(device) for table in offers))
            grow_tree(
                lattice, depths, own, branches, replace(draws.batch, skipped=skipped), draws.tokens
            )
            results.append((lattice.chances[:, :, :16, :16], torch.stack((draws.tokens, skipped))))
        (chances, tree), (their_chances, their_tree) = results
        case = f"{'tree' if branches else 'chain'}{' with pairs' * pairs}"
        yield near(f"chances of a {case}", chances, their_chances, 1e-4)
        yield same(case, tree, their_tree)
