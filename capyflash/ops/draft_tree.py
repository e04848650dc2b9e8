"""From a drafter's candidates to the drafts that a round verifies.

The lattice gives each candidate's chance of being the target's draw, given the candidate before
it. A tree takes the likeliest paths through the lattice and through what the host offers. Drafts
never change the text, so the chances need only be good guesses.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from capyflash.device.extension import native, stream
from capyflash.ops.batch import Batch
from capyflash.ops.candidates import merge_candidates
from capyflash.ops.sampling import Draw, Draws

LATTICE_WIDTH = 32
_STRANGER = LATTICE_WIDTH
"""The lattice's row for a previous token that is none of its candidates."""

# These are in `csrc/sampling/tree.cu` too.
_SPREAD = 0.6
"""How far, in nats, the target's logits tend to lie from a drafter's."""
_FILTERED_OUT = 2.0
"""The handicap, in nats, of a candidate that `top_k`, `top_p` or `min_p` would probably drop."""
_COVERAGE = 0.97
"""The chance that the target's draw is among the candidates."""
_DETOUR = 0.5
"""What is left of a candidate's chance after a token that the drafter did not expect."""
_OFFER_BOOST, _OFFER_FLOOR = 0.3, 0.03
"""An offer adds its odds, times the floor plus the boost times the drafter's chance."""


class Selector(NamedTuple):
    """DFlash2's score of a pair: `Σ predecessor[previous] * hidden * successor[candidate]`."""

    hidden: Tensor
    """Parts of `[rows, rank]`."""
    predecessor: Tensor
    successor: Tensor


@dataclass(frozen=True)
class Lattice:
    tokens: Tensor
    """int32 `[sequences, depth, LATTICE_WIDTH]`, padded with -1."""
    chances: Tensor
    """`[sequences, depth, previous candidate or _STRANGER, candidate]`."""

    @functools.cached_property
    def handle(self) -> "native.Lattice":
        return native.Lattice(tokens=self.tokens, chances=self.chances)


class Offers(NamedTuple):
    """The host's own tree, `[sequences, columns]`. Column 0 is the anchor; negative tokens pad."""

    tokens: Tensor
    parents: Tensor
    chances: Tensor
    """Given the parent, and under 1."""


def score_lattice(
    candidates: Tensor, width: int, selector: Selector | None, token_count: int, draws: Draws
) -> Lattice:
    """Takes the best `width` of `[ranks, rows, CANDIDATES]`, which has a row for each depth.

    `draws.tokens` holds the anchors, and any drafts that the drafter was fed on its way.
    """
    shape = (draws.batch.sequences, len(draws.columns))
    out = Lattice(
        candidates.new_empty((*shape, LATTICE_WIDTH), dtype=torch.int32),
        candidates.new_empty((*shape, LATTICE_WIDTH + 1, LATTICE_WIDTH), dtype=torch.float32),
    )
    if candidates.is_cuda:
        native.score_lattice(
            candidates=candidates,
            width=width,
            hidden=selector.hidden if selector else None,
            predecessor=selector.predecessor if selector else None,
            successor=selector.successor if selector else None,
            token_count=token_count,
            draws=draws.handle,
            out=out.handle,
            stream=stream(),
        )
        return out
    out.tokens.fill_(-1)
    out.chances.zero_()
    for row, draw in enumerate(draws):
        logits, ids = (t[:width] for t in merge_candidates(candidates[:, row]))
        if not len(ids):
            continue
        fed = draws.tokens[draw.sequence, draw.column]
        previous = torch.full((LATTICE_WIDTH + 1,), -1 if draw.column else int(fed))
        if draw.column:
            previous[:_STRANGER] = out.tokens[draw.sequence, draw.column - 1]
        scores, expected = logits.expand(len(previous), -1), previous >= 0
        if selector:
            context = selector.predecessor[previous] * selector.hidden[:, row].sum(0)
            scores = scores + expected[:, None] * (context @ selector.successor[ids].T)
        elif fed >= 0:
            expected = previous == fed
        chances = _chances(scores, ids, draw) * torch.where(expected, 1, _DETOUR)[:, None]
        out.tokens[draw.sequence, draw.column, : len(ids)] = ids
        out.chances[draw.sequence, draw.column, :, : len(ids)] = chances
    return out


