"""Drawing tokens from candidates, so that two ranks need not exchange whole rows of logits.

A draw is the largest of `logit / temperature + noise` among the tokens that the filters keep.
The Gumbel noise is a hash of seed, position and token id: both ranks draw the same token, a
drafter can share the target's noise, and how rounds are cut cannot matter.
"""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from capyflash.device.extension import native, stream
from capyflash.ops.batch import Batch
from capyflash.sizes import ceil_div

CANDIDATES = 64
SLICE_LOGITS = 4096
RULE_FLOATS = 8
_ID_MASK = 0x7FFFFFFF
NO_CANDIDATE = -(2**63)


@dataclass(frozen=True)
class Rule:
    """One sequence's settings; `pack` gives the floats that `csrc/sampling/draw.cuh` reads."""

    temperature: float
    top_p: float
    min_p: float
    presence_penalty: float
    frequency_penalty: float
    top_k: int
    seed: int

    def pack(self) -> Tensor:
        reals = (self.temperature, self.top_p, self.min_p)
        penalties = (self.presence_penalty, self.frequency_penalty)
        floats = torch.tensor((*reals, *penalties, self.top_k), dtype=torch.float32)
        return torch.cat((floats, torch.tensor([_signed(self.seed)]).view(torch.float32)))

    @staticmethod
    def unpack(floats: Tensor) -> "Rule":
        temperature, top_p, min_p, presence, frequency, top_k = floats[:6].tolist()
        seed = int(floats[6:].view(torch.int64))
        return Rule(temperature, top_p, min_p, presence, frequency, int(top_k), seed)

    def penalise(self, logits: Tensor, counts: Tensor) -> Tensor:
        return logits - (self.presence_penalty * (counts > 0) + self.frequency_penalty * counts)

    def draw(self, logits: Tensor, ids: Tensor, position: int) -> int:
        """Chooses among penalised logits that are sorted, best first."""
        if self.temperature == 0:
            return int(ids[0])
        scaled = (logits[: self.top_k] - logits[0]) / self.temperature
        weights = scaled.exp().double()
        weights = weights * (weights >= self.min_p)
        kept = weights > 0
        if self.top_p < 1:
            kept &= weights.cumsum(0) - weights < self.top_p * weights.sum()
            kept[0] = True
        noisy = scaled + self.noise(ids[: self.top_k], position)
        return int(ids[noisy.masked_fill(~kept, -torch.inf).argmax()])

    def noise(self, ids: Tensor, position: int) -> Tensor:
        key = _mix(_mix(ids.new_tensor([_signed(self.seed)], dtype=torch.int64)) + position)
        bits = _shift_right(_mix(key + ids), 41)
        return -(-((bits + 0.5) / 2**23).log()).log()


@dataclass(frozen=True)
class SamplerState:
    """The sequence axis may be strided."""

    rules: Tensor
    """float32 `[seq_ids, RULE_FLOATS]`."""
    counts: Tensor
    """int32 `[seq_ids, vocabulary]`: how often each token has been output."""


@dataclass(frozen=True)
class Draws:
    """Rows of logits: for each sequence, the `columns` of a round that they belong to.

    Column `c` predicts position `start + c + 1`, having seen the drafts `tokens[:, 1 : c + 1]`.
    """

    state: SamplerState
    batch: Batch
    tokens: Tensor
    """int32 `[sequences, width]`; negative where a draft is not known yet."""
    columns: range

    @functools.cached_property
    def handle(self) -> "native.Draws":
        return native.Draws(
            rules=self.state.rules,
            counts=self.state.counts,
            spans=self.batch.spans,
            tokens=self.tokens,
            first_column=self.columns.start,
            columns=len(self.columns),
        )

    def each(self) -> list[tuple[int, int, int, int]]:
        """Index in the batch, `seq_id`, column and predicted position of each row."""
        return [
            (sequence, seq_id, column, start + column + 1)
            for sequence, (seq_id, start, *_) in enumerate(self.batch.spans.tolist())
            for column in self.columns
        ]


