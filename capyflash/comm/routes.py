"""Where a mailbox's two boxes are: in host memory, or each on the card that reads it."""

import mmap
import os
import socket
import time
from contextlib import ExitStack
from pathlib import Path

import torch
from torch import Tensor

from capyflash.device.addresses import bytes_at
from capyflash.device.extension import native
from capyflash.errors import EngineError
from capyflash.sizes import round_up

_CARD_PAGE_BYTES = 2 << 20
_MEETING_SECONDS = 10.0

_pinned: dict[int, Tensor] = {}
"""Memory is held here until it is unpinned. If it were freed first, whatever took its address would
seem pinned, and copies to the card would read the old pages instead."""


class Route:
    """A box holds the kernels' cells, and then `bulk_bytes` for the copy engines.

    On every route each rank also has a page of host memory for its signals, so that the host can
    end a wait. Both ranks map and pin the file at `path`, which must start empty.
    """

    transport: str
    inbox: Tensor | None = None
    """The bulk part of this rank's inbox, if it is on the card."""

    def __init__(self, path: str, width: int, bulk_bytes: int, boxes_on_host: bool):
        self.width = width
        self.cell_bytes, self.bulk_bytes = _cell_bytes(width), round_up(bulk_bytes, mmap.PAGESIZE)
        size = 2 * (mmap.PAGESIZE + boxes_on_host * (self.cell_bytes + self.bulk_bytes))
        with open(path, "r+b") as file:
            file.truncate(size)
            self.host = torch.frombuffer(mmap.mmap(file.fileno(), size), dtype=torch.uint8)
        address = self.host.data_ptr()
        _pinned[address] = self.host
        try:
            self._device_address = native.pin(host=address, size=size)
        except RuntimeError as error:
            del _pinned[address]
            raise EngineError(f"cannot pin {size >> 20} MiB of host memory: {error}") from error
        self._held = ExitStack()
        self._held.callback(_unpin, address)

    def signals(self, rank: int) -> int:
        """The card's address of a rank's page."""
        return self._device_address + rank * len(self.host) // 2

    def box(self, sender: int) -> int:
        """The card's address of the box that this rank fills."""
        raise NotImplementedError

    def close(self) -> None:
        """No work that uses the route may be queued."""
        self._held.close()


class HostMemory(Route):
    """It needs no peer access, and every byte crosses PCIe twice."""

    transport = "mailbox"

    def __init__(self, path: str, width: int, bulk_bytes: int):
        super().__init__(path, width, bulk_bytes, boxes_on_host=True)

    def box(self, sender: int) -> int:
        return self.signals(sender) + mmap.PAGESIZE


class PeerMemory(Route):
    """A rank only writes to the other card and only reads its own, so it never waits on the link.

    Both ranks construct it at once, and meet in `folder`, which only their user may enter.
    """

    transport = "peer-access"

    def __init__(self, path: str, width: int, bulk_bytes: int, rank: int, folder: Path):
        super().__init__(path, width, bulk_bytes, boxes_on_host=False)
        size = self.card_bytes(width, bulk_bytes)
        try:
            with ExitStack() as descriptors:
                own = native.create_shareable(size=size)
                descriptors.callback(os.close, own)
                self._boxes = {1 - rank: self._map(own, size)}
                inbox = bytes_at(self._boxes[1 - rank], size).zero_()
                torch.cuda.current_stream().synchronize()
                other = _trade(own, rank, folder)
                descriptors.callback(os.close, other)
                self._boxes[rank] = self._map(other, size)
        except (OSError, RuntimeError) as error:
            self.close()
            raise EngineError(f"the cards cannot share memory: {error}") from error
        except BaseException:
            self.close()
            raise
        self.inbox = inbox[self.cell_bytes :]

    @staticmethod
    def card_bytes(width: int, bulk_bytes: int) -> int:
        return round_up(_cell_bytes(width) + bulk_bytes, _CARD_PAGE_BYTES)

    def box(self, sender: int) -> int:
        return self._boxes[sender]

    def _map(self, descriptor: int, size: int) -> int:
        address = native.map_shareable(descriptor=descriptor, size=size)
        self._held.callback(native.unmap_shareable, address=address, size=size)
        return address


def _unpin(address: int) -> None:
    native.unpin(host=address)
    del _pinned[address]


def _cell_bytes(width: int) -> int:
    return round_up(native.mailbox_bytes(width=width), mmap.PAGESIZE)


def _trade(descriptor: int, rank: int, folder: Path) -> int:
    """Gives the other rank a file descriptor, and returns the one that it gave."""
    with ExitStack() as stack:
        # A socket's path may have only 107 bytes, so it goes through a descriptor of the folder.
        stack.callback(os.close, opened := os.open(folder, os.O_DIRECTORY))
        path = f"/proc/self/fd/{opened}/peer-access"
        channel = stack.enter_context(socket.socket(socket.AF_UNIX))
        channel.settimeout(_MEETING_SECONDS)
        if rank == 0:
            channel.bind(path)
            channel.listen()
            channel = stack.enter_context(channel.accept()[0])
            channel.settimeout(_MEETING_SECONDS)
        else:
            deadline = time.monotonic() + _MEETING_SECONDS
            while channel.connect_ex(path):
                if time.monotonic() > deadline:
                    raise TimeoutError("timed out")
                time.sleep(0.005)
        socket.send_fds(channel, [b"."], [descriptor])
        if not (received := socket.recv_fds(channel, 1, 1)[1]):
            raise ConnectionError("the other rank has left")
        return received[0]
