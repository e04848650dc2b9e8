"""Gated DeltaNet: convolution, delta rule and gated norm, between the two projections."""

import functools
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from capyflash.device.extension import native, stream
from capyflash.ops.batch import Batch, Span
from capyflash.ops.norm import Norm

HEAD_DIM = 128
TAPS = 4
RECORD_FLOATS = 2 * HEAD_DIM + 4
"""One token's update of one head: its key, its delta, its decay, and padding to 16 bytes."""

_TORCH_CHUNK = 64


def record_floats(device: torch.device) -> int:
    return RECORD_FLOATS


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

    A round cannot know how many of its tokens will be kept, so it leaves `matrix` as it was and
    records its updates. The next round replays those that its span commits.
    """

    matrix: Tensor
    """`[seq_ids, value_heads, value, key]`: float32, or float16 rounded after each token."""
    history: Tensor
    """`[seq_ids, width + TAPS - 1, channels]`: the convolution's inputs, a ring by position."""
    records: Tensor
    """float32 `[seq_ids, width, value_heads, RECORD_FLOATS]`."""

    @functools.cached_property
    def handle(self) -> "native.DeltaState":
        return native.DeltaState(
            matrix=self.matrix.view(torch.uint8),
            is_half=self.matrix.dtype == torch.float16,
            history=self.history,
            records=self.records,
        )


def delta_net(
    x: Tensor, projected: Tensor, rule: DeltaRule, batch: Batch, state: DeltaState
) -> Tensor:
    """The input of the output projection. `projected` is `x` as all q, all k, all v, all z.

        q, k, v = silu(convolution);  q, k /= sqrt(Σ x² + 1e-6)
        S *= exp(decay_rate * softplus(a + dt_bias));  S += sigmoid(b) (v - S k) kᵀ
        out = norm(S q / sqrt(128)) * silu(z)

    Padding gives zeros. In a round on the GPU, replayed state has the same bits as the state
    that the recording round had reached, so results do not depend on where rounds were cut.
    """
    shape = (len(x), rule.value_heads * HEAD_DIM)
    if x.is_cuda:
        out = x.new_empty(shape)
        if not batch.is_prefill:
            native.delta_round(
                x=x,
                projected=projected,
                rule=rule.handle,
                state=state.handle,
                spans=batch.spans,
                width=batch.width,
                out=out,
                stream=stream(),
            )
        else:
            size = native.delta_prefill_bytes(rule=rule.handle, tokens=len(x))
            native.delta_prefill(
                gates=torch.mm(x, rule.gates.T, out_dtype=torch.float32),
                projected=projected,
                rule=rule.handle,
                state=state.handle,
                spans=batch.spans,
                scratch=x.new_empty(size, dtype=torch.uint8),
                out=out,
                stream=stream(),
            )
        return out
    out = x.new_zeros(shape)
    for seq_id, _, _, commit, _ in batch.spans.tolist():
        for record in state.records[seq_id, :commit]:
            state.matrix[seq_id] = _update(state.matrix[seq_id], record)
    for span, rows in batch:
        inputs, z = projected[rows].tensor_split((rule.channels,), dim=1)
        q, k, v = _convolve(inputs, rule, span, state.history[span.seq_id])
        a, b = F.linear(x[rows], rule.gates).chunk(2, dim=1)
        g, beta = rule.decay_rate * F.softplus(a + rule.dt_bias), b.sigmoid()
        matrix, records = state.matrix[span.seq_id], state.records[span.seq_id]
        if not batch.is_prefill:
            mixed = _recurrent(q, k, v, g, beta, matrix, records)
        else:
            chunks = zip(*(t.split(_TORCH_CHUNK) for t in (q, k, v, g, beta)), strict=True)
            running = matrix.float()
            mixed = torch.cat([_chunk(running, *chunk) for chunk in chunks])
            matrix.copy_(running)
        out[rows] = rule.norm(mixed / HEAD_DIM**0.5).flatten(1) * F.silu(z)
    return out


def commit_state(rule: DeltaRule, batch: Batch, state: DeltaState) -> None:
    """Only replays what the spans commit. They must hold no tokens, so no input is used."""
    rows, projected = batch.sequences * batch.width, rule.channels + rule.value_heads * HEAD_DIM
    x = rule.gates.new_zeros(rows, rule.gates.shape[1])
    delta_net(x, x.new_empty(rows, projected), rule, batch, state)


def _convolve(
    inputs: Tensor, rule: DeltaRule, span: Span, history: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    ring = torch.arange(span.start - TAPS + 1, span.start + span.count) % len(history)
    window = torch.cat((history[ring[: TAPS - 1]], inputs))
    history[ring[-len(history) :]] = window[-len(history) :]
    mixed = F.silu((window.unfold(0, TAPS, 1) * rule.convolution.T).sum(-1))
    qk, v = mixed.unflatten(1, (-1, HEAD_DIM)).tensor_split((2 * rule.key_heads,), dim=1)
    qk = qk * (qk.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
    q, k = qk.repeat_interleave(rule.value_heads // rule.key_heads, dim=1).chunk(2, dim=1)
    return q, k, v


def _update(matrix: Tensor, record: Tensor) -> Tensor:
    key, delta, decay, _ = record.split((HEAD_DIM, HEAD_DIM, 1, 3), dim=1)
    return torch.addcmul(matrix * decay[..., None], delta[:, :, None], key[:, None, :]).to(
        matrix.dtype
    )


def _recurrent(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, matrix: Tensor, records: Tensor
) -> Tensor:
    outputs = []
    for t, record in enumerate(records[: len(q)]):
        decay = g[t, :, None].exp()
        delta = beta[t, :, None] * (v[t] - decay * (matrix.float() @ k[t, :, :, None])[..., 0])
        record[:, : 2 * HEAD_DIM + 1] = torch.cat((k[t], delta, decay), dim=1)
        matrix = _update(matrix, record)
        outputs.append((matrix.float() @ q[t, :, :, None])[..., 0])
    return torch.stack(outputs)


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
