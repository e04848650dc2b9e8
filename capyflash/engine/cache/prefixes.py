"""The snapshots in memory, and which of them are evicted."""

import math
from collections.abc import Callable, Iterator

from capyflash.engine.cache.pages import Page, PagePool
from capyflash.engine.cache.snapshot import TOKEN_BYTES, Kind, Snapshot, common_prefix, shared_pages
from capyflash.engine.jobs import Job
from capyflash.runtime import messages as m

_HISTORY_DISCOUNT = 16
_REUSE_BONUS = 8


class PrefixCache:
    """Evicts the snapshot of least worth: the tokens that it saves, divided by its age in requests.

    So a short request cannot evict a long chat, yet everything stale goes in the end. Chats that
    have come back before count for more than requests that may never return. States and pages each
    move to host memory when the GPU has no room for them, and are dropped when the host has none.
    """

    def __init__(self, plan: m.Plan, run: Callable[[m.Step], None]):
        self.pool = PagePool(plan, run)
        self.snapshots: list[Snapshot] = []
        self.capacity = plan.device_states + plan.host_states
        self.free_states = {
            m.Store.STATE: list(range(plan.device_states)),
            m.Store.HOST_STATE: list(range(plan.host_states)),
        }
        self._run = run
        self._clock = 0

    def prefixes(self, key: bytes) -> Iterator[Snapshot]:
        """Those that `key` starts with, longest first. It is lazy, as long keys compare slowly."""
        return (snapshot for snapshot in self._longest_first() if key.startswith(snapshot.key))

    def longest_common_prefix(self, key: bytes) -> int:
        """The most leading tokens that `key` has in common with any snapshot."""
        best = 0
        for snapshot in self._longest_first():
            if snapshot.length > best and key.startswith(snapshot.key[: TOKEN_BYTES * (best + 1)]):
                best = common_prefix(key, snapshot.key)
        return best

    def note_request(self, key: bytes) -> None:
        self._clock += 1
        for snapshot in self.prefixes(key):
            snapshot.last_used = self._clock

    def keep(self, key: bytes, kind: Kind, seq_id: int, pages: list[Page]) -> Snapshot | None:
        """Snapshots a running sequence, unless everything else is worth more."""
        if existing := self._find(key, kind):
            return existing
        if snapshot := self._place(key, kind, pages):
            self._run(m.Copy([((m.Store.SEQUENCE, seq_id), snapshot.state)]))
            self._add(snapshot, snapshot.state)
        return snapshot

    def open(self, key: bytes, kind: Kind, pages: list[Page]) -> Snapshot | None:
        """A snapshot on the device whose state a prefill is about to write; `add` must follow.

        Until then its place belongs to nothing in the cache, so nothing moves or evicts it.
        """
        if existing := self._find(key, kind):
            kind = existing.kind  # The new one will replace it.
        snapshot = self._place(key, kind, pages)
        if not snapshot or snapshot.state[0] is m.Store.STATE:
            return snapshot
        self.free_states[snapshot.state[0]].append(snapshot.state[1])
        return None

    def add(self, snapshot: Snapshot) -> Snapshot:
        self._replace(snapshot, snapshot.state)
        return snapshot

    def adopt(
        self,
        shapes: list[tuple[bytes, Kind, list[int]]],
        page_count: int,
        fill: Callable[[list[m.Place], list[m.Place]], Job[bool]],
    ) -> Job[bool]:
        """Adds snapshots from a file, most important first; each names its pages by number.

        `fill` reads into the places of the states that fit and of all pages, and returns whether
        it succeeded. Until then they belong to no snapshot, so nothing moves or evicts them.
        """
        pages = self.take_pages(page_count)
        states = [state for _ in shapes if (state := self._claim_state(math.inf))]
        filled = False
        try:
            filled = bool(states) and (yield from fill(states, [page.place for page in pages]))
        finally:
            for (key, kind, numbers), state in zip(shapes, states, strict=False):
                if filled:
                    own = [pages[number] for number in numbers]
                    self._replace(Snapshot(key, kind, own, last_used=self._clock), state)
                else:
                    self.free_states[state[0]].append(state[1])
            self.pool.release(pages)
        return filled

    def pages_to_restore(self, snapshot: Snapshot, total: int) -> int:
        """How many available pages a sequence of `total` needs in order to start from it."""
        shared = snapshot.pages[:-1]
        # The last page is copied, so for a moment it exists twice.
        return max(total, len(shared) + 2) - len([page for page in shared if page.users])

    def restore(self, snapshot: Snapshot, seq_id: int) -> list[Page]:
        """Copies the state into a sequence, and returns its pages. Only the last is a copy."""
        self._run(m.Copy([(snapshot.state, (m.Store.SEQUENCE, seq_id))]))
        snapshot.reused = True
        *shared, last = snapshot.pages
        on_host = [page for page in shared if not page.on_device]
        # Making room may drop this very snapshot, and so each page that is not yet in use.
        self.pool.hold([*on_host, last])
        self.pool.use([page for page in shared if page.on_device] if on_host else shared)
        self.pool.use([last] if last.on_device else [])
        (copy,) = self.take_pages(1)
        self._run(m.Copy([(last.place, copy.place)]))
        self.pool.release([last] if last.on_device else [])
        self.pool.unhold([last])
        while on_host:
            # A few at a time, so that evicted pages can take the host places of those brought in.
            count = max(1, sum(map(len, self.pool.free.values())))
            some, on_host = on_host[:count], on_host[count:]
            self._make_room(len(some))
            self.pool.move(some, m.Store.PAGE)
            self.pool.use(some)
            self.pool.unhold(some)
        return [*shared, copy]

    def take_pages(self, count: int) -> list[Page]:
        """`count` must not exceed `pool.available`."""
        self._make_room(count)
        return [self.pool.take() for _ in range(count)]

    def drop(self, snapshot: Snapshot) -> None:
        if snapshot.before_drop:
            snapshot.before_drop()
        self.snapshots.remove(snapshot)
        self.free_states[snapshot.state[0]].append(snapshot.state[1])
        self.pool.unhold(snapshot.pages)

    def _find(self, key: bytes, kind: Kind) -> Snapshot | None:
        existing = next((other for other in self.snapshots if other.key == key), None)
        if existing:
            existing.kind = min(existing.kind, kind)
        return existing

    def _place(self, key: bytes, kind: Kind, pages: list[Page]) -> Snapshot | None:
        ancestors = list(self.prefixes(key))
        if kind is Kind.PROMPT:
            self._supersede(ancestors, key)
        own = pages[: shared_pages(len(key) // TOKEN_BYTES) + 1]
        reused = any(other.reused and other.kind is not Kind.HEAD for other in ancestors)
        snapshot = Snapshot(key, kind, own, last_used=self._clock, reused=reused)
        if not (state := self._claim_state(self._worth(snapshot))):
            return None
        snapshot.state = state
        return snapshot

    def _add(self, snapshot: Snapshot, state: m.Place) -> None:
        snapshot.state = state
        self.pool.hold(snapshot.pages)
        self.snapshots.append(snapshot)

    def _replace(self, snapshot: Snapshot, state: m.Place) -> None:
        for duplicate in [other for other in self.snapshots if other.key == snapshot.key]:
            self.drop(duplicate)
        self._add(snapshot, state)

    def _supersede(self, ancestors: list[Snapshot], key: bytes) -> None:
        """A chat has moved on to `key`: its last turn is history, and replies it left out go."""
        for ancestor in ancestors:
            if ancestor.kind is Kind.PROMPT:
                for other in [s for s in self.snapshots if s.kind is Kind.REPLY]:
                    if other not in ancestors and self._parent(other) is ancestor:
                        self.drop(other)
            if ancestor.kind is not Kind.HEAD:
                ancestor.kind = Kind.HISTORY

    def _parent(self, snapshot: Snapshot) -> Snapshot | None:
        return next((other for other in self.prefixes(snapshot.key) if other is not snapshot), None)

    def _longest_first(self) -> list[Snapshot]:
        return sorted(self.snapshots, key=lambda snapshot: -len(snapshot.key))

    def _worth(self, snapshot: Snapshot) -> float:
        saved: float = snapshot.length
        if snapshot.kind >= Kind.REPLY and (parent := self._parent(snapshot)):
            saved -= parent.length
        if snapshot.kind is Kind.HISTORY:
            saved /= _HISTORY_DISCOUNT
        if snapshot.reused:
            saved *= _REUSE_BONUS
        return saved / (1 + self._clock - snapshot.last_used)

    def _claim_state(self, worth: float) -> m.Place | None:
        device, host = self.free_states[m.Store.STATE], self.free_states[m.Store.HOST_STATE]
        if not device and not host:
            worst = min(self.snapshots, key=self._worth, default=None)
            if worst is None or self._worth(worst) > worth:
                return None
            self.drop(worst)
        if device:
            return m.Store.STATE, device.pop()
        spare = (m.Store.HOST_STATE, host.pop())
        if on_device := [s for s in self.snapshots if s.state[0] is m.Store.STATE]:
            coldest = min(on_device, key=self._worth)
            self._run(m.Copy([(coldest.state, spare)]))
            coldest.state, spare = spare, coldest.state
        return spare

    def _make_room(self, count: int) -> None:
        free = self.pool.free
        while (missing := count - len(free[m.Store.PAGE])) > 0:
            # Idle pages, each with the best snapshot that holds it, from the best to the worst.
            owners: dict[Page, Snapshot] = {}
            for snapshot in sorted(self.snapshots, key=self._worth, reverse=True):
                for page in snapshot.pages:
                    if not page.users:
                        owners.setdefault(page, snapshot)
            if movable := min(missing, len(free[m.Store.HOST_PAGE])):
                on_device = [page for page in owners if page.on_device]
                self.pool.move(on_device[-movable:], m.Store.HOST_PAGE)
            else:
                self.drop(owners.popitem()[1])
