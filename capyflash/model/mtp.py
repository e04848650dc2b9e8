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
from capyflash.ops.draft_tree import score_lattice
from capyflash.ops.mtp_rows import join_normed, last_rows, save_rows
from capyflash.ops.sampling import pick
from capyflash.ops.vendor import expanded

_RUNNERS_UP = 8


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
        hidden, dtype = self.target.config.hidden_size, activation_dtype(pools.device)
        self.waiting = pools.scratch.take((pools.round_width, hidden), dtype)
        """Hidden states of the last step, waiting to learn which tokens followed them."""
        self.last = pools.states.take((pools.chain_width, hidden), dtype)[:, 0]
        """That of the last token, after a prefill or a commit."""

    def spans(self, verify: Span, new_tokens: int, depth: int) -> list[Span]:
        kept = Span(verify.seq_id, verify.start - new_tokens, new_tokens, skipped=verify.skipped)
        return [kept, *(Span(verify.seq_id, verify.start + j - 1, 1) for j in range(1, depth))]

    def draft(self, inputs: RoundInputs, group: Group) -> None:
        batch, stem = self._kept_stem(inputs, group)
        hidden, levels = last_rows(self._layer(*stem, batch, group), batch), []
        for j in range(inputs.depth):
            if j:
                stem = self._stem(Tokens(inputs.tokens[:, j : j + 1]), hidden, group)
                hidden = self._layer(*stem, Batch(inputs.passes[j], 1), group)
            draws, draft = inputs.draws(range(j, j + 1)), inputs.tokens[:, j + 1 : j + 2]
            levels.append(
                self.head.candidates(hidden, draws, group, _RUNNERS_UP if inputs.branches else 1)
            )
            pick(levels[-1], draws, draft)
            group.agree(draft)
        if inputs.branches:
            candidates, draws = (
                torch.stack(levels, dim=2).flatten(1, 2),
                inputs.draws(range(inputs.depth)),
            )
            inputs.grow(
                score_lattice(candidates, _RUNNERS_UP, None, self.head.token_count, draws), group
            )

    def observe_round(
        self, inputs: RoundInputs, verified: Batch, features: Features, group: Group
    ) -> None:
        if inputs.depth == 0:
            batch, (_, x) = self._kept_stem(inputs, group)
            self.attention.remember(x, batch, self.attention.input)
        save_rows(features.hidden, verified, self.waiting)

    def observe_prefill(
        self,
        span: Span,
        tokens: Tokens,
        features: Features,
        group: Group,
        batch_of: Callable[[Span], Batch],
    ) -> None:
        first = int(span.start == 0)  # no hidden state precedes the first token
        hidden = torch.cat((self.last[span.seq_id, None], features.hidden[:-1]))[first:]
        self.last[span.seq_id] = self.waiting[span.seq_id, 0] = features.hidden[-1]
        if len(hidden):
            batch = batch_of(Span(span.seq_id, span.start + first - 1, len(hidden)))
            _, x = self._stem(tokens[first:], hidden, group, prefill_tokens=len(hidden))
            self.attention.remember(x, batch, expanded(self.attention.input, len(hidden)))

    def commit(
        self,
        span: Span,
        kept: list[int],
        new_tokens: Tensor,
        group: Group,
        batch_of: Callable[[Span], Batch],
    ) -> None:
        hidden = torch.stack([self.waiting[span.seq_id, column] for column in kept])
        self.last[span.seq_id] = hidden[-1]
        if paired := len(kept) - 1:
            _, x = self._stem(Tokens(new_tokens[:, :paired]), hidden[:paired], group)
            batch = batch_of(Span(span.seq_id, span.start - paired - 1, paired))
            self.attention.remember(x, batch, self.attention.input)

    def _kept_stem(self, inputs: RoundInputs, group: Group) -> tuple[Batch, tuple[Tensor, Tensor]]:
        """Pairs the last step's kept hidden states with the tokens that followed them."""
        batch = Batch(inputs.passes[0], inputs.new_tokens.shape[1])
        return batch, self._stem(Tokens(inputs.new_tokens), self.waiting, group, batch)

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
