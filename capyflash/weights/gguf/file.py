"""A GGUF file, or all the shards of one, with typed access to its metadata and rows."""

import os
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor

from capyflash.device.host_memory import read_buffer
from capyflash.errors import ModelError
from capyflash.formats.matrix import Format, Matrix
from capyflash.weights.checkpoint import CPU
from capyflash.weights.gguf.file_names import SUFFIX, shard_names, stem_of
from capyflash.weights.gguf.header import (
    FLOAT_TYPES,
    MAGIC,
    DamagedError,
    StoredTensor,
    naming_the_file,
    quoted,
    read_header,
)

_REQUIRED = object()


def is_gguf(path: Path) -> bool:
    """The first bytes decide for a file with no known suffix, such as one in Ollama's store."""
    if (suffix := path.suffix.lower()) in (SUFFIX, ".ninfer"):
        return suffix == SUFFIX
    with naming_the_file(path), path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC


class GgufFile:
    def __init__(self, path: Path):
        header = read_header(path)
        self.path, self._metadata, self.tensors = path, header.metadata, dict(header.tensors)
        with naming_the_file(path):
            if self.value("split.count", int, 1) > 1:
                self._add_shards()
            self.architecture: str = self.value("general.architecture", str)

    @property
    def name(self) -> str:
        return os.fsencode(stem_of(self.path.name)).decode(errors="replace")

    def value(self, key: str, kind: Any, default: Any = _REQUIRED) -> Any:
        """A key's value, checked against a type that msgspec knows."""
        if key not in self._metadata:
            if default is _REQUIRED:
                raise DamagedError(f"it lacks the key {quoted(key)}")
            return default
        try:
            return msgspec.convert(self._metadata[key], kind)
        except msgspec.ValidationError as error:
            raise DamagedError(f"the key {quoted(key)} is not valid ({error})") from None

    def setting(self, key: str, kind: Any, default: Any = _REQUIRED) -> Any:
        """As `value`, for a key that starts with the architecture's name."""
        return self.value(f"{self.architecture}.{key}", kind, default)

    def keys_under(self, prefix: str) -> list[str]:
        return [key for key in self._metadata if key.startswith(prefix)]

    def stored(self, name: str) -> StoredTensor:
        if name not in self.tensors:
            raise DamagedError(f"it has no tensor {name}")
        return self.tensors[name]

    def _add_shards(self) -> None:
        count, names = self.value("split.count", int), shard_names(self.path.name)
        if len(names) != count:
            raise ModelError(
                f"{self.path} is one of {count} shards, but is not named so; restore the names, "
                f"which end in -00001-of-{count:05}{SUFFIX} and so on"
            )
        if self.value("split.no", int):
            raise ModelError(f"{self.path} is not the first shard; give {names[0]}")
        for number, name in enumerate(names[1:], 1):
            if not os.path.isfile(path := self.path.with_name(name)):
                raise ModelError(f"the shard {path} is missing; download it beside the first")
            shard = read_header(path)
            place = shard.metadata.get("split.no"), shard.metadata.get("split.count")
            if place != (number, count) or shard.tensors.keys() & self.tensors.keys():
                raise DamagedError(f"{name} is not its shard number {number + 1}")
            self.tensors |= shard.tensors
        if len(self.tensors) != self.value("split.tensors.count", int):
            raise DamagedError("its shards do not hold the number of tensors that it states")


def read_rows(tensor: StoredTensor, rows: range | Tensor, device: torch.device = CPU) -> Matrix:
    """Whole rows, counted over all of the tensor's axes but the last."""
    span = rows if isinstance(rows, range) else range(int(rows.min()), int(rows.max()) + 1)
    data = read_buffer((len(span), tensor.row_bytes), device)
    with naming_the_file(tensor.path):
        with tensor.path.open("rb") as file:
            file.seek(tensor.offset + span.start * tensor.row_bytes)
            if file.readinto(data.numpy().data) != data.numel():
                raise DamagedError(f"it ends before the tensor {tensor.name} does")
        data = data.to(device)
        if isinstance(rows, Tensor):
            data = data[(rows - span.start).to(device)]
        if tensor.format is Format.DENSE:
            data = data.view(FLOAT_TYPES[tensor.type_number])
            finite = bool(torch.stack(data.aminmax()).isfinite().all())
        else:
            finite = tensor.format.blocks.is_finite(data)
        if not finite:
            raise DamagedError(f"the tensor {tensor.name} holds an infinity or a NaN")
    return Matrix(tensor.format, data)


def read_values(tensor: StoredTensor) -> Tensor:
    """A whole tensor in float32."""
    return read_rows(tensor, range(tensor.height)).decode().view(tensor.shape)
