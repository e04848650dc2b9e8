"""Runs steps on one rank's half of the model. On a GPU a step returns once it is enqueued."""

import functools
from typing import NamedTuple, assert_never

import torch
from torch import Tensor

from capyflash.comm.group import Group
from capyflash.comm.int8 import Int8Sums
from capyflash.device.devices import Device, Replay
from capyflash.device.host_memory import host_bytes
from capyflash.device.uploads import Uploads
from capyflash.errors import EngineError
from capyflash.executor.assembly import Assembly
from capyflash.executor.host_sampler import rule_of
from capyflash.executor.picture_encoder import PictureEncoder
from capyflash.executor.short_prefill import ShortPrefill
from capyflash.model.drafter import RoundInputs
from capyflash.model.text import Tokens
from capyflash.model.vision import position_offsets
from capyflash.ops.batch import MAX_ROUND_TOKENS, SPAN_INTS, Batch, Kind, Span
from capyflash.ops.linear import linear_logits
from capyflash.ops.sampling import CANDIDATES, Draws, count_outputs
from capyflash.runtime import messages as m
from capyflash.runtime.settings import Settings
from capyflash.sizes import round_up
from capyflash.storage.tiers import Storage

_UNKNOWN = -1
_LANE_ALIGNMENT = 64
# Results travel between the ranks as candidates do: in rows of 64 pairs, without their sign bits.
_RESULT_ROW = 2 * CANDIDATES
_WITHOUT_SIGN = 2**31 - 1


class _Shape(NamedTuple):
    sequences: int
    width: int
    depth: int
    new_token_width: int
    passes: int

    def sections(self) -> list[int]:
        """The integers of a round: tokens, sampled, new tokens, spans, the drafter's spans."""
        widths = (self.width, self.width, self.new_token_width, SPAN_INTS, SPAN_INTS * self.passes)
        return [self.sequences * width for width in widths]


