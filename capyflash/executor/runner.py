"""Runs steps on one rank's half of the model. On a GPU a step returns once it is enqueued."""

import functools
from typing import NamedTuple, assert_never

import torch
from torch import Tensor

from capyflash.comm.group import Group
from capyflash.comm.int8 import Int8Sums
from capyflash.device.graphs import Graphs
from capyflash.executor.assembly import Assembly
from capyflash.executor.host_sampler import rule_of
from capyflash.executor.picture_encoder import PictureEncoder
from capyflash.model.drafter import RoundInputs
from capyflash.model.text import Tokens
from capyflash.model.vision import position_offsets
from capyflash.ops.batch import MAX_ROUND_TOKENS, Batch, Span
from capyflash.ops.linear import linear_logits
from capyflash.ops.sampling import CANDIDATES, Draws, count_outputs, pick
from capyflash.runtime import messages as m
from capyflash.storage.tiers import Storage

_UNKNOWN = -1
_LANE_ALIGNMENT = 64


class _Shape(NamedTuple):
    sequences: int
    width: int
    depth: int
    new_token_width: int
    passes: int

    def sections(self) -> list[int]:
        """The integers of a round: tokens, sampled, new tokens, spans, the drafter's spans."""
        widths = (self.width, self.width, self.new_token_width, 4, 4 * self.passes)
        return [self.sequences * width for width in widths]


