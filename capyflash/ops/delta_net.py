"""Gated DeltaNet: convolution, delta rule and gated norm, between the two projections."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from capyflash.device.extension import activation_dtype, native, sm_count, stream
from capyflash.ops.batch import Batch, Span, kept_columns
from capyflash.ops.norm import Norm
from capyflash.ops.rounded import Activations, Factors, Rounding, handle_of, room_to_round
from capyflash.ops.tiles import is_tiled, new_activations

HEAD_DIM = 128
TAPS = 4
BLOCK_TOKENS = 32

_UPDATE_FLOATS = 2 * HEAD_DIM + 4


def record_floats(device: torch.device) -> int:
    """One token's record of one head: its key, delta and decay, three floats of the kernels' own,
    and q, k and v as the convolution got them."""
    return _UPDATE_FLOATS + 3 * HEAD_DIM * activation_dtype(device).itemsize // 4


class Block(NamedTuple):
    """Up to `BLOCK_TOKENS` tokens of a prefill, which the recurrence takes at once."""

    span: int
    row: int
    offset: int
    """Of its first token, within the span."""
    count: int  # type: ignore[assignment]
    snapshot: int
    """The row of the states that gets a copy of the state after it, or -1."""


BLOCK_INTS = len(Block._fields)


def delta_blocks(spans: Sequence[Span], cuts: Sequence[Mapping[int, int]]) -> list[Block]:
    """A span's cuts map positions at which blocks must end to their `snapshot`."""
    blocks, row = [], 0
    for index, (span, snapshots) in enumerate(zip(spans, cuts, strict=True)):
        inside = sorted(at - span.start for at in snapshots if 0 < at - span.start < span.count)
        for first, stop in itertools.pairwise((0, *inside, span.count)):
            for offset in range(first, stop, BLOCK_TOKENS):
                count = min(BLOCK_TOKENS, stop - offset)
                snapshot = snapshots.get(span.start + offset + count, -1)
                blocks.append(Block(index, row + offset, offset, count, snapshot))
        row += span.count
    return blocks


@dataclass(frozen=True)
class DeltaRule:
    """A layer's small parameters, float32 but for `gates`."""

    key_heads: int
    value_heads: int
    gates: Tensor
    """Activation dtype `[2 * value_heads, hidden]`: the rows of a, then those of b."""
    convolution: Tensor
    """`[TAPS, channels]`; the last tap meets the newest token."""
    decay_rate: Tensor
    """`-exp(A_log)`."""
    dt_bias: Tensor
    norm: Norm

    @property
    def channels(self) -> int:
        return (2 * self.key_heads + self.value_heads) * HEAD_DIM

    @functools.cached_property
    def handle(self) -> "native.DeltaRule":
        return native.DeltaRule(
            key_heads=self.key_heads,
            value_heads=self.value_heads,
            gates=self.gates,
            convolution=self.convolution,
            decay_rate=self.decay_rate,
            dt_bias=self.dt_bias,
            gain=self.norm.gain,
            eps=self.norm.eps,
        )


@dataclass(frozen=True)
class DeltaState:
    """One layer's state, all zeros for a new sequence. The sequence axis may be strided.

    A round cannot know how many of its tokens will be kept, so it leaves `matrix` and `history`
    as they were, and records its updates. The next round replays those that its span commits.
    Those two may have further rows, for snapshots.
    """

    matrix: Tensor
    """`[seq_ids, value_heads, value, key]`: float32, or float16 rounded after each token."""
    history: Tensor
    """`[seq_ids, TAPS or more, channels]`: the convolution's last inputs, a ring by position."""
    records: Tensor
    """float32 `[seq_ids, width, value_heads, record_floats]`."""

    @functools.cached_property
    def handle(self) -> "native.DeltaState":
        return native.DeltaState(
            matrix=self.matrix.view(torch.uint8),
            is_half=self.matrix.dtype == torch.float16,
            history=self.history,
            records=self.records,
        )


