"""Snapshots on disk, written a little at a time while the engine is idle.

Every file is named by a hash of the tokens that decide its content, so a chat's next turn writes
only its new pages. `docs/memory.md` gives the format.
"""

import contextlib
import hashlib
import logging
import os
import re
import time
from collections import Counter, deque
from pathlib import Path

import msgspec

from capyflash.engine.cache.files import Files
from capyflash.engine.cache.marks import LEAST_GAIN
from capyflash.engine.cache.prefixes import PrefixCache
from capyflash.engine.cache.snapshot import TOKEN_BYTES, Kind, Snapshot, shared_pages
from capyflash.errors import SettingsError
from capyflash.ops.attention import PAGE_TOKENS
from capyflash.runtime import messages as m
from capyflash.storage.records import write_atomically

log = logging.getLogger(__name__)

VERSION = 1
_OURS = re.compile(r"[0-9a-f]{32}\.(json|(state|last|page)\.[01])|.*\.draft")
_FOLDER = re.compile(r"v\d+-[0-9a-f]{24}")
_PAGES_PER_TURN = 8
_READING_IS_CHEAPER_BY = 16


class Entry(msgspec.Struct, frozen=True):
    length: int
    kind: Kind
    parts: list[str]
    """Its shared pages, its last page and its state, without the rank's suffix."""


def _name(digest: "hashlib._Hash") -> str:
    return digest.hexdigest()[:32]


