"""A chat's snapshots as one file that a user can keep. `docs/memory.md` gives the format."""

import contextlib
import fcntl
import hashlib
import os
import struct
import tempfile
import zlib
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

import msgspec

from capyflash.engine.cache.files import RECORDS_PER_SLICE, Files
from capyflash.engine.cache.pages import Page
from capyflash.engine.cache.prefixes import PrefixCache
from capyflash.engine.cache.snapshot import TOKEN_BYTES, Kind, Snapshot, shared_pages
from capyflash.engine.jobs import FileThread, Job, Slice, batches
from capyflash.errors import RequestError
from capyflash.runtime import messages as m
from capyflash.storage.records import read_record

MAGIC = b"CAPYSLOT"
VERSION = 1
_HEADER = struct.Struct("<8sIII")
_LARGEST_INDEX = 64 << 20
_DRAFT_PREFIX, _DRAFT_SUFFIX = ".capyflash-", ".draft"


class Index(msgspec.Struct, frozen=True):
    fingerprint: bytes
    key: bytes
    snapshots: list[tuple[int, Kind, list[int]]]
    """Length, kind and page numbers of each, the most important first."""
    pages: int


def save(path: Path, snapshots: list[Snapshot], files: Files, thread: FileThread) -> Job[int]:
    """The first snapshot is the longest and starts with the others. Returns the file's size."""
    pages = list(dict.fromkeys(page for snapshot in snapshots for page in snapshot.pages))
    numbers = {page: number for number, page in enumerate(pages)}
    shapes = [(s.length, s.kind, [numbers[page] for page in s.pages]) for s in snapshots]
    index = Index(files.fingerprint, snapshots[0].key, shapes, len(pages))
    encoded = msgspec.msgpack.encode(index)
    try:
        descriptor, draft = tempfile.mkstemp(_DRAFT_SUFFIX, _DRAFT_PREFIX, path.parent)
        file = open(descriptor, "wb")  # noqa: SIM115
        try:
            with contextlib.suppress(OSError):  # Not every file system has locks.
                fcntl.flock(file, fcntl.LOCK_EX)
            file.write(_HEADER.pack(MAGIC, VERSION, len(encoded), zlib.crc32(encoded)) + encoded)
            places = ([s.state for s in snapshots], [page.place for page in pages])
            records = _records(draft, encoded, index, files, *places)
            yield from _export(records, snapshots, pages, files)
            yield from thread.run(_publish, file, draft, path)
        except BaseException:
            thread.submit(_abandon, file, draft)
            raise
    except OSError as error:
        reason = error.strerror or error
        raise RequestError(f"cannot write the slot file: {reason}", "slot_save_failed") from None
    return _size(encoded, index, files)


def _export(
    records: list[m.Record], snapshots: list[Snapshot], pages: list[Page], files: Files
) -> Job[None]:
    """Writes a slice at a time, or all the rest at once if a snapshot is about to be evicted."""
    sources: list[Snapshot | Page] = [*snapshots, *pages]
    slices = deque(_slices(len(snapshots), len(pages)))
    refusals = []

    def write_slice() -> None:
        # Pages and states move between the tiers, so their places are looked up only now.
        moved = [
            m.Record(_place(sources[i]), records[i].tag, records[i].targets) for i in slices[0]
        ]
        slices.popleft()
        if refusal := files.transfer(m.Export(moved, in_background=False)):
            refusals.append(refusal)
            slices.clear()

    def write_the_rest() -> None:
        while slices:
            write_slice()

    for snapshot in snapshots:
        snapshot.before_drop = write_the_rest
    try:
        while slices:
            write_slice()
            yield Slice.WORKED
    finally:
        for snapshot in snapshots:
            snapshot.before_drop = None
    if refusals:
        raise OSError(refusals[0].reason)


def _slices(states: int, pages: int) -> list[Sequence[int]]:
    """Indices of the records to move together. A state is large, so each goes alone."""
    return [*batches(range(states), 1), *batches(range(states, states + pages), RECORDS_PER_SLICE)]


def _place(source: Snapshot | Page) -> m.Place:
    return source.state if isinstance(source, Snapshot) else source.place


def _publish(file: BinaryIO, draft: str, path: Path) -> None:
    with file:
        file.flush()
        os.fsync(file)
        os.replace(draft, path)


def _abandon(file: BinaryIO, draft: str) -> None:
    with contextlib.suppress(OSError), file:
        os.unlink(draft)


