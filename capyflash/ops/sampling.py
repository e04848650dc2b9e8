"""Drawing tokens from candidates, so that two ranks need not exchange whole rows of logits."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from capyflash.device.extension import native, stream
from capyflash.ops.batch import Batch, path_to
from capyflash.ops.candidates import (
    CANDIDATES,
    NO_CANDIDATE,
    NO_TOKEN,
    encode,
    merge_candidates,
    order_bits,
)
from capyflash.ops.rule import Rule
from capyflash.sizes import ceil_div

SLICE_LOGITS = 4096
SCORED_CANDIDATES = CANDIDATES - 3
"""The most candidates that leave room for `add_scores`."""


@dataclass(frozen=True)
class SamplerState:
    """Each table has a row for each `seq_id`, which may be strided. All but `bias` are int32."""

    rules: Tensor
    bias: Tensor
    """Added to each token's logit."""
    last_seen: Tensor
    """One more than each token's latest position, in the prompt or the output, or 0."""
    counts: Tensor
    """How often each token has been output, within the rule's window."""
    outputs: Tensor
    """The output token at each position, to be taken off the counts as it leaves the window."""

    @functools.cached_property
    def handle(self) -> "native.SamplerState":
        return native.SamplerState(
            rules=self.rules,
            bias=self.bias,
            last_seen=self.last_seen,
            counts=self.counts,
            outputs=self.outputs,
        )


class Masks(NamedTuple):
    """int32, on the device or in pinned memory."""

    numbers: Tensor
    """The mask of each row of logits, or -1."""
    bits: Tensor
    """`[masks, words]`: a bit for each token id, set if it is allowed."""


class Draw(NamedTuple):
    """What one row of logits is for."""

    sequence: int
    seq_id: int
    column: int
    position: int
    """Of the token to be drawn."""
    drafts: list[int]
    """Those between the anchor and that position."""
    rule: Rule


@dataclass(frozen=True)
class Draws:
    """Rows of logits: for each sequence, the `columns` of a round that they belong to."""

    state: SamplerState
    batch: Batch
    tokens: Tensor
    """int32 `[sequences, width]`; negative where a draft is not known yet."""
    columns: range
    masks: Masks | None = None

    @functools.cached_property
    def handle(self) -> "native.Draws":
        return native.Draws(
            state=self.state.handle,
            spans=self.batch.spans,
            tokens=self.tokens,
            skipped=self.batch.skipped,
            first_column=self.columns.start,
            columns=len(self.columns),
            mask_numbers=self.masks.numbers if self.masks else None,
            masks=self.masks.bits if self.masks else None,
        )

    def __iter__(self) -> Iterator[Draw]:
        """For the torch ops."""
        trees = self.batch.skipped
        for sequence, (seq_id, start, *_) in enumerate(self.batch.spans.tolist()):
            rule, tokens = Rule.unpack(self.state.rules[seq_id]), self.tokens[sequence].tolist()
            for column in self.columns:
                path = path_to(column, 0 if trees is None else int(trees[sequence, column]))
                drafts = [tokens[ancestor] for ancestor in path[1:]]
                yield Draw(sequence, seq_id, column, start + len(path), drafts, rule)


def count_outputs(state: SamplerState, batch: Batch, tokens: Tensor) -> None:
    """Enters each sequence's new outputs, which end with its anchor. Negative ids pad the rows."""
    if tokens.is_cuda:
        native.count_outputs(state=state.handle, spans=batch.spans, tokens=tokens, stream=stream())
        return
    for (seq_id, start, *_), row in zip(batch.spans.tolist(), tokens, strict=True):
        rule, outputs = Rule.unpack(state.rules[seq_id]), row[row >= 0].tolist()
        for position, token in enumerate(outputs, start + 1 - len(outputs)):
            state.outputs[seq_id, position], state.last_seen[seq_id, token] = token, position + 1
            state.counts[seq_id, token] += 1
            if position - rule.window >= rule.prompt_length:
                state.counts[seq_id, state.outputs[seq_id, position - rule.window]] -= 1


