"""Continuous batching: who is admitted, and what the next step is."""

import time
from collections import deque
from typing import Any, Protocol

from capyflash.engine.allocator import Allocator
from capyflash.engine.draft_policy import DraftPolicy
from capyflash.engine.prompt_turns import PromptTurns
from capyflash.engine.request import FinishReason
from capyflash.engine.sequence import Sequence
from capyflash.errors import CapyflashError, RequestError
from capyflash.executor.host_sampler import WholeRow
from capyflash.runtime import messages as m
from capyflash.runtime.settings import Settings
from capyflash.runtime.speculation import Speculation

_SCORED_ROWS = 32


class Executor(Protocol):
    """The part of `Ranks` that scheduling needs."""

    def run(self, step: m.Step) -> None: ...
    def finish(self) -> tuple[list[int], list[int]]: ...
    def logits(self, step: m.GatherLogits | m.ScoreRows) -> Any: ...


class Scheduler:
    """A prefill chunk holds one sequence and ends where its prompt alone decides, and rounds do
    not depend on their neighbours; so with equal cache hits a text is the same under any load.
    """

    def __init__(
        self, ranks: Executor, settings: Settings, speculation: Speculation, allocator: Allocator
    ):
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        """Oldest first. Those swapped out keep their place and their `seq_id`."""
        self.allocator = allocator
        self._ranks, self._settings, self._speculation = ranks, settings, speculation
        self._policy = DraftPolicy(speculation.depths)
        self._turns = PromptTurns(settings.prefill_chunk)
        self._ended: list[Sequence] = []
        self._decode_owed: float | None = None
        """Decode time owed to running replies before the next chunk. They always get a round."""

    @property
    def idle(self) -> bool:
        return not (self.waiting or self.running)

    def step(self) -> None:
        self._expire()
        self._retire()
        self._admit()
        resident = [s for s in self.running if not s.swapped_pages]
        readers = [s for s in resident if s.prefilling]
        decoding = [s for s in resident if not s.prefilling]
        if readers and not (decoding and self._decode_owed is not None):
            reader = self._turns.next_reader(readers)
            self._turns.charge(reader, readers[0], self._prefill(reader))
        elif decoding:
            self._round(decoding)
        self._retire()
        if self._ended:
            self._deliver()

    def fail_all(self, error: CapyflashError) -> None:
        for sequence in (*self.running, *self.waiting):
            sequence.fail(error)
        self._ended += (*self.running, *self.waiting)
        self.running.clear()
        self.waiting.clear()
        self._deliver()

    def _expire(self) -> None:
        timeout = self._settings.pending_timeout_ms
        for sequence in self.waiting:
            if time.monotonic() - sequence.arrived > timeout / 1000 and self.running:
                message = f"the request waited over {timeout} ms for its turn; try again"
                sequence.fail(RequestError(message, "request_queue_timeout"))

    def _retire(self) -> None:
        for sequence in [s for s in self.running if s.done]:
            self.allocator.release(sequence)
            self.running.remove(sequence)
            self._ended.append(sequence)
        for sequence in [s for s in self.waiting if s.done]:
            self.waiting.remove(sequence)
            self._ended.append(sequence)

    def _admit(self) -> None:
        for older, sequence in enumerate(self.running):
            # Older sequences need room to grow, or this one would be swapped out again at once.
            if sequence.swapped_pages and not self.allocator.swap_in(sequence, spare=2 * older):
                return
        if not self.allocator.free_seq_ids:
            return
        readers = [sequence for sequence in self.running if sequence.prefilling]
        first = next((s for s in self.waiting if not self._turns.should_wait(s, readers)), None)
        if first and self.allocator.admit(first):
            self.waiting.remove(first)
            self.running.append(first)
            first.note_prefill()

    def _deliver(self) -> None:
        ended, self._ended = self._ended, []
        for sequence in (*ended, *self.running):
            sequence.deliver()

    def _whole_row(self, index: int) -> WholeRow:
        return WholeRow(self._ranks.logits(m.GatherLogits(index)))

    def _prefill(self, sequence: Sequence) -> float:
        """Reads one chunk of a prompt, and returns the seconds that took."""
        started = time.perf_counter()
        chunk = self._settings.prefill_chunk
        boundary = (sequence.consumed // chunk + 1) * chunk
        stop = min(boundary, sequence.prompt_length, *(sequence.marks or ()))
        last = stop == sequence.prompt_length
        tokens = sequence.tokens[sequence.consumed : stop]
        sample = last and sequence.limit > 0
        pictures = sequence.pictures_before(stop)
        self._ranks.run(m.Prefill(sequence.seq_id, sequence.consumed, tokens, sample, pictures))
        self._deliver()
        if sequence.ngrams:
            sequence.ngrams.catch_up(stop)
        inputs, samples = self._ranks.finish()
        seconds = time.perf_counter() - started
        self._decode_owed = self._settings.decode_share * seconds
        sequence.outcome.prefill_seconds += seconds
        if score := sequence.request.prompt_logits:
            for first in range(0, len(tokens), _SCORED_ROWS):
                rows = m.ScoreRows(first, min(first + _SCORED_ROWS, len(tokens)))
                score(sequence.consumed + first, self._ranks.logits(rows))
        sequence.consumed = stop
        self.allocator.note_prefill(sequence)
        if sequence.done:
            return seconds
        sequence.note_prefill()
        if sample:
            sequence.take(inputs, samples, self._whole_row)
        elif last:
            sequence.finish(FinishReason.OUTPUT_LIMIT)
        return seconds

    def _round(self, decoding: list[Sequence]) -> None:
        started = time.perf_counter()
        host_drafts = [self._host_drafts(sequence) for sequence in decoding]
        neural = (
            s.acceptance for s, drafts in zip(decoding, host_drafts, strict=True) if not drafts
        )
        depth = self._policy.depth(neural, len(decoding))
        batch = []
        for sequence, drafts in zip(decoding, host_drafts, strict=True):
            draft_count = 0 if drafts else min(depth, sequence.remaining - 1)
            place = (sequence.seq_id, sequence.consumed, sequence.commit)
            row = m.Row(*place, sequence.new_tokens, drafts, draft_count)
            if self._make_room(sequence, row.start + row.count):
                batch.append((sequence, row))
        if not batch:
            return
        widest = max(row.count for _, row in batch)
        width = depth + 1 if widest <= depth + 1 else self._speculation.padded(widest)
        self._ranks.run(m.Round([row for _, row in batch], width, depth))
        self._deliver()
        inputs, samples = self._ranks.finish()
        seconds = time.perf_counter() - started
        if width == depth + 1:
            self._policy.observe(len(batch), depth, seconds)
        owed = (self._decode_owed or 0) - seconds
        self._decode_owed = owed if owed > 0 else None
        for index, (sequence, row) in enumerate(batch):
            sequence.settled = not sequence.done
            if sequence.settled:
                self._settle(sequence, row, index * width, inputs, samples)

    def _host_drafts(self, sequence: Sequence) -> list[int]:
        most = min(self._speculation.round_width, sequence.remaining) - 1
        if sequence.forced:
            return list(sequence.forced)[:most]
        if sequence.ngrams:
            return sequence.ngrams.propose(min(most, self._speculation.ngram_drafts))
        return []

    def _make_room(self, sequence: Sequence, length: int) -> bool:
        while not sequence.swapped_pages:
            if self.allocator.grow(sequence, length):
                return True
            self.allocator.swap_out(next(s for s in reversed(self.running) if s.pages))
        return False

    def _settle(
        self, sequence: Sequence, row: m.Row, first: int, inputs: list[int], samples: list[int]
    ) -> None:
        drafted = 0 if sequence.forced else row.count - 1
        columns = slice(first, first + row.count)
        kept = sequence.take(
            inputs[columns], samples[columns], lambda column: self._whole_row(first + column)
        )
        sequence.consumed += kept
        sequence.commit = kept
        accepted = max(0, min(kept - 1, drafted))
        sequence.outcome.rounds += 1
        sequence.outcome.drafted += drafted
        sequence.outcome.accepted += accepted
        if not row.host_drafts:
            sequence.acceptance.observe(drafted, accepted)
