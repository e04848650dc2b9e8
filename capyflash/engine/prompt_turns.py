"""Which prompts may be read side by side, and whose pieces make the next step."""

from typing import NamedTuple
from weakref import WeakKeyDictionary

from capyflash.engine.cache.marks import fork_mark
from capyflash.engine.cache.snapshot import TOKEN_BYTES, Kind, common_prefix
from capyflash.engine.sequence import Sequence
from capyflash.ops.batch import MAX_ROUND_TOKENS
from capyflash.ops.vendor import EXPAND_ABOVE_TOKENS
from capyflash.runtime.messages import MAX_PIECE_CUTS


class Turn(NamedTuple):
    """The piece that a prompt reads next. It depends on no other prompt, and so its bits do not."""

    reader: Sequence
    stop: int
    cuts: list[int]
    """Where inside it snapshots are due."""

    @property
    def tokens(self) -> int:
        return self.stop - self.reader.consumed


class PromptTurns:
    """The oldest prompt and the shortest get equal time, so that neither can starve the other."""

    def __init__(self, chunk: int, device_states: int):
        self._chunk, self._device_states = chunk, device_states
        self._owed_to_shortest = 0.0
        self._common = WeakKeyDictionary[Sequence, WeakKeyDictionary[Sequence, int]]()
        """For each waiting prompt, the tokens that it shares with each reader."""

    def next_step(self, readers: list[Sequence]) -> list[Turn]:
        """`readers` have prompt left to read, oldest first. Short pieces share a step."""
        in_order = sorted(readers, key=lambda reader: reader.prompt_length - reader.consumed)
        leader = readers[0] if self._owed_to_shortest < 0 else in_order[0]
        turns = [self._turn(leader)]
        if not self._may_share(turns[0]):
            return turns
        for turn in (self._turn(reader) for reader in in_order if reader is not leader):
            tokens = sum(other.tokens for other in (*turns, turn))
            snapshots = sum(len(other.cuts) for other in (*turns, turn))
            fits = tokens <= MAX_ROUND_TOKENS and snapshots <= self._device_states
            if fits and self._may_share(turn):
                turns.append(turn)
        return turns

    def charge(self, reader: Sequence, oldest: Sequence, seconds: float) -> None:
        if reader is oldest:
            self._owed_to_shortest = min(self._owed_to_shortest, 0) + seconds
        else:
            self._owed_to_shortest -= seconds

    def is_at_last_piece(self, reader: Sequence) -> bool:
        return self._turn(reader).stop == reader.prompt_length

    def should_wait(self, waiting: Sequence, readers: list[Sequence], patience: float) -> bool:
        """Whether a reader is about to leave a snapshot that `waiting` could start from.

        Prompts with pictures wait for each other too, as the workspace holds only one picture.
        """
        if waiting.request.pictures and any(reader.request.pictures for reader in readers):
            return True
        return any(
            self._will_share(reader, waiting) and not self._is_stuck(reader, patience)
            for reader in readers
        )

    def _is_stuck(self, reader: Sequence, patience: float) -> bool:
        late = reader.guide is not None and reader.guide.is_late(patience)
        return late and self.is_at_last_piece(reader)

    def _turn(self, reader: Sequence) -> Turn:
        stop = min((reader.consumed // self._chunk + 1) * self._chunk, reader.prompt_length)
        marks = sorted(mark for mark in reader.marks or () if mark < stop)
        # A kernel can write a snapshot only to the device. Where that has no room, the piece ends.
        # It also ends if what follows must round as it will in a prompt that resumes from there.
        repeatable = reader.request.sampling.repeatable
        inside = 0 if repeatable else min(MAX_PIECE_CUTS, self._device_states)
        return Turn(reader, [*marks[inside:], stop][0], marks[:inside])

    def _may_share(self, turn: Turn) -> bool:
        request = turn.reader.request
        short = turn.tokens <= EXPAND_ABOVE_TOKENS
        return short and not (request.pictures or request.prompt_logits)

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