def top_candidates(
    logits: Tensor,
    ids: Tensor,
    token_count: int,
    draws: Draws,
    *,
    least: int = 1,
    raw: bool = False,
    adjusted: Tensor | None = None,
) -> Tensor:
    """int64 `[rows, CANDIDATES]`: each row's `top_k`, but at least `least`, best first, then none.

    `ids` names the token of each column of `logits`; those from `token_count` up are skipped.
    Bias, penalties and masks come first, unless `raw` asks for just the `least` best logits.
    `adjusted` receives all logits after those steps. Wide rules then get only `least` candidates.
    """
    rows, width = logits.shape
    out = logits.new_empty((rows, CANDIDATES), dtype=torch.int64)
    if logits.is_cuda:
        native.top_candidates(
            logits=logits,
            ids=ids,
            token_count=token_count,
            draws=draws.handle,
            least=least,
            raw=raw,
            adjusted=adjusted,
            slices=out.new_empty(rows, ceil_div(width, SLICE_LOGITS), CANDIDATES),
            out=out,
            stream=stream(),
        )
        return out
    out.fill_(NO_CANDIDATE)
    known = ids.clamp(max=token_count - 1)
    for row, draw in enumerate(draws):
        values = logits[row] if raw else _adjust(logits[row], known, draws.state, draw)
        allowed = ids < token_count
        if not raw and draws.masks and (number := draws.masks.numbers[row]) >= 0:
            allowed &= (draws.masks.bits[number, known // 32] >> known % 32 & 1).bool()
        values = values.masked_fill(~allowed, -torch.inf)
        if adjusted is not None:
            adjusted[row] = values
        fewest = raw or (adjusted is not None and draw.rule.is_wide)
        keep = min(least if fewest else max(least, draw.rule.top_k), CANDIDATES, width)
        keys = encode(values, known).masked_fill(values == -torch.inf, NO_CANDIDATE)
        out[row, :keep] = keys.topk(keep).values
    return out


def _adjust(values: Tensor, ids: Tensor, state: SamplerState, draw: Draw) -> Tensor:
    rule, seq_id = draw.rule, draw.seq_id
    if rule.has_bias:
        values = values + state.bias[seq_id, ids]
    if not rule.has_penalties:
        return values
    # The tables end at the anchor. The drafts join them, and push as many out of the window.
    first_draft, first_seen = draw.position - len(draw.drafts), max(0, draw.position - rule.window)
    drafts = ids.new_tensor(draw.drafts[max(0, first_seen - first_draft) :])
    first_counted = max(rule.prompt_length, first_draft - rule.window)
    expired = state.outputs[seq_id, first_counted : min(first_seen, first_draft)]
    drafted = (ids[:, None] == drafts).sum(1)
    counts = state.counts[seq_id, ids] + drafted - (ids[:, None] == expired).sum(1)
    seen, penalty = (
        (state.last_seen[seq_id, ids] > first_seen) | (drafted > 0),
        rule.repetition_penalty,
    )
    values = values.where(~seen, torch.where(values > 0, values / penalty, values * penalty))
    return values - (rule.presence_penalty * (counts > 0) + rule.frequency_penalty * counts)


def pick(candidates: Tensor, draws: Draws, out: Tensor) -> None:
    """Draws from all ranks' candidates, `[ranks, rows, CANDIDATES]`.

    Fills the negative entries of `out`, int32 `[sequences, columns]`, and leaves the others.
    """
    if candidates.is_cuda:
        native.pick(candidates=candidates, draws=draws.handle, out=out, stream=stream())
        return
    for row, draw in enumerate(draws):
        entry = (draw.sequence, draw.column - draws.columns.start)
        if out[entry] < 0:
            out[entry] = draw.rule.draw(*merge_candidates(candidates[:, row]), draw.position)


def add_scores(
    logits: Tensor, ids: Tensor, token_count: int, first_id: int, tokens: Tensor, candidates: Tensor
) -> None:
    """Ends each row of raw candidates with three more logits, as `read_scores` needs them.

    They are the row's log-sum-exp and the logits of its two `tokens`, int32 `[2, rows]`, or -inf
    for a token that another rank has. The `ids` must run on from `first_id`.
    """
    if logits.is_cuda:
        native.add_scores(
            logits=logits,
            ids=ids,
            token_count=token_count,
            first_id=first_id,
            tokens=tokens,
            candidates=candidates,
            stream=stream(),
        )
        return
    own = logits.masked_fill(ids >= token_count, -torch.inf)
    named = (own.masked_fill(ids != row[:, None], -torch.inf).amax(1) for row in tokens)
    candidates[:, SCORED_CANDIDATES:] = encode(torch.stack((own.logsumexp(1), *named), 1), 0)


def read_scores(scores: np.ndarray, top: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Log-probabilities from all ranks' `[ranks, rows, CANDIDATES]`, on the host.

    They are those of the two named tokens, `[rows, 2]`, and then the `top` best with their ids.
    This comes between two rounds, where torch's overhead would show.
    """

    def logits_of(candidates: np.ndarray) -> np.ndarray:
        return order_bits((candidates >> 32).astype(np.int32)).view(np.float32)

    extras = logits_of(scores[..., SCORED_CANDIDATES:])
    total = np.logaddexp.reduce(extras[..., :1])
    best = np.sort(np.concatenate(scores[..., :top], axis=1))[:, ::-1][:, :top]
    return extras[..., 1:].max(0) - total, logits_of(best) - total, NO_TOKEN - (best & NO_TOKEN)
