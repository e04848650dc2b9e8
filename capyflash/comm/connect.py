"""Joins this rank to the other by one transport, and proves that it carries data."""

import threading
from contextlib import ExitStack
from pathlib import Path
from typing import Literal

from capyflash.comm.mailbox import PATIENCE_SECONDS, MailboxGroup
from capyflash.comm.probe import probe
from capyflash.comm.routes import HostMemory, PeerMemory, Route
from capyflash.errors import EngineError
from capyflash.ops.batch import MAX_ROUND_TOKENS

MailboxTransport = Literal["peer-access", "mailbox"]

_PROBE_SECONDS = 5.0
# Two shares that fill the boxes between them may each need this much more, to be aligned.
_PADDING_BYTES = 512


def open_mailbox(
    transport: MailboxTransport,
    path: str,
    folder: Path,
    rank: int,
    width: int,
    chunk: int,
    patience: float = PATIENCE_SECONDS,
) -> MailboxGroup:
    """Both ranks call it. `chunk` is the most tokens whose sums will be under way at once.

    Raises `EngineError` within seconds, and holds on to nothing, unless real sums come out right.
    """
    bulk_bytes = _bulk_bytes(width, chunk)
    route: Route
    if transport == "mailbox":
        route = HostMemory(path, width, bulk_bytes)
    else:
        route = PeerMemory(path, width, bulk_bytes, rank, folder)
    with ExitStack() as unless_proven:
        unless_proven.callback(route.close)
        try:
            group = MailboxGroup(rank, route)
            unless_proven.callback(group.close)
            _probe_briefly(group, rank, width, chunk)
        except (EngineError, RuntimeError) as error:  # A driver may lack what copy engines need.
            raise EngineError(str(error).partition(";")[0]) from error
        unless_proven.pop_all()
    group.set_patience(patience)
    return group


def _probe_briefly(group: MailboxGroup, rank: int, width: int, chunk: int) -> None:
    group.set_patience(_PROBE_SECONDS)
    deadline = threading.Timer(3 * _PROBE_SECONDS, group.abort)
    deadline.start()
    try:
        probe(group, rank, width, (1, MAX_ROUND_TOKENS, MAX_ROUND_TOKENS + 1, chunk))
    finally:
        deadline.cancel()
        deadline.join()


def peer_access_bytes(width: int, chunk: int) -> int:
    """What that transport takes of each card's memory."""
    return PeerMemory.card_bytes(width, _bulk_bytes(width, chunk))


def _bulk_bytes(width: int, chunk: int) -> int:
    return 2 * max(chunk, MAX_ROUND_TOKENS + 1) * width + _PADDING_BYTES