def count_outputs(state: SamplerState, batch: Batch, tokens: Tensor) -> None:
    """Adds each sequence's row of `tokens` to its counts; negative ids are padding."""
    if tokens.is_cuda:
        native.count_outputs(counts=state.counts, spans=batch.spans, tokens=tokens, stream=stream())
        return
    for seq_id, row in zip(batch.spans[:, 0].tolist(), tokens, strict=True):
        state.counts[seq_id].index_add_(0, row.clamp(min=0), (row >= 0).int())


def top_candidates(
    logits: Tensor, ids: Tensor, token_count: int, draws: Draws, raw_top_k: int = 0
) -> Tensor:
    """int64 `[rows, CANDIDATES]`: each row's `top_k` after penalties, best first, then none.

    `ids` names the token of each column of `logits`; those from `token_count` up are skipped.
    With `raw_top_k`, that many are kept and nothing is penalised. Ties go to the lower id.
    """
    rows, width = logits.shape
    out = logits.new_empty((rows, CANDIDATES), dtype=torch.int64)
    if logits.is_cuda:
        slices = out.new_empty(rows, ceil_div(width, SLICE_LOGITS), CANDIDATES)
        native.top_candidates(
            logits=logits,
            ids=ids,
            token_count=token_count,
            draws=draws.handle,
            raw_top_k=raw_top_k,
            slices=slices,
            out=out,
            stream=stream(),
        )
        return out
    out.fill_(NO_CANDIDATE)
    for row, (sequence, seq_id, column, _) in enumerate(draws.each()):
        rule, values = Rule.unpack(draws.state.rules[seq_id]), logits[row]
        if not raw_top_k and (rule.presence_penalty or rule.frequency_penalty):
            drafts = draws.tokens[sequence, 1 : column + 1]
            counts = draws.state.counts[seq_id, ids] + (ids[:, None] == drafts).sum(1)
            values = rule.penalise(values, counts)
        keys = _encode(values, ids).masked_fill(ids >= token_count, NO_CANDIDATE)
        keep = min(raw_top_k or rule.top_k, width)
        out[row, :keep] = keys.topk(keep).values
    return out


def pick(candidates: Tensor, draws: Draws, out: Tensor) -> None:
    """Draws from all ranks' candidates, `[ranks, rows, CANDIDATES]`.

    Fills the negative entries of `out`, int32 `[sequences, columns]`, and leaves the others.
    """
    if candidates.is_cuda:
        native.pick(candidates=candidates, draws=draws.handle, out=out, stream=stream())
        return
    for row, (sequence, seq_id, column, position) in enumerate(draws.each()):
        entry = (sequence, column - draws.columns.start)
        if out[entry] < 0:
            rule = Rule.unpack(draws.state.rules[seq_id])
            out[entry] = rule.draw(*merge_candidates(candidates[:, row]), position)


def best_tokens(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The best logits of a whole row and their ids, in the order that candidates have."""
    keys = _encode(logits, torch.arange(len(logits), device=logits.device))
    return _decode(keys.topk(min(count, len(keys))).values)


def merge_candidates(candidates: Tensor) -> tuple[Tensor, Tensor]:
    """The logits and ids in any number of lists, best first."""
    return _decode(candidates[candidates != NO_CANDIDATE].sort(descending=True).values)


def _decode(keys: Tensor) -> tuple[Tensor, Tensor]:
    return _order_bits((keys >> 32).int()).view(torch.float32), _ID_MASK - (keys & _ID_MASK)


def _encode(logits: Tensor, ids: Tensor) -> Tensor:
    """Integers that sort as the logits do. Bit 31 stays clear for the mailbox's flag."""
    return _order_bits(logits.view(torch.int32)).long() << 32 | _ID_MASK - ids


def _order_bits(bits: Tensor) -> Tensor:
    return bits ^ (bits >> 31 & _ID_MASK)


def _signed(value: int) -> int:
    return (value + 2**63) % 2**64 - 2**63


def _shift_right(x: Tensor, bits: int) -> Tensor:
    return x >> bits & (1 << 64 - bits) - 1


def _mix(x: Tensor) -> Tensor:
    """SplitMix64."""
    x = x + _signed(0x9E3779B97F4A7C15)
    x = (x ^ _shift_right(x, 30)) * _signed(0xBF58476D1CE4E5B9)
    x = (x ^ _shift_right(x, 27)) * _signed(0x94D049BB133111EB)
    return x ^ _shift_right(x, 31)
