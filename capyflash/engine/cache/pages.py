"""Pages of keys and values, shared between running sequences and snapshots."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from capyflash.runtime import messages as m

_DEVICE = m.Store.PAGE


@dataclass(eq=False, slots=True)
class Page:
    """Written only by the sequence that took it. While any sequence uses it, it is on the GPU."""

    place: m.Place
    users: int = 1
    """How many running sequences use it."""
    holders: int = 0
    """How many snapshots hold it."""

    @property
    def on_device(self) -> bool:
        return self.place[0] is _DEVICE


class PagePool:
    """A long chat passes thousands of pages through here at each turn, so loops make few calls."""

    def __init__(self, plan: m.Plan, run: Callable[[m.Step], None]):
        self.free = {
            store: list(reversed(range(count)))
            for store, count in ((m.Store.PAGE, plan.pages), (m.Store.HOST_PAGE, plan.host_pages))
        }
        self.available = plan.pages
        """Pages on the GPU that no sequence uses: free, or only held by snapshots."""
        self._run = run

    def take(self) -> Page:
        self.available -= 1
        return Page((m.Store.PAGE, self.free[m.Store.PAGE].pop()))

    def use(self, pages: Iterable[Page]) -> None:
        for page in pages:
            self.available -= not page.users
            page.users += 1

    def release(self, pages: Iterable[Page]) -> None:
        for page in pages:
            page.users -= 1
            self.available += not page.users
            if not (page.holders or page.users):
                self._free(page)

    def hold(self, pages: Iterable[Page]) -> None:
        for page in pages:
            page.holders += 1

    def unhold(self, pages: Iterable[Page]) -> None:
        for page in pages:
            page.holders -= 1
            if not (page.holders or page.users):
                self._free(page)

    def move(self, pages: list[Page], store: m.Store) -> None:
        targets = [(store, self.free[store].pop()) for _ in pages]
        if pages:
            self._run(m.Copy([(page.place, to) for page, to in zip(pages, targets, strict=True)]))
        for page, target in zip(pages, targets, strict=True):
            self._free(page)
            page.place = target

    def _free(self, page: Page) -> None:
        self.free[page.place[0]].append(page.place[1])
