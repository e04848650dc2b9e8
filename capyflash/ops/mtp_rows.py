"""How MTP moves hidden states between a batch's rows and its sequences' states."""

import torch
from torch import Tensor

from capyflash.device.extension import native, stream
from capyflash.ops.batch import Batch, Span, path_to
from capyflash.ops.norm import Norm


def join_normed(left: Tensor, hidden: Tensor, norm: Norm, batch: Batch | None = None) -> Tensor:
    """`left` and `norm(hidden)` side by side.

    With a batch, `hidden` has each `seq_id`'s last round, of which each span takes the kept path.
    """
    tokens, size = left.shape
    if not left.is_cuda:
        if batch:
            spans = [Span(*span) for span in batch.spans.tolist()]
            hidden = torch.cat(
                [hidden[s.seq_id, _kept_then_padding(s, batch.width)] for s in spans]
            )
        return torch.cat((left, norm(hidden)), dim=1)
    out = left.new_empty(tokens, 2 * size)
    native.join_normed(
        left=left,
        hidden=hidden if batch else hidden[None],
        spans=batch.spans if batch else None,
        gain=norm.gain,
        eps=norm.eps,
        scratch=left.new_empty(left.shape, dtype=torch.float32),
        out=out,
        stream=stream(),
    )
    return out


def _kept_then_padding(span: Span, width: int) -> list[int]:
    kept = path_to(span.count + span.skipped.bit_count() - 1, span.skipped)
    return [*kept, *range(span.count, width)]


def last_rows(x: Tensor, batch: Batch) -> Tensor:
    """The row of each span's last token."""
    if not x.is_cuda:
        firsts = torch.arange(0, len(x), batch.width)
        return x[firsts + (batch.spans[:, 2] - 1).clamp(min=0)]
    out = x.new_empty(batch.sequences, x.shape[1])
    native.last_rows(x=x, spans=batch.spans, width=batch.width, out=out, stream=stream())
    return out


def save_rows(x: Tensor, batch: Batch, states: Tensor) -> None:
    """Writes each span's rows to the start of its row of `states`."""
    if x.is_cuda:
        native.save_rows(x=x, spans=batch.spans, width=batch.width, states=states, stream=stream())
    else:
        for span, rows in batch:
            states[span.seq_id, : span.count] = x[rows]