def delta_net(
    x: Tensor,
    projected: Tensor,
    rule: DeltaRule,
    batch: Batch,
    state: DeltaState,
    factors: Factors | None = None,
    rounding: Rounding | None = None,
) -> Activations:
    """The input of the output projection. `projected` is `x` as all q, all k, all v, all z; in a
    prefill on the GPU it may still lack `factors`, and the result can come with a `rounding`.

        q, k, v = silu(convolution);  q, k /= sqrt(Σ x² + 1e-6)
        S *= exp(decay_rate * softplus(a + dt_bias));  S += sigmoid(b) (v - S k) kᵀ
        out = norm(S q / sqrt(128)) * silu(z)

    Padding gives zeros. In a round on the GPU, replayed state has the same bits as the state
    that the recording round had reached, so results depend neither on where rounds were cut
    nor on a tree's other branches. There `x` may be tiled, and then the result is too.

    Unless the prefill is long, the gates are made while the projection still runs. So that must
    be the last kernel launched, and it may read nothing that has since been freed.
    """
    shape = (len(x), rule.value_heads * HEAD_DIM)
    if x.is_cuda:
        out = new_activations(x, *shape, is_tiled(x))
        if not batch.is_prefill:
            native.delta_round(
                x=x,
                projected=projected,
                rule=rule.handle,
                state=state.handle,
                spans=batch.spans,
                skipped=batch.skipped,
                width=batch.width,
                out=out,
                sms=sm_count(x.device),
                stream=stream(),
            )
            return out
        assert batch.blocks is not None
        size = native.delta_prefill_bytes(rule=rule.handle, blocks=len(batch.blocks))
        rounded = room_to_round(rounding, *shape, x)
        native.delta_prefill(
            x=x,
            projected=projected,
            factors=handle_of(factors),
            rule=rule.handle,
            state=state.handle,
            spans=batch.spans,
            blocks=batch.blocks,
            is_short=not batch.prefill_tokens,
            scratch=x.new_empty(size, dtype=torch.uint8),
            out=out,
            rounded=rounded.handle if rounded else None,
            stream=stream(),
        )
        return rounded or out
    out = x.new_zeros(shape)
    for span in (Span(*values) for values in batch.spans.tolist()):
        _replay(rule, span, state)
    for span, rows in batch:
        inputs, z = projected[rows].tensor_split((rule.channels,), dim=1)
        window = torch.cat((state.history[span.seq_id, _last_inputs(state, span.start)], inputs))
        a, b = F.linear(x[rows], rule.gates).chunk(2, dim=1)
        gates = rule.decay_rate * F.softplus(a + rule.dt_bias), b.sigmoid()
        if batch.blocks is None:
            mixed = _round(window, *gates, rule, span, batch.paths(rows), state)
        else:
            blocks = [Block(*values) for values in batch.blocks.tolist()]
            own = [block for block in blocks if block.count and rows.start <= block.row < rows.stop]
            mixed = _prefill(window, *gates, rule, span, own, state)
        out[rows] = rule.norm(mixed / HEAD_DIM**0.5).flatten(1) * F.silu(z)
    return out


def commit_state(rule: DeltaRule, batch: Batch, state: DeltaState) -> None:
    """Only replays what the spans commit. They must hold no tokens, so no input is used."""
    rows, projected = batch.sequences * batch.width, rule.channels + rule.value_heads * HEAD_DIM
    x = rule.gates.new_zeros(rows, rule.gates.shape[1])
    delta_net(x, x.new_empty(rows, projected), rule, batch, state)


def _last_inputs(state: DeltaState, position: int) -> Tensor:
    return torch.arange(position - TAPS + 1, position) % state.history.shape[1]


