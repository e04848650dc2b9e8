"""The files of an artifact, read as one payload.

entry:  magic | JSON bytes | artifact id | JSON, zeros up to a page | payload
part:   magic | index      | artifact id | zeros up to a page       | payload
"""

import os
import struct
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from capyflash.device.host_memory import read_buffer
from capyflash.errors import ModelError
from capyflash.weights.checkpoint import CPU
from capyflash.weights.ninfer.directory import DamagedError, parse_directory, require

HEADER = struct.Struct("<8sQ16s")
ENTRY_MAGIC = b"NINFER\0\3"
PART_MAGIC = b"NINPRT\0\3"
PAGE = 4096
MAX_DIRECTORY_BYTES = 64 << 20  # several times that of a 256-expert model


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


@dataclass(frozen=True)
class Segment:
    """One file's share of the payload."""

    path: Path
    file_offset: int
    payload: range

    @property
    def file_bytes(self) -> int:
        return self.file_offset + len(self.payload)

    def overlap(self, offset: int, size: int) -> tuple[int, slice] | None:
        """Where this file's part of a run of the payload lies, in the file and in the run."""
        begin, end = max(offset, self.payload.start), min(offset + size, self.payload.stop)
        position = self.file_offset + begin - self.payload.start
        return (position, slice(begin - offset, end - offset)) if begin < end else None


class Container:
    """An artifact whose headers, directory and file lengths agree. Holds no file open."""

    def __init__(self, path: Path):
        magic, json_bytes, artifact_id = _read_header(path)
        _check_entry_magic(path, magic)
        require(0 < json_bytes <= MAX_DIRECTORY_BYTES, f"its directory claims {json_bytes} bytes")
        with path.open("rb") as file:
            file.seek(HEADER.size)
            text = file.read(json_bytes)
        require(len(text) == json_bytes, "it is truncated inside its directory")
        self.directory = parse_directory(text)

        entry, *parts = self.directory.files
        start = round_up(HEADER.size + json_bytes, PAGE)
        self._segments = [Segment(path, start, range(entry.payload_bytes))]
        for index, part in enumerate(parts, start=1):
            part_path = path.parent / str(part.path)
            if not part_path.is_file():
                raise ModelError(f"{path} lacks its part {part.path!r}; put it in the same folder")
            belongs = _read_header(part_path) == (PART_MAGIC, index, artifact_id)
            require(belongs, f"{part.path!r} is not part {index} of this artifact")
            begin = self._segments[-1].payload.stop
            self._segments.append(
                Segment(part_path, PAGE, range(begin, begin + part.payload_bytes))
            )
        for segment in self._segments:
            _check_length(segment)

    def read(self, offset: int, size: int, device: torch.device = CPU) -> Tensor:
        """Payload bytes as uint8."""
        data = read_buffer((size,), device)
        buffer = data.numpy().data
        for segment in self._segments:
            if overlap := segment.overlap(offset, size):
                position, span = overlap
                _fill(buffer[span], segment.path, position)
        return data.to(device)

    def all_but_weights(self) -> dict[Path, list[range]]:
        """Where each file has resources, and the auxiliaries that decide how a weight can run."""
        directory, tensors = self.directory, self.directory.tensors()
        bindings = [binding for use in directory.uses for binding in use.auxiliaries.values()]
        names = {binding.object for binding in bindings if binding.object}
        names |= {part.object for binding in bindings for part in binding.parts or ()}
        extents = [(item.offset, item.bytes) for item in directory.resources().values()]
        extents += [(tensors[name].offset, tensors[name].bytes) for name in names]
        ranges = defaultdict(list)
        for segment in self._segments:
            for position, span in filter(None, (segment.overlap(*extent) for extent in extents)):
                ranges[segment.path].append(range(position, position + span.stop - span.start))
        return ranges


@contextmanager
def naming_the_file(path: Path) -> Iterator[None]:
    """Turns what goes wrong with a file into one line for its user."""
    try:
        yield
    except DamagedError as error:
        fault = " ".join(str(error).split())  # it may quote the file
        raise ModelError(f"{path} is damaged: {fault}; download or convert it again") from None
    except (OSError, UnicodeError) as error:
        raise ModelError(
            f"cannot read {path}: {error}; check its files and their permissions"
        ) from None


def _fill(buffer: memoryview, path: Path, position: int) -> None:
    with path.open("rb", buffering=0) as file:
        while buffer:
            count = os.preadv(file.fileno(), [buffer], position)
            require(count, f"{path.name!r} was truncated while in use")
            buffer, position = buffer[count:], position + count


def _read_header(path: Path) -> tuple[bytes, int, bytes]:
    """A file too short for a header is padded, so that its magic can still name it."""
    with path.open("rb") as file:
        return HEADER.unpack(file.read(HEADER.size).ljust(HEADER.size, b"\0"))


def _check_entry_magic(path: Path, magic: bytes) -> None:
    if magic == ENTRY_MAGIC:
        return
    if magic == PART_MAGIC:
        raise ModelError(f"{path} is a part of an artifact; give the .ninfer file beside it")
    if magic[:-1] == ENTRY_MAGIC[:-1]:
        upgrade = "run `capyflash upgrade OLD NEW` on it, or " if magic[-1] == 2 else ""
        raise ModelError(
            f"{path} is a version {magic[-1]} .ninfer file; {upgrade}download the version 3 edition"
        )
    raise ModelError(f"{path} is not a .ninfer file; give one, a Hugging Face folder or a hub id")


def _check_length(segment: Segment) -> None:
    found, expected = segment.path.stat().st_size, segment.file_bytes
    fault = "truncated" if found < expected else "too long"
    require(found == expected, f"{segment.path.name!r} is {fault}: {found} bytes, not {expected}")
