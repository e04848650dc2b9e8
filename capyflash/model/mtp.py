"""Multi-token prediction: one more layer that reads the target's last hidden state.

Row `t` of its cache pairs hidden state `t` with token `t + 1`, so it trails the target by one.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from capyflash.comm.group import Group
from capyflash.model.drafter import Drafter, RoundInputs
from capyflash.model.experts import feed_forward
from capyflash.model.heads import Head
from capyflash.model.layers import Attention, ColumnProjection, load_norm
from capyflash.model.loader import Loader
from capyflash.model.pools import Pools
from capyflash.model.text import Features, TextModel, Tokens
from capyflash.ops.batch import Batch, Span
from capyflash.ops.native import activation_dtype
from capyflash.ops.norm import add_norm
from capyflash.ops.sampling import pick
from capyflash.ops.weight import expanded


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

    def spans(self, verify: Span, fresh: int, drafts: int, depth: int) -> list[Span]:
        chain = [Span(verify.slot, verify.start + j - 1, int(j < drafts)) for j in range(1, depth)]
        return [Span(verify.slot, verify.start - fresh, fresh), *chain]

    def draft(self, inputs: RoundInputs, group: Group) -> None:
        sequences, width = inputs.fresh.shape
        batch = Batch(inputs.passes[0], width)
        hidden = self.waiting[:, :width].index_select(0, batch.spans[:, 0]).flatten(0, 1)
        if inputs.depth == 0:
            self.attention.remember(self._stem(Tokens(inputs.fresh), hidden, group)[1], batch)
            return
        hidden = self._step(inputs.fresh, hidden, batch, group)
        ends = torch.arange(-1, sequences * width - 1, width, device=hidden.device)
        hidden = hidden.index_select(0, ends + batch.spans[:, 2])
        for j in range(inputs.depth):
            if j:
                previous = inputs.tokens[:, j : j + 1]
                hidden = self._step(previous, hidden, Batch(inputs.passes[j], 1), group)
            draws = inputs.draws(range(j, j + 1))
            pick(self.head.candidates(hidden, draws, group), draws, inputs.tokens[:, j + 1 : j + 2])

    def observe_round(self, inputs: RoundInputs, features: Features, group: Group) -> None:
        batch = inputs.batch
        hidden = features.hidden.unflatten(0, (batch.sequences, batch.width))
        self.waiting[batch.spans[:, 0], : batch.width] = hidden

    def observe_prefill(
        self,
        span: Span,
        tokens: Tokens,
        features: Features,
        group: Group,
        batch_of: Callable[[Span], Batch],
    ) -> None:
        first = int(span.start == 0)  # no hidden state precedes the first token
        hidden = torch.cat((self.waiting[span.slot, :1], features.hidden[:-1]))[first:]
        self.waiting[span.slot, 0] = features.hidden[-1]
        if len(hidden):
            batch = batch_of(Span(span.slot, span.start + first - 1, len(hidden)))
            with expanded((self.stem.weight, self.attention.input), len(hidden)):
                self.attention.remember(self._stem(tokens[first:], hidden, group)[1], batch)

    def commit(
        self, slot: int, start: int, fresh: Tensor, group: Group, batch_of: Callable[[Span], Batch]
    ) -> None:
        if paired := fresh.shape[1] - 1:
            _, x = self._stem(Tokens(fresh[:, :paired]), self.waiting[slot, :paired], group)
            self.attention.remember(x, batch_of(Span(slot, start - paired - 1, paired)))
            self.waiting[slot, 0] = self.waiting[slot, paired]

    def _stem(self, tokens: Tokens, hidden: Tensor, group: Group) -> tuple[Tensor, Tensor]:
        _, embedded = self.target.embed(tokens, group)(None, self.embedding_norm)
        _, hidden = add_norm(hidden[None], None, self.hidden_norm)
        joined = torch.cat((embedded, hidden), dim=1)
        return group.all_reduce(self.stem(joined))(None, self.attention.norm)

    def _step(self, tokens: Tensor, hidden: Tensor, batch: Batch, group: Group) -> Tensor:
        residual, x = self._stem(Tokens(tokens), hidden, group)
        residual, x = group.all_reduce(self.attention(x, batch))(residual, self.mlp.norm)
        return group.all_reduce(self.mlp(x, batch))(residual, self.final_norm)[1]