def _parts(key: bytes) -> list[str]:
    digest, done, parts = hashlib.sha256(), 0, []
    for page in range(shared_pages(len(key) // TOKEN_BYTES)):
        # With MTP a page also depends on the token that follows it.
        stop = TOKEN_BYTES * (PAGE_TOKENS * (page + 1) + 1)
        digest.update(key[done:stop])
        done = stop
        parts.append(f"{_name(digest)}.page")
    digest.update(key[done:])
    return [*parts, f"{_name(digest)}.last", f"{_name(digest)}.state"]


class DiskCache:
    def __init__(self, root: Path, limit: int, files: Files, memory: PrefixCache):
        self._folder = root.absolute() / f"v{VERSION}-{files.fingerprint.hex()[:24]}"
        self._limit, self._files, self._memory = limit, files, memory
        self._entries: dict[str, Entry] = {}
        """From the least recently used."""
        self._holders: Counter[str] = Counter()
        self._others: dict[Path, int] = {}
        """Sizes of the other caches in the same root, from the newest."""
        self._queue: deque[Snapshot] = deque()
        self._writing: tuple[Snapshot, list[str]] | None = None
        self._unwritten: list[int] = []
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._scan()
        except OSError as error:
            raise SettingsError(f"cannot use --disk-cache-dir ({error}); name another") from None

    @property
    def busy(self) -> bool:
        return bool(self._queue or self._writing)

    def offer(self, snapshot: Snapshot) -> None:
        self._queue = deque(s for s in (*self._queue, snapshot) if s in self._memory.snapshots)

    def write_some(self) -> None:
        """A few milliseconds of work, so that an arriving request does not wait."""
        if not self._writing:
            self._begin(self._queue.popleft())
            return
        snapshot, parts = self._writing
        if snapshot not in self._memory.snapshots:
            self._release(parts)
            self._writing = None
            return
        places = [*(page.place for page in snapshot.pages), snapshot.state]
        turn, self._unwritten = self._unwritten[:_PAGES_PER_TURN], self._unwritten[_PAGES_PER_TURN:]
        records = [self._record(parts[i], places[i]) for i in turn]
        self._files.transfer(m.Export(records, in_background=True))
        if not self._unwritten:
            name, self._writing = parts[-1].partition(".")[0], None
            self._entries[name] = entry = Entry(snapshot.length, snapshot.kind, parts)
            # The writer has reported a full disk, and a restart will simply not find this entry.
            with contextlib.suppress(OSError):
                write_atomically(self._folder / f"{name}.json", msgspec.json.encode(entry))

    def finish(self, seconds: float) -> None:
        """Writes what it can in that time, the latest snapshots first."""
        deadline = time.monotonic() + seconds
        self._queue.reverse()
        while self.busy and time.monotonic() < deadline:
            self.write_some()
        self._files.transfer(m.Flush(max(0.0, deadline - time.monotonic())))

    def forget(self, key: bytes, spared: list[bytes]) -> None:
        """Deletes the stored prefixes of `key`, but for those that start one of `spared`."""
        self._files.transfer(m.Flush(None))
        for name in set(self._matches(key)).difference(*map(self._matches, spared)):
            if name in self._entries:
                self._remove(name)

    def recall(self, key: bytes) -> None:
        """Brings the longest stored prefix of `key` into memory, unless that has about as much."""
        for name in self._matches(key):
            entry = self._entries.get(name)
            if entry is None or len(entry.parts) - 1 > self._memory.pool.available:
                continue
            self._entries[name] = self._entries.pop(name)
            with contextlib.suppress(OSError):
                os.utime(self._folder / f"{name}.json")
            held = next((snapshot.length for snapshot in self._memory.prefixes(key)), 0)
            if entry.length - held < max(LEAST_GAIN, entry.length // _READING_IS_CHEAPER_BY):
                return
            if self._read(entry, key[: TOKEN_BYTES * entry.length]):
                return

    def _matches(self, key: bytes) -> list[str]:
        digest, done, names = hashlib.sha256(), 0, []
        for stop in sorted({TOKEN_BYTES * entry.length for entry in self._entries.values()}):
            if stop <= len(key):
                digest.update(key[done:stop])
                done = stop
                names.append(_name(digest))
        return names[::-1]

    def _read(self, entry: Entry, key: bytes) -> bool:
        parts = _parts(key)

        def fill(states: list[m.Place], pages: list[m.Place]) -> bool:
            records = list(map(self._record, parts, [*pages, *states]))
            self._files.transfer(m.Flush(None))
            if refusal := self._files.transfer(m.Import(records)):
                log.warning("a disk cache file is unusable (%s); recomputing", refusal.reason)
                bad = parts[refusal.record]
                for name in [n for n, other in self._entries.items() if bad in other.parts]:
                    self._remove(name)
            return not refusal

        pages = list(range(len(parts) - 1))
        return self._memory.adopt([(key, entry.kind, pages)], len(pages), fill)

    def _begin(self, snapshot: Snapshot) -> None:
        parts = _parts(snapshot.key)
        if self._size(parts) > self._limit:
            return
        # A write may have failed, so only the folder knows what is there.
        present = {path.name for path in _our_files(self._folder)}
        lacking = [not all(path.name in present for path in self._paths(part)) for part in parts]
        known = (name := parts[-1].partition(".")[0]) in self._entries
        if known and not any(lacking):
            return
        self._holders.update(parts)
        if known:
            self._remove(name)
        self._unwritten = [index for index, lacks in enumerate(lacking) if lacks]
        self._writing = (snapshot, parts)
        self._shrink()

    def _shrink(self) -> None:
        """Caches of other weights or settings go first, then the least recently used entries."""

        def too_large() -> bool:
            return self._size(list(self._holders)) + sum(self._others.values()) > self._limit

        if too_large():
            self._files.transfer(m.Flush(None))  # or a file could land after it was deleted
        while self._others and too_large():
            for path in _our_files(self._others.popitem()[0]):
                _delete(path)
        while self._entries and too_large():
            self._remove(next(iter(self._entries)))

    def _size(self, parts: list[str]) -> int:
        states = sum(part.endswith(".state") for part in parts)
        state, page = sum(self._files.state_sizes), sum(self._files.page_sizes)
        return states * state + (len(parts) - states) * page

    def _paths(self, part: str) -> list[Path]:
        return [self._folder / f"{part}.{rank}" for rank in range(len(self._files.budgets))]

    def _record(self, part: str, place: m.Place) -> m.Record:
        tag = hashlib.sha256(self._files.fingerprint + part.encode()).digest()[:16]
        return m.Record(place, tag, [(str(path), 0) for path in self._paths(part)])

    def _remove(self, name: str) -> None:
        _delete(self._folder / f"{name}.json")
        self._release(self._entries.pop(name).parts)

    def _release(self, parts: list[str]) -> None:
        self._holders.subtract(parts)
        for part in parts:
            if not self._holders[part]:
                del self._holders[part]
                for path in self._paths(part):
                    _delete(path)

    def _scan(self) -> None:
        """Finds the whole entries, and deletes what a kill or a full disk left of others."""
        present = set(_our_files(self._folder))
        wanted = set()
        for path in sorted((p for p in present if p.suffix == ".json"), key=_last_use):
            try:
                entry = msgspec.json.decode(path.read_bytes(), type=Entry)
            except (msgspec.DecodeError, FileNotFoundError):
                entry = Entry(0, Kind.HISTORY, [])
            needed = {file for part in entry.parts for file in self._paths(part)}
            whole = entry.length > 0 and len(entry.parts) == shared_pages(entry.length) + 2
            if not whole or entry.parts[-1] != f"{path.stem}.state" or not needed <= present:
                log.warning("the disk cache entry %s is incomplete; dropping it", path.stem)
                continue
            self._entries[path.stem] = entry
            self._holders.update(entry.parts)
            wanted |= needed | {path}
        for path in present - wanted:
            _delete(path)
        folders = {path for path in self._folder.parent.iterdir() if _FOLDER.fullmatch(path.name)}
        for folder in sorted(folders - {self._folder}, key=_last_use, reverse=True):
            self._others[folder] = sum(map(_size_on_disk, _our_files(folder)))
        self._shrink()


def _our_files(folder: Path) -> list[Path]:
    try:
        return [path for path in folder.iterdir() if _OURS.fullmatch(path.name)]
    except OSError:
        return []


def _last_use(path: Path) -> float:
    return status.st_mtime if (status := _status(path)) else 0


def _size_on_disk(path: Path) -> int:
    return status.st_size if (status := _status(path)) else 0


def _status(path: Path) -> os.stat_result | None:
    """None if another engine with the same folder has just renamed or deleted it."""
    try:
        return path.stat()
    except FileNotFoundError:
        return None


def _delete(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