def delete_drafts(folder: Path) -> None:
    """Deletes what killed saves left behind. A save that is under way holds its draft's lock."""
    for draft in folder.glob(f"{_DRAFT_PREFIX}*{_DRAFT_SUFFIX}"):
        with contextlib.suppress(OSError), draft.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            draft.unlink()


def restore(
    path: Path, cache: PrefixCache, files: Files, thread: FileThread
) -> Job[tuple[bytes, int]]:
    """Adds the file's snapshots to the cache; returns its tokens and its size."""
    try:
        encoded, index = yield from thread.run(_read_index, path, files)
        yield from thread.run(_verify, path, encoded, index, files)
    except OSError as error:
        raise _refused(error.strerror or str(error)) from None

    def fill(states: list[m.Place], pages: list[m.Place]) -> Job[bool]:
        records = _records(str(path), encoded, index, files, states, pages)
        for indices in _slices(len(states), len(pages)):
            if refusal := files.transfer(m.Import([records[i] for i in indices])):
                raise _refused(refusal.reason)
            yield Slice.WORKED
        return True

    shapes = [(index.key[: TOKEN_BYTES * n], kind, pages) for n, kind, pages in index.snapshots]
    fits = index.pages <= cache.pool.available
    if not (fits and (yield from cache.adopt(shapes, index.pages, fill))):
        raise _refused("it does not fit the free KV cache; retry when idle or raise --kv-capacity")
    return index.key, _size(encoded, index, files)


def _refused(reason: str) -> RequestError:
    return RequestError(f"cannot restore the slot file: {reason}", "slot_restore_failed")


def _read_index(path: Path, files: Files) -> tuple[bytes, Index]:
    if not path.is_file():
        raise _refused("there is no such file")
    with path.open("rb") as file:
        magic, version, size, checksum = _HEADER.unpack(file.read(_HEADER.size).ljust(_HEADER.size))
        if magic != MAGIC:
            raise _refused("capyflash did not write it")
        if version != VERSION:
            raise _refused(f"it has format version {version}; upgrade capyflash")
        encoded = file.read(min(size, _LARGEST_INDEX))
    damaged = _refused("it is cut short or damaged")
    try:
        index = msgspec.msgpack.decode(encoded, type=Index)
    except (msgspec.DecodeError, UnicodeDecodeError):
        raise damaged from None
    if zlib.crc32(encoded) != checksum or not index.snapshots:
        raise damaged
    if index.fingerprint not in (files.fingerprint, files.earlier_fingerprint):
        raise _refused("it was saved with other weights or settings")
    for length, _, pages in index.snapshots:
        if (
            not 0 < length <= len(index.key) // TOKEN_BYTES
            or len(pages) != shared_pages(length) + 1
        ):
            raise damaged
        if len(set(pages)) < len(pages) or not 0 <= min(pages) <= max(pages) < index.pages:
            raise damaged
    if path.stat().st_size != _size(encoded, index, files):
        raise damaged
    return encoded, index


def _verify(path: Path, encoded: bytes, index: Index, files: Files) -> None:
    """Reads everything once before the cache evicts anything to make room for it.

    That also leaves the file in the kernel's cache, so the ranks will not wait for the disk.
    """
    states, pages = [(m.Store.STATE, 0)] * len(index.snapshots), [(m.Store.PAGE, 0)] * index.pages
    for record in _records(str(path), encoded, index, files, states, pages):
        for rank, (budget, target) in enumerate(zip(files.budgets, record.targets, strict=True)):
            size = budget.per_state if record.place[0] is m.Store.STATE else budget.per_page
            read_record(*target, record.tag, rank, size)


def _size(encoded: bytes, index: Index, files: Files) -> int:
    states = len(index.snapshots) * sum(files.state_sizes)
    return _HEADER.size + len(encoded) + states + index.pages * sum(files.page_sizes)


def _records(
    path: str,
    encoded: bytes,
    index: Index,
    files: Files,
    states: list[m.Place],
    pages: list[m.Place],
) -> list[m.Record]:
    """All states, then all pages; within each, rank after rank."""
    identity = hashlib.sha256(encoded).digest()[:8]
    first_state = _HEADER.size + len(encoded)
    first_page = first_state + len(index.snapshots) * sum(files.state_sizes)
    records = []
    for first, sizes, places in (
        (first_state, files.state_sizes, states),
        (first_page, files.page_sizes, pages),
    ):
        for number, place in enumerate(places):
            start = first + number * sum(sizes)
            targets = [(path, start + sum(sizes[:rank])) for rank in range(len(sizes))]
            records.append(m.Record(place, identity + start.to_bytes(8, "little"), targets))
    return records
