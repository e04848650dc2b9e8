"""Snapshots on disk, written and read a few pages at a time between the engine's steps."""

import hashlib
import logging
import os
from concurrent.futures import Future
from functools import partial
from pathlib import Path

from capyflash.engine.cache.disk_folder import DiskFolder, delete_cache
from capyflash.engine.cache.disk_index import DiskIndex, Entry, parts_of
from capyflash.engine.cache.files import RECORDS_PER_SLICE, Files
from capyflash.engine.cache.marks import MIN_SAVED_TOKENS
from capyflash.engine.cache.prefixes import PrefixCache
from capyflash.engine.cache.snapshot import TOKEN_BYTES, Snapshot
from capyflash.engine.jobs import Job, Jobs, Slice, batches, result_of
from capyflash.errors import SettingsError
from capyflash.runtime import messages as m

log = logging.getLogger(__name__)

VERSION = 1
_WRITE_SHARE = 0.1
"""Of the time that running requests get. Nobody waits for these writes, so it is small."""
_WRITE_ATTEMPTS = 2
_READ_SPEEDUP = 16
"""About how many tokens can be read from disk in the time that computing one takes."""


class DiskCache:
    def __init__(self, root: Path, limit: int, files: Files, memory: PrefixCache, jobs: Jobs):
        def folder_of(fingerprint: bytes) -> Path:
            return root.absolute() / f"v{VERSION}-{fingerprint.hex()[:24]}"

        # Records are tagged with their folder's fingerprint, so an earlier cache keeps its own.
        known = filter(None, (files.fingerprint, files.earlier_fingerprint))
        self._fingerprint = next(
            (f for f in known if os.path.isdir(folder_of(f))), files.fingerprint
        )
        self._folder = DiskFolder(folder_of(self._fingerprint), len(files.budgets))
        self._index = DiskIndex(sum(files.state_sizes), sum(files.page_sizes))
        self._limit, self._files, self._memory, self._jobs = limit, files, memory, jobs
        try:
            self._folder.create()
            for entry in self._folder.scan():
                self._index.add(entry)
            self._other_caches = self._folder.other_caches()
        except OSError as error:
            raise SettingsError(f"cannot use --disk-cache-dir ({error}); name another") from None
        # One thread makes every change to the folder, so they happen in the order of the index's.
        self._changes, self._reads = jobs.new_thread(), jobs.new_thread()
        self._unwritten: list[Snapshot] = []
        self._writing: Snapshot | None = None
        self._writer: Future[None] | None = None
        self._evict_to_limit()
        self._changes.submit(lambda: None).result()

    def offer(self, snapshot: Snapshot) -> None:
        """Has it written, or marked as recently used if all its files are there."""
        others = [other for other in self._unwritten if other is not snapshot]
        self._unwritten = [s for s in (*others, snapshot) if s in self._memory.snapshots]
        if self._writer is None or self._writer.done():
            self._writer = self._jobs.start(self._write_all(), _WRITE_SHARE)

    def recall(self, key: bytes) -> Future[None] | None:
        """Starts to read the longest stored prefix of `key`, unless memory has about as much."""
        return self._jobs.start(self._recall(key)) if self._worth_reading(key) else None

    def forget(self, key: bytes, spared: list[bytes]) -> Job[None]:
        """Deletes the stored prefixes of `key`, except those that also start one of `spared`."""
        while self._writing and key.startswith(self._writing.key):
            yield Slice.WAITING
        shared = {entry.name for other in spared for entry in self._index.prefixes(other)}
        self._remove([e.name for e in self._index.prefixes(key) if e.name not in shared])
        yield from self._changes_made()

    def _worth_reading(self, key: bytes) -> list[Entry]:
        in_memory = next((snapshot.length for snapshot in self._memory.prefixes(key)), 0)
        return [
            entry
            for entry in self._index.prefixes(key)
            if len(entry.parts) - 1 <= self._memory.pool.available
            and entry.length - in_memory >= max(MIN_SAVED_TOKENS, entry.length // _READ_SPEEDUP)
        ]

    def _recall(self, key: bytes) -> Job[None]:
        """A damaged entry is removed, and then the next longest is tried."""
        while entries := self._worth_reading(key):
            entry = entries[0]
            self._index.touch(entry.name)
            pages = list(range(len(entry.parts) - 1))
            prefix = key[: TOKEN_BYTES * entry.length]
            read = partial(self._read, entry.name, parts_of(prefix))
            yield from self._memory.adopt([(prefix, entry.kind, pages)], len(pages), read)
            if entry.name in self._index.entries:
                return

    def _read(
        self, name: str, parts: list[str], states: list[m.Place], pages: list[m.Place]
    ) -> Job[bool]:
        groups = list(batches(parts, RECORDS_PER_SLICE))
        read_ahead = [self._reads.submit(self._folder.read_ahead, group) for group in groups]
        places = batches([*pages, *states], RECORDS_PER_SLICE)
        for group, future, targets in zip(groups, read_ahead, places, strict=True):
            yield from result_of(future)
            if refusal := self._files.transfer(m.Import(list(map(self._record, group, targets)))):
                log.warning("a disk cache file is unusable (%s); recomputing", refusal.reason)
                bad, entries = group[refusal.record], self._index.entries.items()
                self._remove([n for n, entry in entries if n == name or bad in entry.parts])
                self._changes.submit(self._folder.delete, [], [bad])
                return False
            yield Slice.WORKED
        return True

    def _write_all(self) -> Job[None]:
        while self._unwritten:
            # The newest goes first, since it has the longest to live in memory.
            self._writing = self._unwritten.pop()
            try:
                yield from self._write(self._writing)
            finally:
                self._writing = None
            yield from self._changes_made()

    def _write(self, snapshot: Snapshot) -> Job[None]:
        entry = Entry(snapshot.length, snapshot.kind, parts_of(snapshot.key))
        too_large = sum(map(self._index.size_of, entry.parts)) > self._limit
        if too_large or snapshot not in self._memory.snapshots:
            return
        self._index.touch(entry.name)
        self._index.retain(entry.parts)
        try:
            self._evict_to_limit()
            # Only the folder knows what is there: writes can fail, and users delete files.
            missing = yield from self._changes.run(self._folder.missing, entry.parts)
            for _ in range(_WRITE_ATTEMPTS):
                if missing and (yield from self._export(snapshot, entry.parts, missing)):
                    missing = yield from self._changes.run(self._folder.missing, entry.parts)
            if not missing:
                self._index.add(entry)
                self._changes.submit(self._folder.describe, entry)
        finally:
            self._changes.submit(self._folder.delete, [], self._index.release(entry.parts))

    def _export(self, snapshot: Snapshot, parts: list[str], indices: list[int]) -> Job[bool]:
        """Returns False if the snapshot was evicted before all of it had been copied."""
        for group in batches(indices, RECORDS_PER_SLICE):
            if snapshot not in self._memory.snapshots:
                return False
            # Pages and states move between the tiers, so their places are looked up each time.
            places = [*(page.place for page in snapshot.pages), snapshot.state]
            records = [self._record(parts[index], places[index]) for index in group]
            self._files.transfer(m.Export(records, in_background=True))
            yield Slice.WORKED
            while self._files.transfer(m.Flush(0)):
                yield Slice.WAITING
        return True

    def _evict_to_limit(self) -> None:
        """Caches of other weights or settings go first, then the least recently used entries."""
        others, index = self._other_caches, self._index
        while others and index.bytes + sum(others.values()) > self._limit:
            self._changes.submit(delete_cache, others.popitem()[0])
        while index.entries and index.bytes > self._limit:
            self._remove([next(iter(index.entries))])

    def _remove(self, names: list[str]) -> None:
        freed = [part for name in names for part in self._index.remove(name)]
        self._changes.submit(self._folder.delete, names, freed)

    def _changes_made(self) -> Job[None]:
        return self._changes.run(lambda: None)

    def _record(self, part: str, place: m.Place) -> m.Record:
        tag = hashlib.sha256(self._fingerprint + part.encode()).digest()[:16]
        return m.Record(place, tag, [(path, 0) for path in self._folder.paths_of(part)])
