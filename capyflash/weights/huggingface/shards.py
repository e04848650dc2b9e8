"""The tensors of a folder's safetensors files."""

import logging
import math
import mmap
import os
import re
import struct
from collections import defaultdict
from pathlib import Path

import msgspec
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from capyflash.errors import ModelError
from capyflash.weights.huggingface.folder import EXTRA_FILES, Folder

log = logging.getLogger(__name__)

FLOATS = ("BF16", "F16", "F32")
_DTYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F8_E4M3": torch.float8_e4m3fn,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I32": torch.int32,
}
_OPTIONAL = re.compile(r"mtp\.|model\.(language_model\.)*visual\.")
HEADER_LENGTH = struct.Struct("<Q")
MAX_HEADER_BYTES = 100_000_000  # The safetensors library refuses more.


class Header(msgspec.Struct, frozen=True):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


class Shards:
    """Each tensor is mapped alone, and only while in use.

    The library maps whole files as writable memory, which Linux refuses for a file larger than RAM.
    """

    def __init__(self, folder: Folder):
        self.path = folder.path
        self.headers: dict[str, Header] = {}
        self.modules: dict[str, set[str]] = defaultdict(set)
        """The roles of each module's tensors, such as `weight` and `weight_scale`."""
        self._places: dict[str, tuple[Path, int]] = {}
        self._warned: set[str] = set()
        shards = [folder.path / name for name in folder.shard_names()]
        for path in shards:
            self._add(path, *read_headers(path))
        for path in sorted({path for pattern in EXTRA_FILES for path in folder.path.glob(pattern)}):
            if path not in shards and not path.name.startswith("."):
                self._add_extra(path)

    def _add(self, path: Path, data_start: int, headers: dict[str, Header]) -> None:
        self.headers |= headers
        self._places |= dict.fromkeys(headers, (path, data_start))
        for name in headers:
            module, _, role = name.rpartition(".")
            self.modules[module].add(role)

    def _add_extra(self, path: Path) -> None:
        """A file outside the index may add modules of MTP and of the tower, but replace none."""
        data_start, headers = read_headers(path)
        new = {
            name: header
            for name, header in headers.items()
            if _OPTIONAL.match(name) and name.rpartition(".")[0] not in self.modules
        }
        if unused := sorted(headers.keys() - new.keys()):
            self.warn_once(f"{len(unused)} tensors of {path.name} are unused, such as {unused[0]}")
        self._add(path, data_start, new)

    def hold_the_same(self, first: str, second: str) -> bool:
        """Whether both are stored unquantised, with equal values."""
        one, other = self.headers.get(first), self.headers.get(second)
        if not one or not other or not math.prod(one.shape):
            return False
        alike = one.dtype in FLOATS and (one.dtype, one.shape) == (other.dtype, other.shape)
        return alike and torch.equal(self.view(first), self.view(second))

    def check(
        self, name: str, dtypes: tuple[str, ...], *shapes: tuple[int, ...]
    ) -> tuple[int, ...]:
        """The tensor's shape, which must be one of `shapes` if any are given."""
        if (header := self.headers.get(name)) is None:
            raise ModelError(f"{self.path} has no tensor {name}; use a complete copy of the model")
        if header.dtype not in dtypes:
            raise self.unsupported(f"{name} is quantised as {header.dtype}")
        if shapes and header.shape not in shapes:
            raise ModelError(
                f"{self.path}: {name} has shape {list(header.shape)}, not "
                f"{list(shapes[0])}; use the config.json that came with these weights"
            )
        return header.shape

    def view(self, name: str) -> Tensor:
        """A checked tensor, not yet read. Copy what is kept: the file may be replaced later."""
        header, (path, data_start) = self.headers[name], self._places[name]
        begin, end = (data_start + offset for offset in header.data_offsets)
        skipped = begin % mmap.ALLOCATIONGRANULARITY
        first = begin - skipped
        try:
            with path.open("rb") as file:
                pages = mmap.mmap(file.fileno(), end - first, access=mmap.ACCESS_COPY, offset=first)
        except (OSError, ValueError) as error:
            raise ModelError(f"cannot read {name} from {path}: {error}; check the file") from None
        values = torch.frombuffer(pages, dtype=_DTYPES[header.dtype], offset=skipped)
        return values.view(header.shape)

    def require(self, valid: Tensor, name: str) -> None:
        if not valid.all():
            raise ModelError(f"{self.path}: {name} holds an invalid value; download it again")

    def unsupported(self, what: str) -> ModelError:
        return ModelError(
            f"{self.path}: {what}, which capyflash cannot read; use another edition of the model"
        )

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            log.warning("%s: %s", self.path, message)


def read_headers(path: Path) -> tuple[int, dict[str, Header]]:
    """Where a file's data starts, and what it holds."""
    if not os.path.isfile(path):
        raise ModelError(
            f"{path} is missing; download the model's safetensors weights, "
            "or time it without them with --random-weights"
        )
    try:
        # Opening checks every size and offset against the file's length.
        with safe_open(path, framework="numpy") as checked, path.open("rb") as file:
            (length,) = HEADER_LENGTH.unpack(file.read(HEADER_LENGTH.size))
            entries = msgspec.json.decode(file.read(length))
            names = checked.keys()
        headers = {name: msgspec.convert(entries[name], Header) for name in names}
    except (SafetensorError, msgspec.DecodeError) as error:
        fault = " ".join(str(error).split())
        raise ModelError(f"{path} is truncated or damaged: {fault}; download it again") from None
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error}; check its permissions") from None
    return HEADER_LENGTH.size + length, headers