class Runner:
    def __init__(
        self, assembly: Assembly, storage: Storage, group: Group, graphs: bool, int8_sums: bool
    ):
        self._model, self._drafter = assembly.model, assembly.drafter
        self._pools, self._sampler = assembly.pools, assembly.sampler
        self._speculation = assembly.speculation
        self._vocabularies = assembly.vocabularies
        self._tap_layers = self._drafter.tap_layers if self._drafter else []
        self._group = group
        self._prefill_group = Int8Sums(group) if int8_sums else group
        self._device = device = self._pools.device
        self._graphs = Graphs() if graphs else None
        self._storage = storage
        self._encoder = PictureEncoder(assembly.tower) if assembly.tower else None

        max_sequences, width = len(self._pools.table), self._pools.round_width
        size = sum(_Shape(max_sequences, width, 0, width, width).sections())
        self._host = torch.zeros(size, dtype=torch.int32, pin_memory=device.type == "cuda")
        self._host_array = self._host.numpy()
        self._staged = torch.zeros(size, dtype=torch.int32, device=device)
        self._all_logits = torch.zeros(
            max_sequences * width, max(map(len, self._vocabularies)), device=device
        )
        self._logits = self._all_logits[:, : len(self._model.vocabulary)]
        self._result_size = 0
        self._chunk_hidden = self.gathered_logits = torch.empty(0)

    def run(self, step: m.Step) -> None:
        match step:
            case m.Round():
                self._round(step)
            case m.Prefill():
                self._prefill(step)
            case m.Admit(seq_id, sampling, grids):
                self._pools.states.memory[seq_id].zero_()
                self._sampler.counts[seq_id].zero_()
                self._sampler.rules[seq_id] = rule_of(sampling, most=CANDIDATES).pack()
                if (offsets := self._pools.position_offsets) is not None:
                    offsets[seq_id] = position_offsets(grids, offsets.shape[1]) if grids else 0
            case m.MapPages(seq_id, first, pages):
                self._pools.table[seq_id, first : first + len(pages)] = self._upload(pages)
            case m.SwapOut(seq_id, pages):
                self._storage.swap_out(seq_id, pages)
            case m.SwapIn(seq_id, pages):
                self._storage.swap_in(seq_id, pages)
                self.run(m.MapPages(seq_id, 0, pages))
            case m.Copy(moves):
                self._storage.copy(moves)
            case m.Commit():
                self._commit(step)
            case m.GatherLogits(index):
                self._gather(self._all_logits[index])
            case m.ScoreRows(first, stop):
                logits = self._all_logits.new_zeros(stop - first, self._all_logits.shape[1])
                own = logits[:, : len(self._model.vocabulary)]
                linear_logits(self._chunk_hidden[first:stop], self._model.head.weight, own)
                self._gather(logits)
            case _:
                assert_never(step)

    def result(self) -> tuple[list[int], list[int]]:
        """The finished step's input tokens and samples, each `[sequences * width]`."""
        size = self._result_size
        values = self._host_array[: 2 * size].tolist()
        return values[:size], values[size:]

    def close(self) -> None:
        """Drops the graphs, which hold on to the group."""
        self._graphs = None

    def _gather(self, logits: Tensor) -> None:
        halves = zip(self._group.gather(logits), self._vocabularies, strict=True)
        whole = torch.cat([half[..., : len(vocabulary)] for half, vocabulary in halves], dim=-1)
        self.gathered_logits = whole[..., : self._model.head.token_count]

    def _upload(self, values: list[int] | list[Span]) -> Tensor:
        host = torch.tensor(values, dtype=torch.int32, pin_memory=self._device.type == "cuda")
        return host.to(self._device, non_blocking=True)

    def _prefill_batch(self, span: Span) -> Batch:
        return Batch(self._upload([span]), span.count, prefill_start=span.start)

    def _prefill(self, step: m.Prefill) -> None:
        span = Span(step.seq_id, step.start, len(step.tokens))
        tokens = Tokens(
            self._upload(step.tokens)[None],
            self._encoder.embeddings(step) if self._encoder else None,
        )
        for picture in step.pictures:
            tokens.ids[:, max(picture.start - span.start, 0) : picture.stop - span.start] = _UNKNOWN
        half = span.count // 2 // _LANE_ALIGNMENT * _LANE_ALIGNMENT
        overlap = self._group.overlaps and half > MAX_ROUND_TOKENS
        lanes = [
            (tokens[a:b], self._prefill_batch(Span(span.seq_id, span.start + a, b - a)))
            for a, b in (((0, half), (half, span.count)) if overlap else ((0, span.count),))
        ]
        features = self._model(lanes, self._prefill_group, self._tap_layers)
        if self._drafter:
            self._drafter.observe_prefill(span, tokens, features, self._group, self._prefill_batch)
        self._chunk_hidden = features.hidden
        self._result_size = int(step.sample)
        if step.sample:
            result = self._upload([step.tokens[-1], _UNKNOWN])
            last = self._prefill_batch(Span(span.seq_id, span.start + span.count - 1, 1))
            draws = Draws(self._sampler, last, result[None, :1], range(1))
            self._sample(features.hidden[-1:], draws, result[None, 1:])
            self._host[:2].copy_(result, non_blocking=True)

    def _commit(self, step: m.Commit) -> None:
        batch = Batch(
            self._upload([Span(step.seq_id, step.start, 0, len(step.new_tokens))]), width=1
        )
        for sublayer in self._model.sublayers:
            sublayer.commit(batch)
        if self._drafter:
            new_tokens = self._upload(step.new_tokens)[None]
            self._drafter.commit(
                step.seq_id, step.start, new_tokens, self._group, self._prefill_batch
            )

    def _round(self, step: m.Round) -> None:
        rows, width = step.rows, step.width
        new_token_width = self._speculation.padded(max(len(row.new_tokens) for row in rows))
        spans = [Span(row.seq_id, row.start, row.count, row.commit) for row in rows]
        values: list[int] = []
        for row in rows:
            values += _padded([row.new_tokens[-1], *row.host_drafts], width)
        values += [_UNKNOWN] * len(values)
        for row in rows:
            values += _padded(row.new_tokens, new_token_width)
        passes = [tuple(spans)]
        if self._drafter:
            by_row = [
                self._drafter.spans(span, len(row.new_tokens), row.draft_count, step.depth)
                for span, row in zip(spans, rows, strict=True)
            ]
            passes += zip(*by_row, strict=True)
        values += (number for spans_of_pass in passes for span in spans_of_pass for number in span)
        self._host_array[: len(values)] = values
        self._result_size = len(rows) * width

        shape = _Shape(len(rows), width, step.depth, new_token_width, len(passes) - 1)
        if self._graphs:
            self._graphs.run(shape, functools.partial(self._enqueue_round, shape))
        else:
            self._enqueue_round(shape)

    def _enqueue_round(self, shape: _Shape) -> None:
        """Depends on nothing but `shape`; the rest it reads from the staged integers."""
        sections = shape.sections()
        staged = self._staged[: sum(sections)]
        staged.copy_(self._host[: len(staged)], non_blocking=True)
        *tables, passes = staged.split(sections)
        tokens, sampled, new_tokens, spans = (table.view(shape.sequences, -1) for table in tables)
        batch = Batch(spans, shape.width)
        passes = passes.view(shape.passes, shape.sequences, 4)
        inputs = RoundInputs(batch, tokens, new_tokens, shape.depth, passes, self._sampler)

        count_outputs(self._sampler, batch, new_tokens)
        if self._drafter:
            self._drafter.draft(inputs, self._group)
        features = self._model([(Tokens(tokens), batch)], self._group, self._tap_layers)
        self._sample(features.hidden, inputs.draws(range(shape.width)), sampled)
        if self._drafter:
            self._drafter.observe_round(inputs, features, self._group)
        results = slice(2 * tokens.numel())
        self._host[results].copy_(staged[results], non_blocking=True)

    def _sample(self, hidden: Tensor, draws: Draws, out: Tensor) -> None:
        logits = self._logits[: len(hidden)]
        pick(self._model.head.candidates(hidden, draws, self._group, logits), draws, out)


def _padded(tokens: list[int], width: int) -> list[int]:
    return tokens + [_UNKNOWN] * (width - len(tokens))
