"""The header of a GGUF file: its metadata and its table of tensors.

These files come from strangers, so every count, size and offset is checked before it is used. The
`gguf` package's reader checks none, and builds several arrays for each token of a vocabulary.
"""

import math
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import torch

from capyflash.errors import ModelError
from capyflash.formats.matrix import Format

MAGIC = b"GGUF"
MAX_HEADER_BYTES = 64 << 20
MAX_ENTRIES = 1 << 16
"""The most keys, and the most tensors, that a file may have."""
MAX_ARRAY_ITEMS = 1 << 22
"""The most items in all arrays together. Qwen's tokenizer takes about 750,000."""

_STRING, _ARRAY = 8, 9
_NUMBER_CODES = {**dict(enumerate("BbHhIif?")), 10: "Q", 11: "q", 12: "d"}
"""`struct`'s code for each of the other types of value."""

FLOAT_TYPES = {0: torch.float32, 1: torch.float16, 30: torch.bfloat16}
BLOCK_FORMATS = {
    2: Format.GGUF_Q4_0,
    3: Format.GGUF_Q4_1,
    6: Format.GGUF_Q5_0,
    7: Format.GGUF_Q5_1,
    8: Format.GGUF_Q8_0,
    10: Format.GGUF_Q2_K,
    11: Format.GGUF_Q3_K,
    12: Format.GGUF_Q4_K,
    13: Format.GGUF_Q5_K,
    14: Format.GGUF_Q6_K,
    16: Format.GGUF_IQ2_XXS,
    17: Format.GGUF_IQ2_XS,
    18: Format.GGUF_IQ3_XXS,
    19: Format.GGUF_IQ1_S,
    20: Format.GGUF_IQ4_NL,
    21: Format.GGUF_IQ3_S,
    22: Format.GGUF_IQ2_S,
    23: Format.GGUF_IQ4_XS,
    29: Format.GGUF_IQ1_M,
    39: Format.GGUF_MXFP4,
    40: Format.GGUF_NVFP4,
}
"""The quantised types that we read, by ggml's number for them."""


class DamagedError(Exception):
    """The file breaks the format's rules."""


class UnsupportedError(Exception):
    """The file may be valid, but it uses something that capyflash lacks."""


@contextmanager
def naming_the_file(path: Path) -> Iterator[None]:
    """Turns what goes wrong with a file into one line for its user."""
    try:
        yield
    except DamagedError as error:
        raise ModelError(f"{path} is damaged: {error}; download it again") from None
    except UnsupportedError as error:
        raise ModelError(
            f"{path} has {error}, which capyflash cannot run; use another edition of the model"
        ) from None
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}; check the file") from None


def quoted(value: object) -> str:
    """A value from a file, made short and harmless enough for a terminal."""
    text = ascii(value)
    return text if len(text) <= 80 else f"{text[:77]}..."