def _chances(scores: Tensor, ids: Tensor, draw: Draw) -> Tensor:
    """The target will add the same noise, which tells which of the runners-up matter."""
    rule = draw.rule
    if rule.temperature:
        weights = ((scores - scores.amax(1, keepdim=True)) / rule.temperature).exp()
        above = weights[:, None, :] > weights[:, :, None]
        ranks, mass_above = above.sum(2), (above * weights[:, None, :]).sum(2)
        kept = (ranks < rule.top_k) & (weights >= rule.min_p)
        if rule.top_p < 1:
            kept &= (ranks == 0) | (mass_above < rule.top_p * weights.sum(1, keepdim=True))
        scores = scores + rule.temperature * rule.noise(ids, draw.position) - ~kept * _FILTERED_OUT
    return _COVERAGE * (scores / _SPREAD).softmax(1)


def grow_tree(
    lattice: Lattice, depths: Tensor, offers: Offers, branches: bool, batch: Batch, tokens: Tensor
) -> None:
    """Fills each span's columns of `tokens` and `batch.skipped`, unless its depth is 0.

    It takes `depths` levels of the lattice, though offers may go deeper. Without `branches` it
    makes a chain and ignores the offers. Columns are depth first, with the likeliest child last.
    """
    assert batch.skipped is not None
    if tokens.is_cuda:
        native.grow_tree(
            lattice=lattice.handle,
            depths=depths,
            offered_tokens=offers.tokens,
            offered_parents=offers.parents,
            offered_chances=offers.chances,
            branches=branches,
            spans=batch.spans,
            tokens=tokens,
            skipped=batch.skipped,
            stream=stream(),
        )
        return
    for sequence, (depth, count) in enumerate(zip(depths, batch.spans[:, 2], strict=True)):
        if not depth:
            continue
        own = [*zip(*(table[sequence].tolist() for table in offers), strict=True)] * branches
        levels = (lattice.tokens[sequence, :depth], lattice.chances[sequence, :depth])
        nodes = [_Node(1.0, -1, -1, 0, _STRANGER, 0)]
        frontier: list[_Node] = []
        while len(nodes) < count:
            frontier = frontier * branches + _children(nodes, *levels, own)
            nothing = _Node(0.0, 0, -1, 1, _STRANGER, -1)
            nodes.append(max(frontier, key=lambda node: node.chance, default=nothing))
            frontier = [node for node in frontier if node is not nodes[-1]]
        for column, (index, skipped) in enumerate(depth_first([node.parent for node in nodes])):
            if column:
                tokens[sequence, column] = nodes[index].token
                batch.skipped[sequence, column] = skipped


def depth_first(parents: list[int]) -> list[tuple[int, int]]:
    """Each column's node and its entry of `Batch.skipped`. The nodes come likeliest first."""
    children: list[list[int]] = [[] for _ in parents]
    for node, parent in enumerate(parents[1:], 1):
        children[parent].append(node)
    columns: list[tuple[int, int]] = []
    stack = [(0, 0)]
    while stack:
        node, ancestors = stack.pop()
        own = 1 << len(columns)
        columns.append((node, ~ancestors & own - 1))
        stack += [(child, ancestors | own) for child in children[node]]
    return columns


class _Node(NamedTuple):
    chance: float
    """Of the whole path."""
    parent: int
    token: int
    depth: int
    candidate: int
    offer: int


def _children(
    nodes: list[_Node], tokens: Tensor, chances: Tensor, offers: list[tuple[int, int, float]]
) -> list[_Node]:
    """Those of the latest node."""
    node, choices = nodes[-1], {}
    if inside := node.depth < len(tokens):
        pairs = zip(
            tokens[node.depth].tolist(), chances[node.depth, node.candidate].tolist(), strict=True
        )
        choices = {token: (chance, i, -1) for i, (token, chance) in enumerate(pairs) if token >= 0}
    total = 1.0
    for offer, (token, parent, chance) in enumerate(offers):
        if offer and token >= 0 and parent == node.offer:
            weight, candidate, _ = choices.get(token, (0.0, _STRANGER, -1))
            extra = (_OFFER_BOOST * weight + _OFFER_FLOOR if inside else 1) * chance / (1 - chance)
            choices[token], total = (weight + extra, candidate, offer), total + extra
    return [
        _Node(node.chance * weight / total, len(nodes) - 1, token, node.depth + 1, candidate, offer)
        for token, (weight, candidate, offer) in choices.items()
    ]
