"""Who holds which slot and which pages of the cache."""

from collections.abc import Callable

from capyflash.engine.sequence import Sequence
from capyflash.ops.attention import PAGE_TOKENS
from capyflash.ops.native import ceil_div
from capyflash.runtime import messages as m


class Allocator:
    """A sequence starts with pages for its prompt and a lease on output, and grows from there.

    When the pool runs dry the youngest sequence's pages move to host memory, so the oldest can
    always finish and nothing is computed twice.
    """

    def __init__(self, slots: int, pages: int, lease: int, run: Callable[[m.Step], None]):
        self.free_slots = list(reversed(range(slots)))
        self.free_pages = list(reversed(range(pages)))
        self._lease = lease
        self._run = run

    def admit(self, sequence: Sequence) -> bool:
        output = min(sequence.limit, self._lease or sequence.limit)
        length = sequence.prompt_length + output
        if not self.free_slots or ceil_div(length, PAGE_TOKENS) > len(self.free_pages):
            return False
        sequence.slot = self.free_slots.pop()
        self._run(m.Admit(sequence.slot, sequence.request.sampling))
        return self.grow(sequence, length)

    def grow(self, sequence: Sequence, length: int) -> bool:
        """Makes room for `length` tokens, or changes nothing."""
        missing = ceil_div(length, PAGE_TOKENS) - len(sequence.pages)
        if missing > len(self.free_pages):
            return False
        if missing > 0:
            pages = self._take(missing)
            self._run(m.MapPages(sequence.slot, len(sequence.pages), pages))
            sequence.pages += pages
        return True

    def swap_out(self, sequence: Sequence) -> None:
        self._run(m.SwapOut(sequence.slot, sequence.pages))
        sequence.swapped_pages = len(sequence.pages)
        self._give_back(sequence)

    def swap_in(self, sequence: Sequence, spare: int) -> bool:
        """Brings its pages back if `spare` more would still be free."""
        if sequence.swapped_pages + spare > len(self.free_pages):
            return False
        sequence.pages, sequence.swapped_pages = self._take(sequence.swapped_pages), 0
        self._run(m.SwapIn(sequence.slot, sequence.pages))
        return True

    def release(self, sequence: Sequence) -> None:
        self._give_back(sequence)
        self.free_slots.append(sequence.slot)

    def _take(self, count: int) -> list[int]:
        return [self.free_pages.pop() for _ in range(count)]

    def _give_back(self, sequence: Sequence) -> None:
        self.free_pages += reversed(sequence.pages)
        sequence.pages = []