class Runner:
    def __init__(
        self, assembly: Assembly, device: Device, group: Group, settings: Settings, plan: m.Plan
    ):
        self._model, self._drafter = assembly.model, assembly.drafter
        self._pools, self._sampler = assembly.pools, assembly.sampler
        self._speculation = assembly.speculation
        self._vocabularies = assembly.vocabularies
        self._tap_layers = self._drafter.tap_layers if self._drafter else []
        self._group = group
        self._prefill_group = Int8Sums(group) if settings.tp_ar_payload == "int8" else group
        self._replay: Replay | None = device.replayer(settings.cuda_graph)
        self._short = ShortPrefill(self._model, self._tap_layers, group, device)
        self._encoder = PictureEncoder(assembly.tower) if assembly.tower else None

        max_sequences, width = len(self._pools.table), self._pools.round_width
        size = round_up(sum(_Shape(max_sequences, width, 0, width, width).sections()), _RESULT_ROW)
        pinned = host_bytes(4 * size * (1 + group.ranks), device.torch).view(torch.int32)
        self._host, self._results = pinned[:size], pinned[size:]
        self._host_array, self._results_array = self._host.numpy(), self._results.numpy()
        self._staged = torch.zeros(size, dtype=torch.int32, device=device.torch)
        self.upload = Uploads(device, 2 * (settings.prefill_chunk + self._pools.table.shape[1]))
        self._all_logits = torch.zeros(
            max_sequences * width, max(map(len, self._vocabularies)), device=device.torch
        )
        self._logits = self._all_logits[:, : len(self._model.vocabulary)]
        self._result_size = self._result_stride = 0
        """The stride leads from rank 0's results to rank 1's, if the step brought those back."""
        self._chunk_hidden = self.gathered_logits = torch.empty(0)
        # Last, since its pinning may fail, and on some systems nothing can be pinned after that.
        self.storage = Storage(self._pools, plan, assembly.loader.shard.rank)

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
                self._pools.table[seq_id, first : first + len(pages)] = self.upload(pages)
            case m.SwapOut(seq_id, pages):
                self.storage.swap_out(seq_id, pages)
            case m.SwapIn(seq_id, pages):
                self.storage.swap_in(seq_id, pages)
                self.run(m.MapPages(seq_id, 0, pages))
            case m.Copy(moves):
                self.storage.copy(moves)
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
        own = self._results_array[: 2 * size]
        other = self._results_array[self._result_stride :][: 2 * size]
        if self._result_stride and ((own ^ other) & _WITHOUT_SIGN).any():
            raise EngineError("the two ranks chose different tokens; run capyflash doctor")
        values = own.tolist()
        return values[:size], values[size:]

    def close(self) -> None:
        """Drops the graphs, which hold on to the group."""
        self._replay = None
        self.storage.close()

    def _gather(self, logits: Tensor) -> None:
        halves = zip(self._group.gather(logits), self._vocabularies, strict=True)
        whole = torch.cat([half[..., : len(vocabulary)] for half, vocabulary in halves], dim=-1)
        self.gathered_logits = whole[..., : self._model.head.token_count]

    def _prefill_batch(self, span: Span) -> Batch:
        return Batch(self.upload([span]), span.count, Kind.LONG_PREFILL, span.start)

    def _prefill(self, step: m.Prefill) -> None:
        self._chunk_hidden = torch.empty(0)  # Kept any longer, it would fragment the workspace.
        span = Span(step.seq_id, step.start, len(step.tokens))
        tokens = Tokens(
            self.upload(step.tokens)[None],
            self._encoder.embeddings(step) if self._encoder else None,
        )
        for picture in step.pictures:
            tokens.ids[:, max(picture.start - span.start, 0) : picture.stop - span.start] = _UNKNOWN
        if span.count <= self._short.most_tokens and not step.pictures:
            assert self._replay
            features = self._short(span, step.tokens, self.upload, self._replay)
        else:
            features = self._model(self._lanes(span, tokens), self._prefill_group, self._tap_layers)
        if self._drafter:
            self._drafter.observe_prefill(span, tokens, features, self._group, self._prefill_batch)
        self._chunk_hidden = features.hidden
        self._result_size, self._result_stride = int(step.sample), 0
        if step.sample:
            result = self.upload([step.tokens[-1], _UNKNOWN])
            last = self._prefill_batch(Span(span.seq_id, span.start + span.count - 1, 1))
            draws = Draws(self._sampler, last, result[None, :1], range(1))
            self._sample(features.hidden[-1:], draws, result[None, 1:])
            self._results[:2].copy_(result, non_blocking=True)

    def _lanes(self, span: Span, tokens: Tokens) -> list[tuple[Tokens, Batch]]:
        """A chunk in two halves, if one can compute while the other's sums travel."""
        half = span.count // 2 // _LANE_ALIGNMENT * _LANE_ALIGNMENT
        overlap = self._group.overlaps and half > MAX_ROUND_TOKENS
        return [
            (tokens[a:b], self._prefill_batch(Span(span.seq_id, span.start + a, b - a)))
            for a, b in (((0, half), (half, span.count)) if overlap else ((0, span.count),))
        ]

    def _commit(self, step: m.Commit) -> None:
        batch = Batch(
            self.upload([Span(step.seq_id, step.start, 0, len(step.new_tokens))]), width=1
        )
        for sublayer in self._model.sublayers:
            sublayer.commit(batch)
        if self._drafter:
            new_tokens = self.upload(step.new_tokens)[None]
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
        self._result_stride = (self._group.ranks - 1) * round_up(2 * self._result_size, _RESULT_ROW)

        shape = _Shape(len(rows), width, step.depth, new_token_width, len(passes) - 1)
        assert self._replay
        self._replay(shape, functools.partial(self._enqueue_round, shape))

    def _enqueue_round(self, shape: _Shape) -> None:
        """Depends on nothing but `shape`; the rest it reads from the staged integers."""
        sections = shape.sections()
        staged = self._staged[: sum(sections)]
        staged.copy_(self._host[: len(staged)], non_blocking=True)
        *tables, passes = staged.split(sections)
        tokens, sampled, new_tokens, spans = (table.view(shape.sequences, -1) for table in tables)
        batch = Batch(spans, shape.width)
        passes = passes.view(shape.passes, shape.sequences, SPAN_INTS)
        inputs = RoundInputs(batch, tokens, new_tokens, shape.depth, passes, self._sampler)

        count_outputs(self._sampler, batch, new_tokens)
        if self._drafter:
            self._drafter.draft(inputs, self._group)
        features = self._model([(Tokens(tokens), batch)], self._group, self._tap_layers)
        self._sample(features.hidden, inputs.draws(range(shape.width)), sampled)
        if self._drafter:
            self._drafter.observe_round(inputs, features, self._group)
        # Every rank's drafts and samples come back, so that `result` can see them agree.
        own = self._staged[: round_up(2 * tokens.numel(), _RESULT_ROW)].view(-1, _RESULT_ROW)
        results = self._group.gather(own.view(torch.int64)).view(torch.int32).flatten()
        self._results[: len(results)].copy_(results, non_blocking=True)

    def _sample(self, hidden: Tensor, draws: Draws, out: Tensor) -> None:
        self._model.head.draw(hidden, draws, self._group, out, self._logits[: len(hidden)])


def _padded(tokens: list[int], width: int) -> list[int]:
    return tokens + [_UNKNOWN] * (width - len(tokens))