@dataclass(frozen=True)
class StoredTensor:
    name: str
    path: Path
    offset: int
    shape: tuple[int, ...]
    """In torch's order, which is the reverse of the file's."""
    type_number: int

    @property
    def format(self) -> Format:
        return BLOCK_FORMATS.get(self.type_number, Format.DENSE)

    @property
    def height(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def row_bytes(self) -> int:
        if self.format is Format.DENSE:
            return self.shape[-1] * FLOAT_TYPES[self.type_number].itemsize
        return self.shape[-1] // self.format.blocks.values * self.format.blocks.size

    @property
    def end(self) -> int:
        return self.offset + self.height * self.row_bytes


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    tensors: dict[str, StoredTensor]


def read_header(path: Path) -> Header:
    with naming_the_file(path), path.open("rb") as file:
        return parse_header(file, path, path.stat().st_size)


def parse_header(file: IO[bytes], path: Path, file_size: int) -> Header:
    """`file` is at its start. It is only read forwards, so it may be a download."""
    cursor = _Cursor(file, file_size)
    if cursor.take(len(MAGIC)) != MAGIC:
        raise DamagedError("it does not start with 'GGUF'")
    if (version := cursor.number("I")) not in (2, 3):
        raise UnsupportedError(
            f"GGUF version {version}" if version < 1 << 16 else "big-endian data"
        )
    tensor_count, key_count = cursor.numbers("Q", 2)
    if max(tensor_count, key_count) > MAX_ENTRIES:
        raise DamagedError(f"it claims {tensor_count} tensors and {key_count} keys")
    metadata = {}
    for _ in range(key_count):
        if (key := cursor.string()) in metadata:
            raise DamagedError(f"the key {quoted(key)} occurs twice")
        metadata[key] = cursor.value()
    records = [cursor.tensor_record() for _ in range(tensor_count)]

    alignment = metadata.get("general.alignment", 32)
    if not isinstance(alignment, int) or alignment <= 0 or alignment.bit_count() != 1:
        raise DamagedError("its alignment is not a power of two")
    data_start = cursor.position + -cursor.position % alignment
    tensors: dict[str, StoredTensor] = {}
    free_from = data_start
    for offset, name, shape, type_number in sorted(records):
        tensor = StoredTensor(name, path, data_start + offset, shape, type_number)
        _check_type(tensor)
        if name in tensors or tensor.offset < free_from or offset % alignment:
            raise DamagedError(f"the tensor {quoted(name)} is misplaced or occurs twice")
        if tensor.end > file_size:
            raise DamagedError(f"it ends before the tensor {quoted(name)} does")
        tensors[name], free_from = tensor, tensor.end
    return Header(metadata, tensors)


def _check_type(tensor: StoredTensor) -> None:
    if tensor.type_number not in FLOAT_TYPES.keys() | BLOCK_FORMATS.keys():
        from gguf import GGMLQuantizationType  # It is slow to import, and needed only for the name.

        names = {kind.value: kind.name for kind in GGMLQuantizationType}
        name = names.get(tensor.type_number, f"{tensor.type_number} (of a fork of llama.cpp?)")
        raise UnsupportedError(f"the tensor {quoted(tensor.name)} of type {name}")
    if tensor.format.is_gguf and tensor.shape[-1] % tensor.format.blocks.values:
        raise DamagedError(f"the rows of {quoted(tensor.name)} are not whole blocks")


class _Cursor:
    def __init__(self, file: IO[bytes], file_size: int):
        self.position = 0
        self._file = file
        self._limit = min(file_size, MAX_HEADER_BYTES)
        self._array_items = 0

    def take(self, size: int) -> bytes:
        self.position += size
        if self.position > self._limit or len(data := self._file.read(size)) < size:
            raise DamagedError("its header is cut short, or claims an impossible length")
        return data

    def numbers(self, code: str, count: int) -> tuple[Any, ...]:
        return struct.unpack(f"<{count}{code}", self.take(count * struct.calcsize(f"<{code}")))

    def number(self, code: str) -> Any:
        return self.numbers(code, 1)[0]

    def string(self) -> str:
        return self.take(int.from_bytes(self.take(8), "little")).decode(errors="replace")

    def value(self) -> Any:
        kind = self.number("I")
        if kind != _ARRAY:
            return self._items(kind, 1)[0]
        kind, count = self.number("I"), self.number("Q")
        self._array_items += count
        if self._array_items > MAX_ARRAY_ITEMS:
            raise DamagedError(f"its arrays claim {self._array_items} items")
        return self._items(kind, count)

    def tensor_record(self) -> tuple[int, str, tuple[int, ...], int]:
        """Its offset, name, shape and type."""
        name, rank = self.string(), self.number("I")
        if not 0 < rank <= 4 or 0 in (shape := self.numbers("Q", rank)[::-1]):
            raise DamagedError(f"the tensor {quoted(name)} has an impossible shape")
        type_number, offset = self.number("I"), self.number("Q")
        return offset, name, shape, type_number

    def _items(self, kind: int, count: int) -> list[Any]:
        if kind == _STRING:
            return [self.string() for _ in range(count)]
        if kind not in _NUMBER_CODES:
            raise DamagedError(f"a key has a value of type {kind}")
        return list(self.numbers(_NUMBER_CODES[kind], count))
