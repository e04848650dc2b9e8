"""A round on one rank: a graph that drafts, and a graph that verifies."""

import functools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from capyflash.comm.group import Group
from capyflash.device.graphs import Replay
from capyflash.executor.assembly import Assembly
from capyflash.executor.features import KeptFeatures
from capyflash.executor.sampler import Sample
from capyflash.executor.tables import Tables
from capyflash.model.drafter import RoundInputs
from capyflash.model.text import Tokens
from capyflash.ops.attention import keep_paths
from capyflash.ops.batch import Batch, Span
from capyflash.ops.draft_tree import Offers, depth_first
from capyflash.ops.linear import linear_logits
from capyflash.ops.sampling import Draws, count_outputs
from capyflash.runtime import messages as m


class _Shape(NamedTuple):
    sequences: int
    width: int
    outputs: int
    """Room for each sequence's new tokens."""
    depth: int
    branches: bool


class Rounds:
    """Graphs depend on nothing but their part of the shape. The rest they read from the tables."""

    def __init__(
        self, assembly: Assembly, group: Group, tables: Tables, kept: KeptFeatures, logits: Tensor
    ):
        self._model, self._drafter, self._sampler = (
            assembly.model,
            assembly.drafter,
            assembly.sampler,
        )
        self._speculation, self._caches = assembly.speculation, assembly.tree_caches
        self._group, self._tables, self._kept, self._logits = group, tables, kept, logits
        self._inputs: dict[_Shape, tuple[RoundInputs, Draws, Tensor]] = {}

    def draft(self, step: m.Round, replay: Replay) -> None:
        rows, speculation = step.rows, self._speculation
        outputs = speculation.padded_outputs(max(len(row.new_tokens) for row in rows))
        size = speculation.padded_batch(len(rows))
        self._shape = shape = _Shape(size, step.width, outputs, step.depth, step.branches)
        if shape not in self._inputs:
            self._inputs[shape] = self._views(shape)
        inputs = self._inputs[shape][0]
        if not step.is_under_way:
            self._fill_tables(step)
        if step.depth:
            replay(
                ("draft", shape._replace(width=0)), functools.partial(self._enqueue_draft, inputs)
            )
        elif step.width > 1:  # Its verifying graph also serves rounds that the drafter has started.
            self._enqueue_start(inputs)

    def verify(self, step: m.Round, replay: Replay) -> Sample:
        shape = self._shape
        inputs, draws, samples = self._inputs[shape]
        logits = self._logits[: shape.sequences * shape.width]
        if not step.is_under_way:
            enqueue = functools.partial(self._enqueue_verify, inputs, draws, logits)
            replay(("verify", shape.sequences, shape.width), enqueue)
        if not step.depth:  # Only a drafter needs these sooner.
            count_outputs(self._sampler, inputs.batch, inputs.new_tokens)
        return Sample(logits, draws, [row.seq_id for row in step.rows], samples)

    def follow_up(self) -> None:
        """The drafter takes the round in while the host reads its results."""
        if self._drafter:
            inputs, draws, _ = self._inputs[self._shape]
            features = self._kept.first(draws.tokens.numel())
            self._drafter.observe_round(inputs, draws.batch, features, self._group)

    def run_ahead(self, replay: Replay) -> None:
        """Starts the plain round that follows this one, before the host has seen its sample."""
        assert self._shape.sequences == self._shape.width == 1
        draws = self._inputs[self._shape][1]

        def enqueue() -> None:
            self._tables.advance()
            self._enqueue_pass(draws, self._logits[:1])

        replay(("ahead",), enqueue)

    def _fill_tables(self, step: m.Round) -> None:
        host = self._tables.blank()
        for index, row in enumerate(step.rows):
            span, offers = (
                Span(row.seq_id, row.start, row.count, row.commit, row.skipped),
                row.offers,
            )
            passes = (
                self._drafter.spans(span, len(row.new_tokens), row.depth) if self._drafter else []
            )
            host.spans[: 1 + len(passes), index] = (span, *passes)
            host.new_tokens[index, : len(row.new_tokens)] = row.new_tokens
            host.tokens[index, 0], host.depths[index] = row.anchor, row.depth
            columns = (index, slice(1, 1 + len(offers.tokens)))
            if offers.tokens and row.depth:
                host.offered_tokens[columns], host.offered_parents[columns] = (
                    offers.tokens,
                    offers.parents,
                )
                host.offered_chances.view(np.float32)[columns] = offers.chances
            elif offers.tokens:
                nodes, skipped = zip(*depth_first([-1, *offers.parents])[1:], strict=True)
                host.tokens[columns] = [offers.tokens[node - 1] for node in nodes]
                host.skipped[columns] = skipped

    def _views(self, shape: _Shape) -> tuple[RoundInputs, Draws, Tensor]:
        """The drafter's have all of the tables' columns, so its graphs serve every width."""
        tables, size, width = self._tables.device, shape.sequences, shape.width
        spans, tokens, skipped = tables.spans[0, :size], tables.tokens[:size], tables.skipped[:size]
        chances = tables.offered_chances[:size].view(torch.float32)
        inputs = RoundInputs(
            batch=Batch(spans, tokens.shape[1], skipped=skipped),
            tokens=tokens,
            new_tokens=tables.new_tokens[:size, : shape.outputs],
            depth=shape.depth,
            depths=tables.depths[:size],
            branches=shape.branches,
            offers=Offers(tables.offered_tokens[:size], tables.offered_parents[:size], chances),
            passes=tables.spans[1:, :size],
            sampler=self._sampler,
        )
        trees = skipped[:, :width] if self._speculation.has_trees else None
        draws = Draws(
            self._sampler, Batch(spans, width, skipped=trees), tokens[:, :width], range(width)
        )
        return inputs, draws, tables.samples[:size, :width]

    def _enqueue_start(self, inputs: RoundInputs) -> None:
        """The cards wait for this, so where it can, it is part of the round's first graph."""
        self._tables.send()
        if self._speculation.has_trees:
            keep_paths(inputs.batch, self._caches)

    def _enqueue_draft(self, inputs: RoundInputs) -> None:
        assert self._drafter
        self._enqueue_start(inputs)
        count_outputs(self._sampler, inputs.batch, inputs.new_tokens)
        self._drafter.draft(inputs, self._group)

    def _enqueue_verify(self, inputs: RoundInputs, draws: Draws, logits: Tensor) -> None:
        if draws.batch.width == 1:
            self._enqueue_start(inputs)
        self._enqueue_pass(draws, logits)

    def _enqueue_pass(self, draws: Draws, logits: Tensor) -> None:
        taps = self._drafter.tap_layers if self._drafter else []
        features = self._model([(Tokens(draws.tokens), draws.batch)], self._group, taps)
        linear_logits(features.hidden, self._model.head.weight, logits)
        if self._drafter:
            self._kept.keep(features)