def _by_head(channels: Tensor, rule: DeltaRule) -> tuple[Tensor, Tensor, Tensor]:
    """q, k and v, each `[tokens, value_heads, HEAD_DIM]`."""
    qk, v = channels.unflatten(1, (-1, HEAD_DIM)).tensor_split((2 * rule.key_heads,), dim=1)
    q, k = qk.repeat_interleave(rule.value_heads // rule.key_heads, dim=1).chunk(2, dim=1)
    return q, k, v


def _convolve(taps: Tensor, rule: DeltaRule) -> tuple[Tensor, Tensor, Tensor]:
    """`taps` is `[tokens, channels, TAPS]`."""
    q, k, v = _by_head(F.silu((taps * rule.convolution.T).sum(-1)), rule)
    q, k = (t * (t.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for t in (q, k))
    return q, k, v


def _update(matrix: Tensor, record: Tensor) -> Tensor:
    key, delta, decay, _ = record.tensor_split((HEAD_DIM, 2 * HEAD_DIM, 2 * HEAD_DIM + 1), dim=1)
    updated = torch.addcmul(matrix * decay[..., None], delta[:, :, None], key[:, None, :])
    return updated.to(matrix.dtype)


def _replay(rule: DeltaRule, span: Span, state: DeltaState) -> None:
    for position, column in enumerate(kept_columns(span), span.start - span.commit):
        record = state.records[span.seq_id, column]
        state.matrix[span.seq_id] = _update(state.matrix[span.seq_id], record)
        if position <= span.start - TAPS:
            continue
        q, k, v = record[:, _UPDATE_FLOATS:].chunk(3, dim=1)
        owners = slice(None, None, rule.value_heads // rule.key_heads)
        inputs = torch.cat((q[owners], k[owners], v)).flatten()
        state.history[span.seq_id, position % state.history.shape[1]] = inputs


def _round(
    window: Tensor,
    g: Tensor,
    beta: Tensor,
    rule: DeltaRule,
    span: Span,
    paths: list[list[int]],
    state: DeltaState,
) -> Tensor:
    taps = torch.tensor([[*range(1 - TAPS, 0), *path][-TAPS:] for path in paths]) + TAPS - 1
    q, k, v = _convolve(window[taps].mT, rule)
    records = state.records[span.seq_id, : span.count]
    records[..., _UPDATE_FLOATS:] = torch.cat(_by_head(window[TAPS - 1 :], rule), dim=2)
    matrices: list[Tensor] = []
    for t, (path, record) in enumerate(zip(paths, records, strict=True)):
        matrix, decay = matrices[path[-2]] if t else state.matrix[span.seq_id], g[t, :, None].exp()
        delta = beta[t, :, None] * (v[t] - decay * (matrix.float() @ k[t, :, :, None])[..., 0])
        record[:, : 2 * HEAD_DIM + 1] = torch.cat((k[t], delta, decay), dim=1)
        matrices.append(_update(matrix, record))
    return torch.stack([(m.float() @ q[t, :, :, None])[..., 0] for t, m in enumerate(matrices)])


def _prefill(
    window: Tensor,
    g: Tensor,
    beta: Tensor,
    rule: DeltaRule,
    span: Span,
    blocks: list[Block],
    state: DeltaState,
) -> Tensor:
    by_token = (*_convolve(window.unfold(0, TAPS, 1), rule), g, beta)
    matrix, outputs = state.matrix[span.seq_id].to(torch.float32, copy=True), []

    def save(row: int, tokens: int) -> None:
        state.matrix[row] = matrix
        state.history[row, _last_inputs(state, span.start + tokens)] = window[tokens:][: TAPS - 1]

    for _, _, offset, count, snapshot in blocks:
        outputs.append(_chunk(matrix, *(t[offset : offset + count] for t in by_token)))
        if snapshot >= 0:
            save(snapshot, offset + count)
    save(span.seq_id, span.count)
    return torch.cat(outputs)


def _chunk(matrix: Tensor, *by_token: Tensor) -> Tensor:
    """Many tokens of the recurrence at once, as matrix products; overwrites `matrix`."""
    q, k, v, g, beta = (t.transpose(0, 1) for t in by_token)
    total, beta = g.cumsum(1)[..., None], beta[..., None]
    decay = (total - total.mT).tril().exp().tril()
    known = beta * (v - total.exp() * (k @ matrix.mT))
    coupling = beta * (k @ k.mT) * decay
    delta = torch.linalg.solve_triangular(coupling, known, upper=False, unitriangular=True)
    out = total.exp() * (q @ matrix.mT) + (q @ k.mT * decay) @ delta
    last = total[:, -1:]
    matrix.copy_(last.exp() * matrix + delta.mT @ ((last - total).exp() * k))
    return out.transpose(0, 1)
