"""Which prompts may be read side by side, and whose chunk comes next."""

from weakref import WeakKeyDictionary

from capyflash.engine.cache.marks import fork_mark
from capyflash.engine.cache.snapshot import TOKEN_BYTES, Kind, common_prefix
from capyflash.engine.sequence import Sequence


class PromptTurns:
    """The oldest prompt and the shortest get equal time, so that neither can starve the other."""

    def __init__(self, chunk: int):
        self._chunk = chunk
        self._owed_to_shortest = 0.0
        self._common = WeakKeyDictionary[Sequence, WeakKeyDictionary[Sequence, int]]()
        """For each waiting prompt, the tokens that it shares with each reader."""

    def next_reader(self, readers: list[Sequence]) -> Sequence:
        """`readers` are the sequences that have prompt left to read, oldest first."""
        if self._owed_to_shortest < 0:
            return readers[0]
        return min(readers, key=lambda reader: reader.prompt_length - reader.consumed)

    def charge(self, reader: Sequence, oldest: Sequence, seconds: float) -> None:
        if reader is oldest:
            self._owed_to_shortest = min(self._owed_to_shortest, 0) + seconds
        else:
            self._owed_to_shortest -= seconds

    def should_wait(self, waiting: Sequence, readers: list[Sequence]) -> bool:
        """Whether a reader is about to leave a snapshot that `waiting` could start from.

        Prompts with pictures wait for each other too, as the workspace holds only one picture.
        """
        if waiting.request.pictures and any(reader.request.pictures for reader in readers):
            return True
        return any(self._will_share(reader, waiting) for reader in readers)

    def _will_share(self, reader: Sequence, waiting: Sequence) -> bool:
        if reader.marks is None:
            return False
        known = self._common.setdefault(waiting, WeakKeyDictionary())
        if reader not in known:
            # The last token of a prompt is always computed, for its logits.
            common = common_prefix(reader.key[:-TOKEN_BYTES], waiting.key[:-TOKEN_BYTES])
            known[reader] = common
            if fork := fork_mark(reader.consumed, common, self._chunk):
                reader.marks.setdefault(fork, Kind.HEAD)
        return any(mark <= known[reader] for mark in reader.marks)
