"""The disk cache's files. Every method may wait for the disk. `docs/memory.md` gives the format.

A user, or another engine with the same folder, may delete any file at any time.
"""

import logging
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import msgspec

from capyflash.engine.cache.disk_index import Entry
from capyflash.engine.cache.snapshot import shared_pages
from capyflash.storage.records import write_atomically

log = logging.getLogger(__name__)

_OUR_FILE = re.compile(r"[0-9a-f]{32}\.(json|(state|last|page)\.[01])|.*\.draft")
_OUR_FOLDER = re.compile(r"v\d+-[0-9a-f]{24}")
_READ_BYTES = 2**20


class DiskFolder:
    def __init__(self, path: Path, ranks: int) -> None:
        self._path, self._ranks = path, ranks

    def paths_of(self, part: str) -> list[str]:
        """One file for each rank. This alone touches no disk."""
        return [f"{self._path}/{name}" for name in self._files_of([part])]

    def create(self) -> None:
        self._path.mkdir(mode=0o700, parents=True, exist_ok=True)

    def scan(self) -> list[Entry]:
        """The whole entries, oldest first. Deletes what a kill or a full disk left of others."""
        present, entries, needed = set(_our_files(self._path)), [], set[str]()
        descriptions = [name for name in present if name.endswith(".json")]
        for name in sorted(descriptions, key=lambda name: _last_use(f"{self._path}/{name}")):
            entry = self._read_entry(name)
            if entry and present.issuperset(files := self._files_of(entry.parts)):
                entries.append(entry)
                needed.update(files, [name])
        if dropped := len(descriptions) - len(entries):
            log.warning("dropping the disk cache's incomplete entries (%d)", dropped)
        _delete(self._path, present - needed)
        return entries

    def other_caches(self) -> dict[Path, int]:
        """The sizes of the caches of other weights or settings beside this one, newest first."""
        folders = {path for path in self._path.parent.iterdir() if _OUR_FOLDER.fullmatch(path.name)}
        return {
            folder: sum(_size(f"{folder}/{name}") for name in _our_files(folder))
            for folder in sorted(folders - {self._path}, key=_last_use, reverse=True)
        }

    def missing(self, parts: list[str]) -> list[int]:
        """The indices of the parts that lack a file. Creates the folder again if it has gone."""
        with suppress(OSError):  # The ranks' writers report a folder that cannot be used.
            self.create()
        present = (all(map(os.path.exists, self.paths_of(part))) for part in parts)
        return [index for index, is_present in enumerate(present) if not is_present]

    def describe(self, entry: Entry) -> None:
        """Writes the file by which a restart finds the entry. Its time is the entry's last use."""
        try:
            write_atomically(self._path / f"{entry.name}.json", msgspec.json.encode(entry))
        except OSError as error:
            log.warning("cannot write to the disk cache: %s", error)

    def read_ahead(self, parts: Iterable[str]) -> None:
        """Brings files into the kernel's cache, so that the ranks will not wait for the disk."""
        scratch = bytearray(_READ_BYTES)
        for name in self._files_of(parts):
            with suppress(OSError), open(f"{self._path}/{name}", "rb", buffering=0) as file:
                while file.readinto(scratch):
                    pass

    def delete(self, entry_names: list[str], parts: list[str]) -> None:
        _delete(self._path, [*(f"{name}.json" for name in entry_names), *self._files_of(parts)])

    def _files_of(self, parts: Iterable[str]) -> list[str]:
        return [f"{part}.{rank}" for part in parts for rank in range(self._ranks)]

    def _read_entry(self, name: str) -> Entry | None:
        try:
            entry = msgspec.json.decode((self._path / name).read_bytes(), type=Entry)
        except (msgspec.DecodeError, UnicodeDecodeError, FileNotFoundError):
            return None
        whole = entry.length > 0 and len(entry.parts) == shared_pages(entry.length) + 2
        return entry if whole and entry.parts[-1] == name.replace(".json", ".state") else None


def delete_cache(folder: Path) -> None:
    _delete(folder, _our_files(folder))


def _our_files(folder: Path) -> list[str]:
    try:
        return [name for name in os.listdir(folder) if _OUR_FILE.fullmatch(name)]
    except OSError:
        return []


def _delete(folder: Path, names: Iterable[str]) -> None:
    for name in names:
        with suppress(OSError):
            os.unlink(f"{folder}/{name}")


def _last_use(path: str | Path) -> float:
    try:
        return os.path.getmtime(path)
    except FileNotFoundError:
        return 0


def _size(path: str) -> int:
    try:
        return os.path.getsize(path)
    except FileNotFoundError:
        return 0
