"""Ranks that compute nothing, but remember exactly which tokens every row of memory has seen."""

import zlib

from capyflash.engine.allocator import Allocator
from capyflash.engine.cache.files import Files
from capyflash.engine.cache.snapshot import as_key
from capyflash.engine.scheduler import Scheduler
from capyflash.engine.sequence import Sequence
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

    def __init__(self, checks_pages=True):
        self.rows, self.tables, self.pending, self.swapped = {}, {}, {}, {}
        self.prefilled = self.swaps = 0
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
            case m.Commit(seq_id, start, new_tokens):
                self._commit(seq_id, len(new_tokens), start)
            case m.Prefill(seq_id, start, tokens):
                self._commit(seq_id, 0, start)
                state = self.rows[m.Store.SEQUENCE, seq_id] = self._consume(seq_id, tokens)[-1]
                self.result = (tokens[-1:], [next_token(state[1])])
                self.prefilled += len(tokens)
            case m.Round(rows, width):
                self.result = ([], [])
                for row in rows:
                    self._commit(row.seq_id, row.commit, row.start)
                    inputs = [row.new_tokens[-1], *row.host_drafts]
                    state = digest(self.rows[m.Store.SEQUENCE, row.seq_id][1], inputs)
                    for _ in range(row.draft_count):  # a drafter that is right two times in three
                        inputs.append(next_token(state) + (state % 3 == 0))
                        state = digest(state, inputs[-1:])
                    self.pending[row.seq_id] = self._consume(row.seq_id, inputs)
                    padding = [0] * (width - row.count)
                    self.result[0].extend(inputs + padding)
                    self.result[1].extend(
                        [next_token(s[1]) for s in self.pending[row.seq_id]] + padding
                    )

    def finish(self):
        return self.result

    def _commit(self, seq_id, count, length):
        if count:
            self.rows[m.Store.SEQUENCE, seq_id] = self.pending[seq_id][count - 1]
        assert self.rows[m.Store.SEQUENCE, seq_id][0] == length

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
        self.scheduler = Scheduler(self.ranks, settings, speculation, self.allocator)
        self._matches = (4,) if speculation.ngram_drafts else ()

    def submit(self, request):
        self.scheduler.waiting.append(Sequence(request, self.plan.max_context, self._matches))
        return self.scheduler.waiting[-1]

    def drain(self):
        for _ in range(100_000):
            if self.scheduler.idle:
                return
            self.scheduler.step()
        raise AssertionError("the scheduler is stuck")
