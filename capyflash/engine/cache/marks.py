"""Where in a prompt snapshots are taken, without any hint from the client."""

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
    prompt: list[int], turn_token: int | None, restored: int, common: int, chunk: int
) -> dict[int, Kind]:
    """The lengths past `restored` at which to take snapshots.

    The first `common` tokens are known to start another prompt too. Marks that depend on what is
    cached lie on chunk boundaries, so the cache's contents never change how a prompt is cut.
    """
    stride = -(-_HISTORY_STRIDE // chunk) * chunk
    marks = dict.fromkeys(range(stride, len(prompt), stride), Kind.HISTORY)
    if fork := fork_mark(restored, common, chunk):
        marks[fork] = Kind.HEAD
    # A full hit must still compute one token, for its logits.
    head, reply = 0, len(prompt) - 1
    if turn_token is not None and turn_token in prompt[1:]:
        head, reply = prompt.index(turn_token, 1), reply - prompt[::-1].index(turn_token)
    if reply - head >= MIN_SAVED_TOKENS or reply == head:
        marks[reply] = Kind.PROMPT
    if head < reply:
        marks[head] = Kind.HEAD
    first = max(restored + 1, MIN_SAVED_TOKENS)
    return {at: kind for at, kind in marks.items() if first <= at < len(prompt)}
