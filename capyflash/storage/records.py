"""A record: one rank's page or state in a file, after a tag, a CRC-32 and its size."""

import contextlib
import logging
import os
import queue
import struct
import tempfile
import threading
import zlib
from pathlib import Path

import numpy as np

log = logging.getLogger(__name__)

_HEADER = struct.Struct("<16sBxxxIQ")
HEADER_BYTES = _HEADER.size
QUEUED_RECORDS = 8


def _header(tag: bytes, rank: int, data: np.ndarray) -> bytes:
    return _HEADER.pack(tag, rank, zlib.crc32(data.data), len(data))


def write_record(path: str, offset: int, tag: bytes, rank: int, data: np.ndarray) -> None:
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(_header(tag, rank, data))
        file.write(data.data)


def read_record(path: str, offset: int, tag: bytes, rank: int, size: int) -> np.ndarray:
    """Raises `OSError` unless exactly this record is there, whole."""
    data = np.empty(size, np.uint8)
    with open(path, "rb") as file:
        file.seek(offset)
        header = file.read(HEADER_BYTES)
        if file.readinto(data.data) != size or header != _header(tag, rank, data):
            raise OSError(f"{Path(path).name} is cut short or damaged")
    return data


def write_atomically(path: Path, *pieces: bytes | memoryview) -> None:
    """The file is readable by this user alone, and replaces an older one only when it is whole."""
    descriptor, draft = tempfile.mkstemp(dir=path.parent, suffix=".draft")
    try:
        with open(descriptor, "wb") as file:
            file.writelines(pieces)
        os.replace(draft, path)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(draft)
        raise


class BackgroundWriter:
    """Writes records as files of their own, off the thread that runs steps."""

    def __init__(self, rank: int):
        self._rank = rank
        self._queue = queue.Queue[tuple[str, bytes, np.ndarray] | None](QUEUED_RECORDS)
        self._warned = False
        threading.Thread(target=self._drain, name="capyflash-disk", daemon=True).start()

    @property
    def busy(self) -> bool:
        return self._queue.unfinished_tasks > 0

    def write(self, path: str, tag: bytes, data: np.ndarray) -> None:
        """Blocks only if `QUEUED_RECORDS` are waiting already."""
        self._queue.put((path, tag, data))

    def flush(self, seconds: float | None) -> None:
        with self._queue.all_tasks_done:
            self._queue.all_tasks_done.wait_for(lambda: not self.busy, seconds)

    def close(self) -> None:
        self._queue.put(None)

    def _drain(self) -> None:
        while record := self._queue.get():
            self._write(*record)
            del record  # A state is large, and the next record may be long in coming.
            self._queue.task_done()

    def _write(self, path: str, tag: bytes, data: np.ndarray) -> None:
        try:
            write_atomically(Path(path), _header(tag, self._rank, data), data.data)
        except OSError as error:
            if not self._warned:
                log.warning("cannot write to the disk cache: %s", error)
            self._warned = True
