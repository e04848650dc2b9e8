"""Sparse copies of weight files: the real length and headers, with holes where the weights are.

The usual readers open such a copy, so a model can be sized and checked before it is downloaded.
"""

import io
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any

from capyflash.weights.gguf import header as gguf
from capyflash.weights.gguf.configs import ROPE_DIVISORS
from capyflash.weights.hub.transfer import RemoteFile
from capyflash.weights.huggingface import shards
from capyflash.weights.ninfer import container

_CONNECTIONS = 8
_WORTH_BRIDGING = 1 << 16
"""Fetching this many bytes between two ranges costs less than another request."""
_GGUF_STEP = 1 << 20
_COLUMN_ORDERS = (".g_idx", ".weight_g_idx")
"""Readers check the values of these tensors to tell whether a module can run."""


def copy_safetensors(files: list[RemoteFile], folder: Path) -> None:
    def copy(file: RemoteFile) -> None:
        path = _empty_copy(file, folder)
        (length,) = shards.HEADER_LENGTH.unpack(_start(file, shards.HEADER_LENGTH.size))
        _fill(file, path, [range(shards.HEADER_LENGTH.size + min(length, shards.MAX_HEADER_BYTES))])
        start, headers = shards.read_headers(path)
        orders = (h.data_offsets for name, h in headers.items() if name.endswith(_COLUMN_ORDERS))
        _fill(file, path, (range(start + begin, start + end) for begin, end in orders))

    with ThreadPoolExecutor(_CONNECTIONS) as pool:
        list(pool.map(copy, files))


def copy_ninfer(files: list[RemoteFile], folder: Path) -> Path:
    """`files` are a `.ninfer` file and then its parts. Its tokenizer is copied too."""
    remote = {_empty_copy(file, folder): file for file in files}
    entry = next(iter(remote))
    _, length, _ = container.HEADER.unpack(_start(remote[entry], container.HEADER.size))
    for path, file in remote.items():
        directory = length if path == entry and length <= container.MAX_DIRECTORY_BYTES else 0
        _fill(file, path, [range(container.HEADER.size + directory)])
    with container.naming_the_file(entry):
        opened = container.Container(entry)
    for path, ranges in opened.all_but_weights().items():
        _fill(remote[path], path, ranges)
    return entry


def copy_gguf(files: list[RemoteFile], folder: Path) -> Path:
    """`files` start with a model's first shard. A header's length shows only by parsing it."""
    paths = [_empty_copy(file, folder) for file in files]
    for file, path in zip(files, paths, strict=True):
        with gguf.naming_the_file(Path(file.repository, file.name)), path.open("r+b") as copy:
            stream = io.BufferedReader(_Copying(file, copy), _GGUF_STEP)
            header = gguf.parse_header(stream, path, file.size)
        if divisors := header.tensors.get(ROPE_DIVISORS):
            _fill(file, path, [range(divisors.offset, divisors.end)])
    return paths[0]


class _Copying(io.RawIOBase):
    """Reads a remote file from its start, and writes all that it reads into a copy."""

    def __init__(self, file: RemoteFile, copy: IO[bytes]):
        self._file, self._copy = file, copy

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._file.read(self._copy.tell(), len(buffer))
        buffer[: len(data)] = data
        return self._copy.write(data)


def _start(file: RemoteFile, size: int) -> bytes:
    """A file that is too short is padded, and left for its reader to refuse."""
    return file.read(0, size).ljust(size, b"\0")


def _empty_copy(file: RemoteFile, folder: Path) -> Path:
    path = folder / Path(file.name).name
    with path.open("wb") as copy:
        copy.truncate(file.size)
    return path


def _fill(file: RemoteFile, path: Path, ranges: Iterable[range]) -> None:
    requests: list[range] = []
    for span in sorted(ranges, key=lambda span: span.start):
        if requests and span.start - requests[-1].stop <= _WORTH_BRIDGING:
            requests[-1] = range(requests[-1].start, max(span.stop, requests[-1].stop))
        else:
            requests.append(span)
    with ThreadPoolExecutor(_CONNECTIONS) as pool, path.open("r+b") as copy:
        answers = pool.map(lambda span: file.read(span.start, len(span)), requests)
        for span, data in zip(requests, answers, strict=True):
            copy.seek(span.start)
            copy.write(data)
