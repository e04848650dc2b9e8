"""Gives sequences ids and pages, from the prefix cache where it can, and takes them back."""

import weakref
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

from capyflash.engine.cache.chats import Chats
from capyflash.engine.cache.disk import DiskCache
from capyflash.engine.cache.files import Files
from capyflash.engine.cache.marks import MIN_SAVED_TOKENS, choose_marks
from capyflash.engine.cache.prefixes import PrefixCache
from capyflash.engine.cache.snapshot import TOKEN_BYTES, Kind, Snapshot
from capyflash.engine.jobs import Jobs
from capyflash.engine.sequence import Sequence
from capyflash.formats.kv_cache import PAGE_TOKENS
from capyflash.runtime import messages as m
from capyflash.runtime.settings import Settings
from capyflash.sizes import ceil_div


class Allocator:
    """A sequence starts with pages for its prompt and some of its output, and grows from there.

    When the pool runs dry the youngest sequence's pages move to host memory, so the oldest can
    always finish and nothing is computed twice.
    """

    def __init__(
        self,
        settings: Settings,
        plan: m.Plan,
        turn_token: int | None,
        files: Files,
        run: Callable[[m.Step], None],
    ):
        self.free_seq_ids = list(reversed(range(settings.max_concurrency)))
        self.cache = PrefixCache(plan, run)
        self.pool = self.cache.pool
        self.jobs = Jobs()
        self.disk: DiskCache | None = None
        if settings.disk_cache_dir and settings.disk_cache_gib:
            limit = int(settings.disk_cache_gib * 2**30)
            folder = Path(settings.disk_cache_dir)
            self.disk = DiskCache(folder, limit, files, self.cache, self.jobs)
        slots = settings.max_private_continuations or max(8, 2 * settings.max_concurrency)
        slots = slots if self.cache.capacity else 0
        thread = self.jobs.new_thread() if settings.stores_files else None
        self.chats = Chats(slots, self.cache, self.disk, files, plan.max_context, thread)
        self._recalls = weakref.WeakKeyDictionary[Sequence, Future[None] | None]()
        self._settings, self._turn_token, self._run = settings, turn_token, run

    def admit(self, sequence: Sequence) -> bool:
        """Returns False while there is no room, or its prefix is still being read from disk."""
        if not self.free_seq_ids:
            return False
        output = min(sequence.limit, self._settings.kv_lease_window or sequence.limit)
        length = sequence.prompt_length + output
        pages = ceil_div(length, PAGE_TOKENS)
        caching = self.cache.capacity and not sequence.request.prompt_logits
        reusable = sequence.key[:-TOKEN_BYTES]  # The last token is computed for its logits.
        if caching and self._recalling(sequence, reusable, pages):
            return False
        start = self._best_start(reusable, pages) if caching else None
        if not start and pages > self.pool.available:
            return False
        sequence.seq_id = self.free_seq_ids.pop()
        grids = tuple((p.start, p.rows, p.columns) for p in sequence.request.pictures)
        request = sequence.request
        reads_prompt = request.sampling.repetition_penalty != 1 or self._settings.lm_head_draft
        prompt = (sequence.prompt_length, sequence.key if reads_prompt else b"")
        self._run(
            m.Admit(sequence.seq_id, request.sampling, grids, *prompt, request.penalty_window)
        )
        if caching:
            self._resume(sequence, start)
        sequence.chat = self.chats.enter(sequence.key)
        return self.grow(sequence, length)

    def grow(self, sequence: Sequence, length: int) -> bool:
        """Makes room for `length` tokens, or changes nothing."""
        held = len(sequence.pages)
        missing = ceil_div(length, PAGE_TOKENS) - held
        if missing > self.pool.available:
            return False
        if missing > 0:
            sequence.pages += self.cache.take_pages(missing)
            self._run(m.MapPages(sequence.seq_id, held, sequence.page_numbers(held)))
        return True

    def swap_out(self, sequence: Sequence) -> None:
        self._run(m.SwapOut(sequence.seq_id, sequence.page_numbers()))
        self.pool.release(sequence.pages)
        sequence.pages, sequence.swapped_pages = [], len(sequence.pages)

    def swap_in(self, sequence: Sequence, spare: int) -> bool:
        """Brings its pages back if `spare` more would still be available."""
        if sequence.swapped_pages + spare > self.pool.available:
            return False
        sequence.pages, sequence.swapped_pages = self.cache.take_pages(sequence.swapped_pages), 0
        self._run(m.SwapIn(sequence.seq_id, sequence.page_numbers()))
        return True

    def open_snapshots(self, sequence: Sequence, cuts: list[int]) -> dict[int, Snapshot | None]:
        """Finds places on the device for the snapshots that a prefill will take on its way."""
        marks, key_of = sequence.marks or {}, sequence.key_of
        return {at: self.cache.open(key_of(at), marks[at], sequence.pages) for at in cuts}

    def note_prefill(self, sequence: Sequence, opened: dict[int, Snapshot | None]) -> None:
        for at, snapshot in opened.items():
            assert sequence.marks
            kind = sequence.marks.pop(at)
            self._note_kept(sequence, snapshot and self.cache.add(snapshot), kind)
        if sequence.marks and sequence.consumed in sequence.marks:
            self._keep(sequence, sequence.marks.pop(sequence.consumed))

    def release(self, sequence: Sequence) -> None:
        if sequence.marks is not None:
            self._keep_end(sequence)
        if sequence.chat:
            self.chats.leave(sequence.chat)
        if sequence.swapped_pages:
            self._run(m.SwapIn(sequence.seq_id, []))
        self.pool.release(sequence.pages)
        sequence.pages = []
        self.free_seq_ids.append(sequence.seq_id)

    def _recalling(self, sequence: Sequence, key: bytes, pages: int) -> bool:
        """Looks in the disk cache once for each sequence, when there is first room for it."""
        if self.disk and sequence not in self._recalls and pages <= self.pool.available:
            self._recalls[sequence] = self.disk.recall(key)
        recall = self._recalls.get(sequence)
        return recall is not None and not recall.done()

    def _best_start(self, key: bytes, pages: int) -> Snapshot | None:
        for snapshot in self.cache.prefixes(key):
            if self.cache.pages_to_restore(snapshot, pages) <= self.pool.available:
                return snapshot
        return None

    def _resume(self, sequence: Sequence, start: Snapshot | None) -> None:
        self.cache.note_request(sequence.key)
        restored, common = (
            start.length if start else 0,
            self.cache.longest_common_prefix(sequence.key),
        )
        chunk = self._settings.prefill_chunk
        sequence.marks = choose_marks(sequence.key, self._turn_token, restored, common, chunk)
        sequence.consumed = sequence.outcome.cached_tokens = sequence.kept = restored
        if start:
            sequence.pages = self.cache.restore(start, sequence.seq_id)
            self._run(m.MapPages(sequence.seq_id, 0, sequence.page_numbers()))
            if self.disk:
                self.disk.offer(start)

    def _keep_end(self, sequence: Sequence) -> None:
        """Takes a snapshot after a reply, or where a cancelled prefill stopped, for the retry."""
        gain = sequence.consumed - sequence.kept
        if sequence.settled and sequence.pages and gain >= MIN_SAVED_TOKENS:
            if sequence.consumed <= sequence.prompt_length:
                self._keep(sequence, Kind.PROMPT if sequence.prefilling else Kind.REPLY)
            elif self._settings.endpoint_reuse:
                if sequence.commit:  # If the ranks ran ahead, they have committed already.
                    kept = (sequence.new_tokens, sequence.skipped)
                    self._run(m.Commit(sequence.seq_id, sequence.consumed, *kept))
                self._keep(sequence, Kind.REPLY)
        if (chat := sequence.chat) and sequence.kept and not sequence.prefilling:
            self.chats.remember(chat, sequence.key_of(sequence.kept))
            sequence.outcome.id_slot, sequence.outcome.session_digest = chat.id, chat.digest

    def _keep(self, sequence: Sequence, kind: Kind) -> None:
        key = sequence.key_of(sequence.consumed)
        self._note_kept(sequence, self.cache.keep(key, kind, sequence.seq_id, sequence.pages), kind)

    def _note_kept(self, sequence: Sequence, snapshot: Snapshot | None, kind: Kind) -> None:
        if snapshot:
            sequence.kept = snapshot.length
            if self.disk and kind is not Kind.HISTORY:
                self.disk.offer(snapshot)
