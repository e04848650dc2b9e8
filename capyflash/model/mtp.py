"""Multi-token prediction: one more layer that reads the target's last hidden state.

Row `t` of its cache pairs hidden state `t` with token `t + 1`, so it trails the target by one.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from capyflash.comm.group import Group
from capyflash.device.extension import activation_dtype
from capyflash.model.drafter import Drafter, RoundInputs
from capyflash.model.experts import feed_forward
from capyflash.model.heads import Head
from capyflash.model.layers import Attention, ColumnProjection, load_norm
from capyflash.model.loader import Loader
from capyflash.model.pools import Pools
from capyflash.model.text import Features, TextModel, Tokens
from capyflash.ops.batch import Batch, Span
from capyflash.ops.mtp_rows import join_normed, last_rows, save_rows
from capyflash.ops.vendor import expanded


class Mtp(Drafter):
    name = "mtp"

    def __init__(self, loader: Loader, target: TextModel, head: Head):
        config, hidden = target.config, target.config.hidden_size
        self.target, self.head, self.tap_layers = target, head, []
        self.embedding_norm = load_norm(loader, "mtp/embedding_norm", config)
        self.hidden_norm = load_norm(loader, "mtp/hidden_norm", config)
        self.stem = ColumnProjection(loader, "mtp/input_projection", (hidden, 2 * hidden))
        self.attention = Attention(loader, "mtp/layers/0", config)
        self.mlp = feed_forward(loader, "mtp/layers/0", config)
        self.final_norm = load_norm(loader, "mtp/final_norm", config)

    def allocate(self, pools: Pools) -> None:
        self.attention.allocate(pools)
        shape = (pools.round_width, self.target.config.hidden_size)
        # Hidden states of the last step, waiting to learn which tokens followed them.
        self.waiting = pools.states.take(shape, activation_dtype(pools.device))

    def spans(self, verify: Span, new_tokens: int, drafts: int, depth: int) -> list[Span]:
        chain = [
            Span(verify.seq_id, verify.start + j - 1, int(j < drafts)) for j in range(1, depth)
        ]
        return [Span(verify.seq_id, verify.start - new_tokens, new_tokens), *chain]

    def draft(self, inputs: RoundInputs, group: Group) -> None:
        batch = Batch(inputs.passes[0], inputs.new_tokens.shape[1])
        stem = self._stem(Tokens(inputs.new_tokens), self.waiting, group, batch)
        if inputs.depth == 0:
            self.attention.remember(stem[1], batch, self.attention.input)
            return
        hidden = last_rows(self._layer(*stem, batch, group), batch)
        for j in range(inputs.depth):
            if j:
                stem = self._stem(Tokens(inputs.tokens[:, j : j + 1]), hidden, group)
                hidden = self._layer(*stem, Batch(inputs.passes[j], 1), group)
            draws = inputs.draws(range(j, j + 1))
            self.head.draw(hidden, draws, group, inputs.tokens[:, j + 1 : j + 2])

    def observe_round(self, inputs: RoundInputs, features: Features, group: Group) -> None:
        save_rows(features.hidden, inputs.batch, self.waiting)

    def observe_prefill(
        self,
        span: Span,
        tokens: Tokens,
        features: Features,
        group: Group,
        batch_of: Callable[[Span], Batch],
    ) -> None:
        first = int(span.start == 0)  # no hidden state precedes the first token
        hidden = torch.cat((self.waiting[span.seq_id, :1], features.hidden[:-1]))[first:]
        self.waiting[span.seq_id, 0] = features.hidden[-1]
        if len(hidden):
            batch = batch_of(Span(span.seq_id, span.start + first - 1, len(hidden)))
            _, x = self._stem(tokens[first:], hidden, group, prefill_tokens=len(hidden))
            self.attention.remember(x, batch, expanded(self.attention.input, len(hidden)))

    def commit(
        self,
        seq_id: int,
        start: int,
        new_tokens: Tensor,
        group: Group,
        batch_of: Callable[[Span], Batch],
    ) -> None:
        if paired := new_tokens.shape[1] - 1:
            _, x = self._stem(Tokens(new_tokens[:, :paired]), self.waiting[seq_id, :paired], group)
            batch = batch_of(Span(seq_id, start - paired - 1, paired))
            self.attention.remember(x, batch, self.attention.input)
            self.waiting[seq_id, 0] = self.waiting[seq_id, paired]

    def _stem(
        self,
        tokens: Tokens,
        hidden: Tensor,
        group: Group,
        batch: Batch | None = None,
        prefill_tokens: int = 0,
    ) -> tuple[Tensor, Tensor]:
        _, embedded = self.target.embed(tokens, group)(None, self.embedding_norm)
        both = join_normed(embedded, hidden, self.hidden_norm, batch)
        return self.stem(both, group, prefill_tokens)(None, self.attention.norm)

    def _layer(self, residual: Tensor, x: Tensor, batch: Batch, group: Group) -> Tensor:
        residual, x = self.attention(x, batch, group)(residual, self.mlp.norm)
        return self.mlp(x, batch, group)(residual, self.final_norm)[1]
