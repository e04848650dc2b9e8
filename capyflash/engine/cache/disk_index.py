"""What the disk cache holds, kept in memory so that no operation's cost grows with the cache.

An entry is made of parts: its shared pages, its last page and its state. Each part is named by a
hash of the tokens that decide its content, so chats with a common start share their files.
"""

import hashlib
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterator

import msgspec

from capyflash.engine.cache.snapshot import TOKEN_BYTES, Kind, shared_pages
from capyflash.formats.kv_cache import PAGE_TOKENS

_NO_PAGE = ""


class Entry(msgspec.Struct, frozen=True):
    length: int
    kind: Kind
    parts: list[str]
    """Its shared pages, its last page and its state, without the rank's suffix."""

    @property
    def name(self) -> str:
        return self.parts[-1].removesuffix(".state")

    @property
    def last_shared_page(self) -> str:
        return self.parts[-3] if len(self.parts) > 2 else _NO_PAGE


def parts_of(key: bytes) -> list[str]:
    _, *pages = (page for page, _, _ in _shared_pages(key))
    name = _name(hashlib.sha256(key))
    return [*pages, f"{name}.last", f"{name}.state"]


def _name(digest: "hashlib._Hash") -> str:
    return digest.hexdigest()[:32]


def _shared_pages(key: bytes) -> Iterator[tuple[str, "hashlib._Hash", int]]:
    """`_NO_PAGE` and then each page's name, with the running hash and the bytes that it covers."""
    digest, hashed = hashlib.sha256(), 0
    yield _NO_PAGE, digest, hashed
    for page in range(shared_pages(len(key) // TOKEN_BYTES)):
        # With MTP a page also depends on the token that follows it.
        stop = TOKEN_BYTES * (PAGE_TOKENS * (page + 1) + 1)
        digest.update(key[hashed:stop])
        hashed = stop
        yield f"{_name(digest)}.page", digest, hashed


class DiskIndex:
    """It touches no file. Methods that free parts return them, for the caller to delete."""

    def __init__(self, state_bytes: int, page_bytes: int) -> None:
        self.entries: OrderedDict[str, Entry] = OrderedDict()
        """By name, from the least recently used."""
        self.bytes = 0
        self._state_bytes, self._page_bytes = state_bytes, page_bytes
        self._references: Counter[str] = Counter()
        self._lengths_after: defaultdict[str, Counter[int]] = defaultdict(Counter)
        """For each page, the lengths of the entries whose last shared page it is."""

    def __contains__(self, part: str) -> bool:
        return part in self._references

    def size_of(self, part: str) -> int:
        return self._state_bytes if part.endswith(".state") else self._page_bytes

    def add(self, entry: Entry) -> None:
        if entry.name not in self.entries:
            self.retain(entry.parts)
            self._lengths_after[entry.last_shared_page][entry.length] += 1
        self.entries[entry.name] = entry
        self.touch(entry.name)

    def touch(self, name: str) -> None:
        if name in self.entries:
            self.entries.move_to_end(name)

    def remove(self, name: str) -> list[str]:
        entry = self.entries.pop(name)
        self._lengths_after[entry.last_shared_page] -= Counter([entry.length])
        if not self._lengths_after[entry.last_shared_page]:
            del self._lengths_after[entry.last_shared_page]
        return self.release(entry.parts)

    def retain(self, parts: list[str]) -> None:
        self.bytes += sum(self.size_of(part) for part in parts if part not in self)
        self._references.update(parts)

    def release(self, parts: list[str]) -> list[str]:
        self._references.subtract(parts)
        freed = [part for part in parts if not self._references[part]]
        for part in freed:
            del self._references[part]
            self.bytes -= self.size_of(part)
        return freed

    def prefixes(self, key: bytes) -> list[Entry]:
        """The entries that `key` starts with, longest first."""
        found = []
        for page, digest, hashed in _shared_pages(key):
            if page != _NO_PAGE and page not in self:
                break
            for length in sorted(self._lengths_after.get(page, ())):
                if TOKEN_BYTES * length <= len(key):
                    longer = digest.copy()
                    longer.update(key[hashed : TOKEN_BYTES * length])
                    if entry := self.entries.get(_name(longer)):
                        found.append(entry)
        return found[::-1]
