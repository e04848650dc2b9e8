"""Counting, ranking and drawing tokens. Both versions must give the very same ones."""

from collections.abc import Iterator

import torch
from torch import Tensor

from capyflash.doctor.kernels.deviation import Deviation, same
from capyflash.doctor.kernels.samples import CPU, GPU, Spans, activations, batch_of, normal
from capyflash.ops.block_draft import Selector, select_drafts
from capyflash.ops.sampling import Draws, Rule, SamplerState, count_outputs, pick, top_candidates

_RULES = [
    Rule(0.0, 1.0, 0.0, 1.5, 0.25, 1, 0),
    Rule(0.7, 0.8, 0.0, 1.5, 0.0, 20, 2**64 - 3),
    Rule(1.3, 1.0, 0.05, 0.0, -0.5, 64, 12345),
    Rule(1.0, 0.95, 0.0, 0.0, 0.0, 7, 2**40),
]


def draws_on(
    device: torch.device,
    rules: list[Rule],
    spans: Spans,
    tokens: Tensor,
    vocabulary: int,
    columns: range,
) -> Draws:
    counts = torch.zeros(len(rules), vocabulary, dtype=torch.int32, device=device)
    state = SamplerState(torch.stack([rule.pack() for rule in rules]).to(device), counts)
    batch = batch_of(spans, tokens.shape[1], device)
    return Draws(state, batch, tokens.to(device, torch.int32, copy=True), columns)


def candidates_of(logits: Tensor, draws: Draws, token_count: int, raw_top_k: int = 0) -> Tensor:
    """As two ranks with uneven shares would find them."""
    logits = logits.to(draws.tokens.device)
    ids = torch.arange(logits.shape[1], dtype=torch.int32, device=logits.device)
    cut = (logits.shape[1] // 3,)
    shares = zip(logits.tensor_split(cut, 1), ids.tensor_split(cut), strict=True)
    return torch.stack([top_candidates(*share, token_count, draws, raw_top_k) for share in shares])


def tokens(vocabulary: int) -> Iterator[Deviation]:
    logits = normal(16, vocabulary, scale=2)  # full of ties
    favourites = logits.topk(4).indices.view(4, 16)
    logits[:, -3:] = 100
    inputs, spans = (
        favourites[:, ::4].clone(),
        [(seq_id, 1000 * seq_id, 4) for seq_id in (2, 0, 3, 1)],
    )
    inputs[:, 1:] = favourites[:, 4::4]
    books, hidden = normal(2, vocabulary, 64, scale=0.5), normal(2, 12, 64, scale=0.5)

    def on(device: torch.device) -> dict[str, Tensor]:
        draws = draws_on(device, _RULES, spans, inputs, vocabulary, range(4))
        new_tokens = favourites[:, 1::2].int().masked_fill(torch.eye(4, 8).bool(), -1)
        count_outputs(draws.state, draws.batch, new_tokens.to(device))
        candidates = candidates_of(logits, draws, vocabulary - 3)
        picked = torch.full((4, 4), -1, dtype=torch.int32, device=device)
        picked[1, 2] = 5
        pick(candidates, draws, picked)

        block = draws_on(device, _RULES, spans, inputs, vocabulary, range(3))
        block.tokens[1:, 1:] = -1
        raw = candidates_of(logits[:12], block, vocabulary - 3, raw_top_k=16)
        before, after = activations(books, device)
        select_drafts(raw, hidden.to(device), Selector(before, after, top_k=16), block)
        return {
            "counts": draws.state.counts,
            "candidates": candidates,
            "picks": picked,
            "raw candidates": raw,
            "selected drafts": block.tokens,
        }

    got, want = on(GPU), on(CPU)
    return (same(case, got[case], want[case]) for case in want)
