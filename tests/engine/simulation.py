"""Ranks that compute nothing, but remember exactly which tokens every row of memory has seen."""

import zlib

from capyflash.engine.allocator import Allocator
from capyflash.engine.cache.files import Files
from capyflash.engine.cache.snapshot import as_key
from capyflash.engine.scheduler import Scheduler
from capyflash.engine.sequence import Sequence
from capyflash.ops.batch import Span, kept_columns
from capyflash.ops.draft_tree import depth_first
from capyflash.runtime import messages as m
from capyflash.runtime.settings import Settings
from capyflash.runtime.speculation import choose_speculation

TURN = 1


def digest(state, tokens):
    return zlib.crc32(as_key(tokens), state)


def next_token(state):
    """The model: any wrong or missing token in a sequence's past changes what it says."""
    return 2 + state % 1000


def reply_to(prompt, length):
    state, reply = digest(0, prompt), []
    for _ in range(length):
        reply.append(next_token(state))
        state = digest(state, reply[-1:])
    return reply


class SimulatedRanks:
    """A state is a length and a running checksum; a page holds that checksum at each position."""

    is_asynchronous = True

    def __init__(self, checks_pages=True):
        self.rows, self.tables, self.pending, self.swapped = {}, {}, {}, {}
        self.prefilled = self.passes = self.swaps = self.rounds = self.ran_ahead = 0
        self._checks_pages = checks_pages

    def run(self, step):
        match step:
            case m.Admit(seq_id):
                self.rows[m.Store.SEQUENCE, seq_id], self.tables[seq_id], self.pending[seq_id] = (
                    (0, 0, 0),
                    [],
                    [],
                )
            case m.MapPages(seq_id, first, pages):
                self.tables[seq_id][first:] = pages
            case m.Copy(moves):
                for source, target in moves:
                    self.rows[target] = self.rows[source]
            case m.SwapOut(seq_id, pages):
                self.swapped[seq_id] = [self.rows.get((m.Store.PAGE, page), ()) for page in pages]
                self.swaps += 1
            case m.SwapIn(seq_id, pages):
                saved = self.swapped.pop(seq_id)
                self.rows.update(zip([(m.Store.PAGE, p) for p in pages], saved, strict=False))
                self.tables[seq_id] = list(pages)
            case m.Commit(seq_id, start, new_tokens, skipped):
                self._commit(Span(seq_id, start, 0, len(new_tokens), skipped))
            case m.Prefill(pieces):
                assert len(pieces) == 1 or sum(len(piece.tokens) for piece in pieces) <= 256
                self.result = [self._prefill(piece) for piece in pieces]
                self.passes, self._ahead = self.passes + 1, None
            case m.Round(rows, is_under_way=True):
                self._rows, self.result = self._ahead
                assert rows == self._rows
                self.ran_ahead, self._ahead = self.ran_ahead + 1, None
            case m.Round(rows, width):
                assert all(row.count <= width for row in rows)
                self.result = [self._verify(row, step.branches) for row in rows]
                self._rows, self._ahead = rows, None
            case m.Draw(runs_ahead=True):
                (last,), (sample,) = self._rows, self.result[0].samples
                self._commit(Span(last.seq_id, last.start + 1, 0, 1))
                row = m.Row(last.seq_id, last.start + 1, sample, [sample])
                self._ahead = [row], [self._verify(row, False)]

    def finish(self):
        return self.result

    def _prefill(self, piece):
        self._commit(Span(piece.seq_id, piece.start, 0))
        states = self._consume(piece.seq_id, piece.tokens)
        for position, place in piece.cuts.items():
            if place is not None:
                self.rows[m.Store.STATE, place] = states[position - piece.start - 1]
        self.rows[m.Store.SEQUENCE, piece.seq_id] = states[-1]
        self.prefilled += len(piece.tokens)
        return m.Columns([-1], [0], [next_token(states[-1][1])], [])

    def _verify(self, row, branches):
        self.rounds += 1
        self._commit(Span(row.seq_id, row.start, 0, row.commit, row.skipped))
        tokens, parents = [row.anchor, *row.offers.tokens], [-1, *row.offers.parents]
        states = [digest(self.rows[m.Store.SEQUENCE, row.seq_id][1], [row.anchor])]
        if row.depth:  # a drafter that is right two times in three, or else has a runner-up
            tokens, parents = tokens[:1], parents[:1]
            while len(tokens) < row.count:
                sibling = branches and len(tokens) % 3 == 2
                parents.append(parents[-1] if sibling else len(tokens) - 1)
                state = states[parents[-1]]
                tokens.append(next_token(state) + ((state % 3 == 0) != sibling))
                states.append(digest(state, tokens[-1:]))
        else:
            for token, parent in zip(tokens[1:], parents[1:], strict=True):
                states.append(digest(states[parent], [token]))
        nodes, skipped = zip(*depth_first(parents), strict=True)
        self.pending[row.seq_id] = inputs = [tokens[node] for node in nodes]
        assert 64 * len(self.tables[row.seq_id]) >= row.start + len(inputs)
        return m.Columns(inputs, [*skipped], [next_token(states[node]) for node in nodes], [])

    def _commit(self, span):
        if kept := [self.pending[span.seq_id][column] for column in kept_columns(span)]:
            self.rows[m.Store.SEQUENCE, span.seq_id] = self._consume(span.seq_id, kept)[-1]
        assert self.rows[m.Store.SEQUENCE, span.seq_id][0] == span.start

    def _consume(self, seq_id, tokens):
        length, state, total = self.rows[m.Store.SEQUENCE, seq_id]
        places = [(m.Store.PAGE, page) for page in self.tables[seq_id]]
        if self._checks_pages:
            past = [value for place in places for value in self.rows.get(place, ())]
            assert sum(past[:length]) == total, "the pages belong to another prefix"
        states = []
        for position, token in enumerate(tokens, length):
            state = digest(state, [token])
            total += state
            place = places[position // 64]
            self.rows[place] = (*self.rows.get(place, ())[: position % 64], state)
            states.append((position + 1, state, total))
        return states


class Simulation:
    def __init__(self, plan, checks_pages=True, **settings):
        settings = Settings(model="", **settings)
        self.plan, self.ranks = plan, SimulatedRanks(checks_pages)
        self.allocator = Allocator(settings, plan, TURN, Files(b"", [], None), self.ranks.run)
        speculation = choose_speculation(settings, {"mtp"})
        self.scheduler = Scheduler(self.ranks, settings, speculation, self.allocator, plan, 1003)
        self._copies = speculation.copies

    def submit(self, request):
        self.scheduler.waiting.append(Sequence(request, self.plan.max_context, self._copies))
        return self.scheduler.waiting[-1]

    def drain(self):
        for _ in range(100_000):
            if self.scheduler.idle:
                return
            self.scheduler.step()
        raise AssertionError("the scheduler is stuck")
