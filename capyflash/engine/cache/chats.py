"""Slots: the numbers by which the HTTP routes name the chats in the prefix cache."""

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
from capyflash.engine.jobs import FileThread, Job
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
    """What one slot names. It pins nothing: its snapshots are evicted like any others."""

    id: int
    key: bytes = b""
    stem: bytes = b""
    """What its next turn will start with, even if the last reply is rewritten."""
    running: int = 0
    """How many requests, or restores, are using the slot."""
    prompt_tokens: int = 0
    """The length of the latest of those requests."""
    being_replaced: bool = False
    """A new chat is running in the slot, and takes it over if it leaves a snapshot."""
    last_used: int = 0

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.key).hexdigest()[:16]


class Chats:
    def __init__(
        self,
        count: int,
        cache: PrefixCache,
        disk: DiskCache | None,
        files: Files,
        max_context: int,
        thread: FileThread | None,
    ):
        """Without a `thread` for the files, slots cannot be saved or restored."""
        self._chats = [Chat(number) for number in range(count)]
        self._cache, self._files, self._max_context = cache, files, max_context
        self._disk, self._thread = disk, thread
        self._clock = itertools.count(1)

    def enter(self, key: bytes) -> Chat | None:
        """The slot for a request: that of the chat it continues, or the least recently used."""
        if not self._chats:
            return None
        named = (chat for chat in self._chats if chat.stem and not chat.being_replaced)
        continued = [chat for chat in named if key.startswith(chat.stem)]
        if continued:
            chat = max(continued, key=lambda chat: len(chat.stem))
        else:
            chat = min(self._chats, key=lambda chat: (chat.running, chat.last_used))
            chat.being_replaced = True
        chat.running += 1
        chat.prompt_tokens = len(key) // TOKEN_BYTES
        return chat

    def leave(self, chat: Chat) -> None:
        chat.running -= 1
        if not chat.running:
            chat.being_replaced, chat.prompt_tokens = False, 0

    def remember(self, chat: Chat, key: bytes) -> None:
        before = (s.key for s in self._cache.prefixes(key) if s.kind is Kind.PROMPT)
        chat.key, chat.stem, chat.last_used = key, next(before, key), next(self._clock)

    def describe(self) -> list[SlotInfo]:
        return [
            SlotInfo(
                chat.id,
                is_processing=chat.running > 0,
                retained=bool(snapshots := self._snapshots(chat)),
                session_digest=chat.digest if snapshots else None,
                n_ctx=self._max_context,
                n_prompt_tokens=chat.prompt_tokens or (snapshots[0].length if snapshots else 0),
                checkpoints=len(snapshots),
            )
            for chat in self._chats
        ]

    def save(self, number: int, path: Path, if_digest: str | None) -> Job[Transfer]:
        started, thread, chat = time.perf_counter(), self._file_thread(), self._idle(number)
        if if_digest is not None and if_digest != chat.digest:
            raise RequestError(f"slot {number} holds another chat now", "slot_session_mismatch")
        if not (snapshots := self._snapshots(chat)):
            raise RequestError(f"slot {number} holds nothing to save", "slot_save_failed")
        longest, *others = snapshots
        chosen = [longest, *sorted(others, key=lambda snapshot: snapshot.kind)][:_SAVED_SNAPSHOTS]
        digest = chat.digest  # The chat may move on during the save.
        size = yield from slot_file.save(path, chosen, self._files, thread)
        return Transfer(longest.length, size, digest, time.perf_counter() - started)

    def restore(self, number: int, path: Path) -> Job[Transfer]:
        started, thread, chat = time.perf_counter(), self._file_thread(), self._idle(number)
        chat.running += 1
        try:
            key, size = yield from slot_file.restore(path, self._cache, self._files, thread)
        finally:
            self.leave(chat)
        self.remember(chat, key)
        return Transfer(len(key) // TOKEN_BYTES, size, chat.digest, time.perf_counter() - started)

    def erase(self, number: int) -> Job[int]:
        """Drops the snapshots that no other slot shares; returns the chat's length."""
        chat = self._idle(number)
        snapshots, others = self._snapshots(chat), [c for c in self._chats if c is not chat]
        for snapshot in snapshots:
            if not any(other.key.startswith(snapshot.key) for other in others):
                self._cache.drop(snapshot)
        key, chat.key, chat.stem, chat.last_used = chat.key, b"", b"", 0
        if self._disk:
            yield from self._disk.forget(key, [other.key for other in others])
        return snapshots[0].length if snapshots else 0

    def _snapshots(self, chat: Chat) -> list[Snapshot]:
        snapshots = list(self._cache.prefixes(chat.key))
        return snapshots if snapshots and len(snapshots[0].key) >= len(chat.stem) else []

    def _file_thread(self) -> FileThread:
        if self._thread is None:
            raise RequestError("slot files need --slot-save-path", "slot_persistence_disabled")
        return self._thread

    def _idle(self, number: int) -> Chat:
        if not 0 <= number < len(self._chats):
            raise RequestError(f"there is no slot {number}; see GET /slots", "invalid_slot")
        if self._chats[number].running:
            raise RequestError(f"slot {number} is answering; try again", "slot_busy")
        return self._chats[number]
