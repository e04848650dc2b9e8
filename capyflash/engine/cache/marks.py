"""Where in a prompt snapshots are taken. Clients need mark nothing."""

from capyflash.engine.cache.snapshot import Kind

LEAST_GAIN = 16
"""Tokens that a snapshot must save over the one before it."""

_HISTORY_STRIDE = 8192
_LEAST_AGREEMENT = 256


def choose_marks(
    prompt: list[int], turn_token: int | None, restored: int, agreed: int, chunk: int
) -> dict[int, Kind]:
    """Lengths past `restored`. `agreed` tokens are known to start another prompt too.

    Those that depend on the cache lie on chunk boundaries, so they never change the arithmetic.
    """
    stride = -(-_HISTORY_STRIDE // chunk) * chunk
    marks = dict.fromkeys(range(stride, len(prompt), stride), Kind.HISTORY)
    if (fork := agreed // chunk * chunk) >= restored + _LEAST_AGREEMENT:
        marks[fork] = Kind.HEAD
    # A full hit must still compute one token, for its logits.
    head, reply = 0, len(prompt) - 1
    if turn_token is not None and turn_token in prompt[1:]:
        head, reply = prompt.index(turn_token, 1), reply - prompt[::-1].index(turn_token)
    if reply - head >= LEAST_GAIN or reply == head:
        marks[reply] = Kind.PROMPT
    if head < reply:
        marks[head] = Kind.HEAD
    least = max(restored + 1, LEAST_GAIN)
    return {at: kind for at, kind in marks.items() if least <= at < len(prompt)}
