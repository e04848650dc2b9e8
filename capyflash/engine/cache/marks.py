"""Where in a prompt snapshots are taken, without any hint from the client."""

import numpy as np

from capyflash.engine.cache.snapshot import Kind

MIN_SAVED_TOKENS = 16
"""Tokens that a snapshot must save over the one before it."""

_HISTORY_STRIDE = 8192
_MIN_COMMON_PREFIX = 256


def fork_mark(done: int, common: int, chunk: int) -> int | None:
    """The last chunk boundary before two prompts part ways, if that is far enough past `done`."""
    fork = common // chunk * chunk
    return fork if fork >= done + _MIN_COMMON_PREFIX else None


def choose_marks(
    key: bytes, turn_token: int | None, restored: int, common: int, chunk: int
) -> dict[int, Kind]:
    """The lengths past `restored` at which to take snapshots.

    The first `common` tokens are known to start another prompt too. Marks that depend on what is
    cached lie on chunk boundaries, so the cache's contents never change how a prompt is cut.
    """
    prompt = np.frombuffer(key, np.uint32)
    stride = -(-_HISTORY_STRIDE // chunk) * chunk
    marks = dict.fromkeys(range(stride, len(prompt), stride), Kind.HISTORY)
    if fork := fork_mark(restored, common, chunk):
        marks[fork] = Kind.HEAD
    # A full hit must still compute one token, for its logits.
    head, reply = 0, len(prompt) - 1
    if turn_token is not None and len(turns := np.flatnonzero(prompt[1:] == turn_token)):
        head, reply = 1 + int(turns[0]), 1 + int(turns[-1])
    if reply - head >= MIN_SAVED_TOKENS or reply == head:
        marks[reply] = Kind.PROMPT
    if head < reply:
        marks[head] = Kind.HEAD
    first = max(restored + 1, MIN_SAVED_TOKENS)
    return {at: kind for at, kind in marks.items() if first <= at < len(prompt)}
