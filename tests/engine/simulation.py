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
            case m.Admit(slot):
                self.rows[m.Store.SLOT, slot], self.tables[slot], self.pending[slot] = (
                    (0, 0, 0),
                    [],
                    [],
                )
            case m.MapPages(slot, first, pages):
                self.tables[slot][first:] = pages
            case m.Copy(moves):
                for source, target in moves:
                    self.rows[target] = self.rows[source]
            case m.SwapOut(slot, pages):
                self.swapped[slot] = [self.rows.get((m.Store.PAGE, page), ()) for page in pages]
                self.swaps += 1
            case m.SwapIn(slot, pages):
                saved = self.swapped.pop(slot)
                self.rows.update(zip([(m.Store.PAGE, p) for p in pages], saved, strict=False))
                self.tables[slot] = list(pages)
            case m.Commit(slot, start, fresh):
                self._commit(slot, len(fresh), start)
            case m.Prefill(slot, start, tokens):
                self._commit(slot, 0, start)
                state = self.rows[m.Store.SLOT, slot] = self._consume(slot, tokens)[-1]
                self.result = (tokens[-1:], [next_token(state[1])])
                self.prefilled += len(tokens)
            case m.Round(rows, width):
                self.result = ([], [])
                for row in rows:
                    self._commit(row.slot, row.commit, row.start)
                    inputs = [row.fresh[-1], *row.given]
                    state = digest(self.rows[m.Store.SLOT, row.slot][1], inputs)
                    for _ in range(row.wanted):  # a drafter that is right two times in three
                        inputs.append(next_token(state) + (state % 3 == 0))
                        state = digest(state, inputs[-1:])
                    self.pending[row.slot] = self._consume(row.slot, inputs)
                    padding = [0] * (width - row.count)
                    self.result[0].extend(inputs + padding)
                    self.result[1].extend(
                        [next_token(s[1]) for s in self.pending[row.slot]] + padding
                    )

    def finish(self):
        return self.result

    def _commit(self, slot, count, length):
        if count:
            self.rows[m.Store.SLOT, slot] = self.pending[slot][count - 1]
        assert self.rows[m.Store.SLOT, slot][0] == length

    def _consume(self, slot, tokens):
        length, state, total = self.rows[m.Store.SLOT, slot]
        places = [(m.Store.PAGE, page) for page in self.tables[slot]]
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
