"""A mailbox's large exchanges, which travel on streams of their own; see `csrc/comm/bulk.h`."""

import functools
from collections import deque
from collections.abc import Callable

import torch
from torch import Tensor

from capyflash.comm.routes import Route
from capyflash.device.extension import native, stream
from capyflash.device.graphs import between_graphs
from capyflash.sizes import ceil_div, round_up

_SLOTS = 2
_ALIGNMENT = 256
_SIGNAL_BYTES = 8
# Smaller pieces cost the host more than they save of the link's time.
_PIECE_BYTES = 4 << 20
_EXCHANGES_A_MARK = 8


class BulkChannel:
    """An exchange takes one end of the boxes, so two may be under way if both fit."""

    def __init__(self, route: Route, rank: int, peer: int):
        self._capacity, self._inbox_on_card = route.bulk_bytes, route.inbox
        self._outbox, self._inbox = (route.box(r) + route.cell_bytes for r in (rank, peer))
        self._streams = [torch.cuda.Stream(priority=-2) for _ in range(2)]
        sending, receiving = (side.cuda_stream for side in self._streams)
        firsts = (_SIGNAL_BYTES * (1 + slot * native.BULK_SIGNALS) for slot in range(_SLOTS))
        self._slots = [
            native.BulkExchange(
                own_signals=route.signals(rank) + first,
                peer_signals=route.signals(peer) + first,
                sending=sending,
                receiving=receiving,
            )
            for first in firsts
        ]
        self._bytes_under_way = [0] * _SLOTS
        self._count = 0
        self._marks: deque[torch.cuda.Event] = deque()

    @staticmethod
    def signals() -> int:
        return _SLOTS * native.BULK_SIGNALS

    def swap(self, x: Tensor) -> Callable[[], Tensor]:
        # The first that is free. None is under way between passes, so a replay, which skips this,
        # finds the same one free.
        slot, size = int(self._bytes_under_way[0] > 0), round_up(x.nbytes, _ALIGNMENT)
        if self._bytes_under_way[slot] or self._bytes_under_way[1 - slot] + size > self._capacity:
            raise ValueError("the share does not fit the mailbox beside those that are under way")
        self._bytes_under_way[slot] = size
        offset = slot * (self._capacity - size)
        if self._inbox_on_card is None:
            other = copy = torch.empty_like(x)
            pieces = min(ceil_div(size, _PIECE_BYTES), native.BULK_SIGNALS - 1)
        else:
            other = self._inbox_on_card[offset : offset + x.nbytes].view(x.dtype).view(x.shape)
            copy, pieces = None, 1
        between_graphs(functools.partial(self._start, slot, offset, pieces), x, copy)

        def receive(in_flight: Tensor = x) -> Tensor:
            self._slots[slot].finish(stream=stream())
            self._bytes_under_way[slot] = 0
            return other

        return receive

    def synchronize(self) -> None:
        """Waits for the copies, of which an interrupted step may have left some unfinished."""
        for side in self._streams:
            side.synchronize()

    def _start(self, slot: int, offset: int, pieces: int, own: Tensor, copy: Tensor | None) -> None:
        self._count += 1
        self._keep_pace()
        self._slots[slot].start(
            own=own,
            outbox=self._outbox + offset,
            inbox=self._inbox + offset,
            other=copy,
            pieces=pieces,
            stream=stream(),
        )

    def _keep_pace(self) -> None:
        """Keeps the host from filling the card's queue behind a wait for a lost rank.

        A launch would then block while it holds the interpreter's lock, and no thread could abort.
        """
        if self._count % _EXCHANGES_A_MARK == 0:
            self._marks.append(torch.cuda.current_stream().record_event())
            if len(self._marks) > 2:
                self._marks.popleft().synchronize()
