"""A copy of rank 0's latest message in shared memory, where rank 1 sees it at once.

Over ZeroMQ a message must wake three threads in turn, and between two rounds both cards would sit
idle for that long. Every message still goes that way too, so missing a copy costs only time.
"""

import io
import mmap
import struct
import time
import zlib

_SIZE = 16 << 10
# The message's number and length, and a checksum that shows a read to have met a write.
_HEADER = struct.Struct("QII")


class Shortcut:
    def __init__(self, file: io.FileIO):
        """Both ranks hold the same file. Messages are numbered from 1."""
        file.truncate(_SIZE)
        self._memory = mmap.mmap(file.fileno(), _SIZE)
        self._posted = 0

    def post(self, message: bytes) -> None:
        """Of a message that does not fit, it tells only the number."""
        self._posted = number = self._posted + 1
        copy = message if len(message) <= _SIZE - _HEADER.size else b""
        self._memory[_HEADER.size : _HEADER.size + len(copy)] = copy
        self._memory[: _HEADER.size] = _HEADER.pack(number, len(copy), _checksum(number, copy))

    def watch(self, number: int, seconds: float) -> bytes | None:
        """Spins until that message is posted. None if it is late, too long or overwritten."""
        deadline = time.perf_counter() + seconds
        while (header := _HEADER.unpack_from(self._memory))[0] < number:
            if time.perf_counter() >= deadline:
                return None
        _, length, checksum = header
        copy = self._memory[_HEADER.size : _HEADER.size + length]
        return copy if copy and checksum == _checksum(number, copy) else None

    def close(self) -> None:
        self._memory.close()


def _checksum(number: int, message: bytes) -> int:
    return zlib.crc32(message, number)
