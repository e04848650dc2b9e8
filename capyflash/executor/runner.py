"""Runs steps on one rank's half of the model. On a GPU a step returns once it is enqueued."""

import itertools
from typing import assert_never

import torch
from torch import Tensor

from capyflash.comm.group import Group
from capyflash.device.devices import Device
from capyflash.device.graphs import Replay
from capyflash.device.marker import Marker
from capyflash.device.uploads import Uploads
from capyflash.executor.assembly import Assembly
from capyflash.executor.features import KeptFeatures, most_kept_rows
from capyflash.executor.prefill import Prefiller
from capyflash.executor.rounds import Rounds
from capyflash.executor.sampler import Sample, Sampler
from capyflash.executor.tables import Tables
from capyflash.model.vision import position_offsets
from capyflash.ops.attention import keep_paths
from capyflash.ops.batch import Batch, Span, kept_columns
from capyflash.ops.linear import linear_logits
from capyflash.ops.sampling import Draws
from capyflash.runtime import messages as m
from capyflash.runtime.settings import Settings
from capyflash.storage.tiers import Storage

_SPARE_UPLOAD_INTS = 4096


class Runner:
    def __init__(
        self, assembly: Assembly, device: Device, group: Group, settings: Settings, plan: m.Plan
    ):
        self._assembly, self._device, self._group = assembly, device, group
        self._model, self._drafter, self._pools = assembly.model, assembly.drafter, assembly.pools
        self._replay: Replay | None = device.replayer(settings.cuda_graph)
        sequences, width = settings.max_concurrency, assembly.speculation.round_width
        lists = settings.prefill_chunk + self._pools.table.shape[1]
        self.upload = Uploads(device, 2 * lists + _SPARE_UPLOAD_INTS)
        passes = max(1, assembly.speculation.max_depth)
        self._tables = Tables(sequences, width, passes, group, device.torch)
        widest = max(map(len, assembly.vocabularies))
        self._all_logits = torch.zeros(sequences * width, widest, device=device.torch)
        self._logits = self._all_logits[:, : len(self._model.vocabulary)]
        self._sampler = Sampler(self._model, assembly.sampler, group, len(self._logits))
        taps = len(self._drafter.tap_layers) if self._drafter else 0
        kept = KeptFeatures(
            most_kept_rows(assembly.speculation), self._model.config.hidden_size, taps, device.torch
        )
        self._prefiller = Prefiller(assembly, device, group, settings, kept, self.upload)
        self._rounds = Rounds(assembly, group, self._tables, kept, self._logits)

        self._sample: Sample | None = None
        self._in_round = self._drawn = False
        """Whether the last pass was a round, and whether its `Draw` has come."""
        self._marked = False
        """Whether `wait` need only wait for the marker."""
        self._marker = Marker(device.torch, settings.cuda_sync)
        self._prefill_hidden = self.gathered_logits = torch.empty(0)
        # Last, since its pinning may fail, and on some systems nothing can be pinned after that.
        self.storage = Storage(self._pools, plan, assembly.loader.shard.rank)

    def run(self, step: m.Step) -> None:
        self._marked = False
        match step:
            case m.Round():
                self._round(step)
            case m.Draw():
                self._draw(step)
            case m.Prefill(pieces):
                self._prefill(pieces)
            case m.Admit():
                self._admit(step)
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
                linear_logits(self._prefill_hidden[first:stop], self._model.head.weight, own)
                self._gather(logits)
            case _:
                assert_never(step)

    def wait(self) -> None:
        """Waits for what the last step brings back. The device may have gone on meanwhile."""
        if self._marked:
            self._marker.wait()
        else:
            self._device.synchronize()
            self.upload.forget()
        self._group.check()

    def columns(self) -> list[m.Columns]:
        """Each sequence's in the awaited step. After a `Round` alone, they have no samples yet."""
        if not self._sample:
            return []
        sequences, width = len(self._sample.seq_ids), len(self._sample.draws.columns)
        tokens, skipped, samples = self._tables.fetched(sequences, width)
        scores = self._sampler.scores() if self._drawn else []
        if self._drawn:
            self._tables.check_agreement()
        return [
            m.Columns(tokens[i], skipped[i], samples[i], scores[i * width : (i + 1) * width])
            for i in range(sequences)
        ]

    def close(self) -> None:
        """Drops the graphs, which hold on to the group."""
        self._replay = None
        self.storage.close()

    def _admit(self, step: m.Admit) -> None:
        self._pools.states.memory[step.seq_id].zero_()
        self._sampler.admit(step)
        if (offsets := self._pools.position_offsets) is not None:
            offsets[step.seq_id] = (
                position_offsets(step.grids, offsets.shape[1]) if step.grids else 0
            )
        if shortlist := self._assembly.shortlist:
            shortlist.note_prompt(step.prompt)

    def _prefill(self, pieces: list[m.Piece]) -> None:
        assert self._replay
        # Kept any longer, these would fragment the workspace.
        self._prefill_hidden = self.gathered_logits = torch.empty(0)
        self._prefill_hidden = hidden = self._prefiller(pieces, self._replay)
        self._sample, self._in_round = None, False
        if not any(piece.sample for piece in pieces):
            return
        host, tables, count = self._tables.blank(), self._tables.device, len(pieces)
        host.spans[0, :count] = [Span(p.seq_id, p.start + len(p.tokens) - 1, 1) for p in pieces]
        self._tables.send()
        ends = itertools.accumulate(len(piece.tokens) for piece in pieces)
        last_rows = torch.stack([hidden[end - 1] for end in ends])
        logits = linear_logits(last_rows, self._model.head.weight, self._logits[:count])
        batch = Batch(tables.spans[0, :count], 1)
        draws = Draws(self._sampler.state, batch, tables.tokens[:count], range(1))
        self._sample = Sample(logits, draws, [p.seq_id for p in pieces], tables.samples[:count, :1])

    def _round(self, step: m.Round) -> None:
        assert self._replay
        self._rounds.draft(step, self._replay)
        if step.shows_drafts:
            self._tables.fetch_own()
            self._marker.set()
        self._sample = self._rounds.verify(step, self._replay)
        self._in_round, self._marked, self._drawn = True, step.shows_drafts, False
        if shortlist := self._assembly.shortlist:
            outputs = [token for row in step.rows for token in row.new_tokens]
            shortlist.note_round(outputs, drafted=step.depth > 0)

    def _draw(self, step: m.Draw) -> None:
        if self._sample:
            self._sampler.draw(self._sample, step)
            self._tables.fetch_all()
        self._drawn = True
        if self._in_round:
            self._marker.set()
            self._marked = True
            self._rounds.follow_up()
        if step.runs_ahead:
            assert self._replay
            self._rounds.run_ahead(self._replay)
        if self._sample and (shortlist := self._assembly.shortlist):
            shortlist.refill()

    def _commit(self, step: m.Commit) -> None:
        span = Span(step.seq_id, step.start, 0, len(step.new_tokens), step.skipped)
        batch = Batch(self.upload([span]), width=1)
        if step.skipped:
            keep_paths(batch, self._assembly.tree_caches)
        for sublayer in self._model.sublayers:
            sublayer.commit(batch)
        if self._drafter:
            new_tokens, batch_of = self.upload(step.new_tokens)[None], self._prefiller.batch_of
            self._drafter.commit(span, kept_columns(span), new_tokens, self._group, batch_of)

    def _gather(self, logits: Tensor) -> None:
        halves = zip(self._group.gather(logits), self._assembly.vocabularies, strict=True)
        whole = torch.cat([half[..., : len(vocabulary)] for half, vocabulary in halves], dim=-1)
        self.gathered_logits = whole[..., : self._model.head.token_count]
