"""Kept chats under small numbers: the slots of the HTTP routes."""

import hashlib
import itertools
import time
from dataclasses import dataclass
from pathlib import Path

from capyflash.engine.cache import slot_file
from capyflash.engine.cache.disk import DiskCache
from capyflash.engine.cache.files import Files
from capyflash.engine.cache.prefixes import PrefixCache
from capyflash.engine.cache.snapshot import TOKEN_BYTES, Kind, Snapshot
from capyflash.errors import RequestError

_SAVED_SNAPSHOTS = 4


@dataclass(frozen=True)
class SlotInfo:
    id: int
    is_processing: bool
    retained: bool
    session_digest: str | None
    n_ctx: int
    n_prompt_tokens: int
    checkpoints: int


@dataclass(frozen=True)
class Transfer:
    tokens: int
    bytes: int
    session_digest: str
    seconds: float


@dataclass(eq=False)
class Chat:
    """A name for some tokens. It pins nothing: its snapshots compete like any others."""

    id: int
    key: bytes = b""
    stem: bytes = b""
    """What its next turn will start with, even if the last reply is rewritten."""
    running: int = 0
    used: int = 0

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.key).hexdigest()[:16]


class Chats:
    def __init__(
        self, count: int, cache: PrefixCache, disk: DiskCache | None, files: Files, max_context: int
    ):
        self._chats = [Chat(number) for number in range(count)]
        self._cache, self._files, self._max_context = cache, files, max_context
        self._disk = disk
        self._clock = itertools.count(1)

    def continued_by(self, key: bytes) -> Chat | None:
        chats = [chat for chat in self._chats if chat.stem and key.startswith(chat.stem)]
        return max(chats, key=lambda chat: len(chat.stem), default=None)

    def remember(self, chat: Chat | None, key: bytes) -> Chat:
        chat = chat or min(self._chats, key=lambda chat: (chat.running, chat.used))
        before = (s.key for s in self._cache.prefixes(key) if s.kind is Kind.PROMPT)
        chat.key, chat.stem, chat.used = key, next(before, key), next(self._clock)
        return chat

    def describe(self) -> list[SlotInfo]:
        return [
            SlotInfo(
                chat.id,
                is_processing=chat.running > 0,
                retained=bool(snapshots := self._snapshots(chat)),
                session_digest=chat.digest if snapshots else None,
                n_ctx=self._max_context,
                n_prompt_tokens=snapshots[0].length if snapshots else 0,
                checkpoints=len(snapshots),
            )
            for chat in self._chats
        ]

    def save(self, number: int, path: Path, if_digest: str | None) -> Transfer:
        started, chat = time.perf_counter(), self._idle(number)
        if if_digest is not None and if_digest != chat.digest:
            raise RequestError(f"slot {number} holds another chat now", "slot_session_mismatch")
        if not (snapshots := self._snapshots(chat)):
            raise RequestError(f"slot {number} holds nothing to save", "slot_save_failed")
        longest, *others = snapshots
        chosen = [longest, *sorted(others, key=lambda snapshot: snapshot.kind)][:_SAVED_SNAPSHOTS]
        size = slot_file.save(path, chosen, self._files)
        return Transfer(longest.length, size, chat.digest, time.perf_counter() - started)

    def restore(self, number: int, path: Path) -> Transfer:
        started, chat = time.perf_counter(), self._idle(number)
        key, size = slot_file.restore(path, self._cache, self._files)
        self.remember(chat, key)
        return Transfer(len(key) // TOKEN_BYTES, size, chat.digest, time.perf_counter() - started)

    def erase(self, number: int) -> int:
        """Drops the chat's own snapshots, and keeps what it shares; returns its tokens."""
        chat = self._idle(number)
        snapshots, others = self._snapshots(chat), [c for c in self._chats if c is not chat]
        for snapshot in snapshots:
            if not any(other.key.startswith(snapshot.key) for other in others):
                self._cache.drop(snapshot)
        if self._disk:
            self._disk.forget(chat.key, [other.key for other in others])
        chat.key, chat.stem, chat.used = b"", b"", 0
        return snapshots[0].length if snapshots else 0

    def _snapshots(self, chat: Chat) -> list[Snapshot]:
        snapshots = self._cache.prefixes(chat.key)
        return snapshots if snapshots and len(snapshots[0].key) >= len(chat.stem) else []

    def _idle(self, number: int) -> Chat:
        if not 0 <= number < len(self._chats):
            raise RequestError(f"there is no slot {number}; see GET /slots", "invalid_slot")
        if self._chats[number].running:
            raise RequestError(f"slot {number} is answering; try again", "slot_busy")
        return self._chats[number]
