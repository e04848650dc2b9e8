"""Continuous batching: who is admitted, and what the next step is."""

import time
from collections import deque

from capyflash.engine.allocator import Allocator
from capyflash.engine.drafting import Drafting
from capyflash.engine.guide import Guide
from capyflash.engine.picking import Executor, Picking
from capyflash.engine.prompt_turns import PromptTurns, Turn
from capyflash.engine.request import FinishReason
from capyflash.engine.sequence import Sequence
from capyflash.errors import CapyflashError, RequestError
from capyflash.ops.sampling import SCORED_CANDIDATES
from capyflash.runtime import messages as m
from capyflash.runtime.settings import Settings
from capyflash.runtime.speculation import Speculation

_SCORED_ROWS = 32
_LEAST_PATIENCE_SECONDS = 0.004
"""Waking a thread can take this long, however fast the model and the grammar are."""


class Scheduler:
    """A prompt is cut into pieces where it alone decides, and no kernel lets a token's bits depend
    on its neighbours; so with equal cache hits a text is the same under any load.
    """

    def __init__(
        self,
        ranks: Executor,
        settings: Settings,
        speculation: Speculation,
        allocator: Allocator,
        plan: m.Plan,
        token_count: int,
    ):
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        """Oldest first. Those swapped out keep their place and their `seq_id`."""
        self.allocator = allocator
        self._ranks, self._settings, self._token_count = ranks, settings, token_count
        self._drafting = Drafting(speculation)
        self._has_drafts = not speculation.is_plain
        self._ahead: m.Row | None = None
        """The round that the ranks have started by themselves, until another pass replaces it."""
        self._turns = PromptTurns(settings.prefill_chunk, plan.device_states)
        self._ended: list[Sequence] = []
        self._decode_owed: float | None = None
        """Decode time owed to running replies before the next chunk. They always get a round."""
        self._round_seconds = 0.0

    @property
    def idle(self) -> bool:
        return not (self.waiting or self.running)

    def step(self) -> None:
        self._expire()
        self._retire()
        self._admit()
        resident = [s for s in self.running if not s.swapped_pages and self._can_go_on(s)]
        readers = [s for s in resident if s.prefilling]
        decoding = [s for s in resident if not s.prefilling]
        if readers and not (decoding and self._decode_owed is not None):
            turns = self._turns.next_step(readers)
            self._turns.charge(turns[0].reader, readers[0], self._prefill(turns))
        elif decoding:
            self._round(decoding)
        elif guided := [s for s in (*self.running, *self.waiting) if s.guide and not s.done]:
            self._deliver()
            self._can_go_on(guided[0], _LEAST_PATIENCE_SECONDS)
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
        while self.allocator.free_seq_ids:
            readers = [sequence for sequence in self.running if sequence.prefilling]
            first = next((s for s in self.waiting if self._may_start(s, readers)), None)
            if not (first and self.allocator.admit(first)):
                return
            self.waiting.remove(first)
            self.running.append(first)
            self._start_guide(first)
            first.note_prefill()

    def _may_start(self, waiting: Sequence, readers: list[Sequence]) -> bool:
        if self._turns.should_wait(waiting, readers, self._patience):
            return False
        if waiting.request.pictures:
            self._start_guide(waiting)
        return self._can_go_on(waiting)

    def _start_guide(self, sequence: Sequence) -> None:
        if (constraint := sequence.request.constraint) and not sequence.guide:
            sequence.guide = Guide(constraint, sequence.request.stop_tokens, self._has_drafts)

    def _can_go_on(self, sequence: Sequence, patience: float = 0) -> bool:
        """A prompt's last piece waits for its mask, and so does a reply whose last was slow.

        A prompt with pictures waits before it starts, since others cannot pass it later.
        """
        if not (guide := sequence.guide):
            return True
        waits = guide.slow
        if sequence.prefilling:
            waits = bool(sequence.request.pictures) or self._turns.is_at_last_piece(sequence)
        try:
            return not waits or guide.is_ready(patience)
        except RequestError as error:
            sequence.fail(error)
            return False

    def _deliver(self) -> None:
        ended, self._ended = self._ended, []
        for sequence in ended:
            if sequence.guide:
                sequence.guide.close()
        for sequence in (*ended, *self.running):
            sequence.deliver()

    def _prefill(self, turns: list[Turn]) -> float:
        """Reads a piece of each of these prompts, and returns the seconds that took."""
        started, pieces = time.perf_counter(), []
        opened = [self.allocator.open_snapshots(turn.reader, turn.cuts) for turn in turns]
        for (reader, stop, _), snapshots in zip(turns, opened, strict=True):
            cuts = {
                at: snapshot.state[1] if snapshot else None for at, snapshot in snapshots.items()
            }
            tokens = reader.tokens[reader.consumed : stop].tolist()
            pictures = reader.pictures_before(stop)
            sample = stop == reader.prompt_length and reader.limit > 0
            scored = reader.request.prompt_logits is not None
            pieces.append(
                m.Piece(reader.seq_id, reader.consumed, tokens, sample, cuts, pictures, scored)
            )
        self._ranks.run(m.Prefill(pieces))
        self._ahead = None
        drawing = [
            t.reader if piece.sample else None for t, piece in zip(turns, pieces, strict=True)
        ]
        picking = Picking(self._ranks, drawing, 1, self._token_count)
        picking.draw(self._patience)
        self._deliver()
        results = self._ranks.finish()
        seconds = time.perf_counter() - started
        self._decode_owed = self._settings.decode_share * seconds
        for index, ((reader, stop, _), snapshots) in enumerate(zip(turns, opened, strict=True)):
            reader.outcome.prefill_seconds += seconds
            self._score_prompt(reader, stop)
            reader.consumed = stop
            self.allocator.note_prefill(reader, snapshots)
            if reader.done:
                continue
            reader.note_prefill()
            if drawing[index]:
                picking.take(index, results[index])
            elif not reader.prefilling:
                reader.finish(FinishReason.OUTPUT_LIMIT)
        return seconds

    def _score_prompt(self, reader: Sequence, stop: int) -> None:
        if score := reader.request.prompt_logits:
            count = stop - reader.consumed
            for first in range(0, count, _SCORED_ROWS):
                rows = m.ScoreRows(first, min(first + _SCORED_ROWS, count))
                score(reader.consumed + first, self._ranks.logits(rows))

    @property
    def _patience(self) -> float:
        """How long masks may take: as long as the round that they overlap, and one round more."""
        return max(2 * self._round_seconds, _LEAST_PATIENCE_SECONDS)

    def _round(self, decoding: list[Sequence]) -> None:
        started = time.perf_counter()
        effort, planned = self._drafting.plan(decoding)
        pairs = zip(decoding, planned, strict=True)
        batch = [(s, row) for s, row in pairs if self._make_room(s, row.start + row.count)]
        if not batch:
            return
        rows = [row for _, row in batch]
        shows_drafts = any(s.needs_drafts_shown and row.count > 1 for s, row in batch)
        width = self._drafting.width(effort, rows)
        may_run_ahead = self._suits_running_ahead() and self.allocator.grow(
            decoding[0], rows[0].start + 2
        )
        is_under_way, self._ahead = rows == [self._ahead], None
        step = m.Round(rows, width, effort.depth, effort.branches, shows_drafts, is_under_way)
        self._ranks.run(step)
        picking = Picking(
            self._ranks, [sequence for sequence, _ in batch], width, self._token_count
        )
        for guide in (sequence.guide for sequence, _ in batch if sequence.guide):
            guide.ask()
        if shows_drafts:
            picking.show_drafts([row.count for row in rows])
        picking.draw(self._patience, may_run_ahead)
        self._deliver()
        results = self._ranks.finish()
        seconds = time.perf_counter() - started
        if picking.waited < self._patience:
            self._drafting.observe(effort, step, seconds)
        # Waiting must not lengthen it, or a grammar that slows by degrees would set the pace.
        unhindered = min(max(self._round_seconds, seconds - picking.waited), seconds)
        self._round_seconds = unhindered if self._round_seconds else _LEAST_PATIENCE_SECONDS
        owed = (self._decode_owed or 0) - seconds
        self._decode_owed = owed if owed > 0 else None
        for index, (sequence, row) in enumerate(batch):
            columns, forced = results[index].first(row.count), bool(sequence.forced)
            self._settle(sequence, row, columns, picking.take(index, columns), forced)
        if picking.ran_ahead:
            (sequence, row), sample = batch[0], results[0].samples[0]
            sequence.commit = 0  # The ranks have committed this round, whatever comes next.
            self._ahead = m.Row(row.seq_id, row.start + 1, anchor=sample, new_tokens=[sample])

    def _suits_running_ahead(self) -> bool:
        """Whether the ranks should start the next round while the host reads this one's sample.

        A wrong guess costs a whole pass, so only a lone reply without drafts does this.
        """
        if self._has_drafts or len(self.running) > 1 or not self._ranks.is_asynchronous:
            return False
        if self.allocator.jobs.pending:  # Each slice would spend its time on waiting for the pass.
            return False
        (sequence,) = self.running
        needs_logits = (sequence.request.top_logprobs or 0) > SCORED_CANDIDATES
        return sequence.remaining > 1 and not (sequence.forced or needs_logits)

    def _make_room(self, sequence: Sequence, length: int) -> bool:
        while not sequence.swapped_pages:
            if self.allocator.grow(sequence, length):
                return True
            self.allocator.swap_out(next(s for s in reversed(self.running) if s.pages))
        return False

    def _settle(
        self, sequence: Sequence, row: m.Row, columns: m.Columns, path: list[int], forced: bool
    ) -> None:
        sequence.consumed += len(path)
        sequence.commit, sequence.skipped = len(path), columns.skipped[path[-1]] if path else 0
        sequence.settled = bool(path)
        if not path:
            return
        sequence.outcome.rounds += 1
        if not forced:
            sequence.outcome.drafted += row.count - 1
            sequence.outcome.accepted += len(path) - 1
        if row.depth or row.count == 1:
            sequence.acceptance.observe_path(columns.children(), path)
