"""Parameters out of the safetensors files of a folder."""

from typing import Any

import torch
from torch import Tensor

from capyflash.errors import ModelError
from capyflash.formats.matrix import Format, Matrix
from capyflash.weights.blocks import keep_rows
from capyflash.weights.checkpoint import CPU, Checkpoint
from capyflash.weights.huggingface.folder import Folder, mtp_config
from capyflash.weights.huggingface.names import HEAD, Names, Source
from capyflash.weights.huggingface.schemes import CODE_ROLES, Scheme, find_scheme
from capyflash.weights.huggingface.shards import FLOATS, Shards


class HuggingFaceCheckpoint(Checkpoint):
    """The files are mapped, so a slice costs only the pages that it touches."""

    def __init__(self, folder: Folder, configs: dict[str, dict[str, Any]]):
        self._folder = folder
        self._quantization = folder.quantization()
        self._shards = Shards(folder)
        # A quantised module counts as having a `weight`, whatever its codes are called.
        self._stored = {*self._shards.headers} | {
            f"{module}.weight"
            for module, roles in self._shards.modules.items()
            if roles.intersection(CODE_ROLES)
        }

        self.name = folder.name
        self.configs = dict(configs)
        # Re-saved checkpoints drop these tensors, or gain them, without a change of config.
        if not self._stores("mtp."):
            self.configs.pop("mtp", None)
        elif "text" in configs:
            self.configs["mtp"] = mtp_config(configs["text"])
        self._names = Names(self.configs, self._stored)
        if not self._stores(self._names.vision_prefix):
            self.configs.pop("vision", None)
        # As in `transformers`, a stored head that differs is used even if the config ties it.
        both = {HEAD, self._names.embedding} <= self._stored
        if both and "text" in configs and configs["text"]["tie_word_embeddings"]:
            tied = self._shards.hold_the_same(HEAD, self._names.embedding)
            self.configs["text"] = configs["text"] | {"tie_word_embeddings": tied}

    def resource(self, name: str) -> bytes | None:
        return self._folder.resource(name)

    def tensor(self, name: str, shape: tuple[int, ...]) -> Tensor:
        source, scheme = self._locate(name, shape)
        if scheme:
            height, width = shape
            return self.matrix(name, (height, width), range(height), range(width), CPU).decode()
        return _copy(source.take(self._shards.view(source.tensor)), dtype=torch.float32)

    def formats(self, name: str, shape: tuple[int, int]) -> list[tuple[range, Format]]:
        _, scheme = self._locate(name, shape)
        return [(range(shape[0]), scheme.format if scheme else Format.DENSE)]

    def matrix(
        self, name: str, shape: tuple[int, int], rows: range, columns: range, device: torch.device
    ) -> Matrix:
        source, scheme = self._locate(name, shape)
        row_slice = slice(rows.start, rows.stop)
        if scheme is None:
            block = source.take(self._shards.view(source.tensor), row_slice)
            return Matrix(
                Format.DENSE, _copy(block[:, columns.start : columns.stop], device=device)
            )
        stored_rows = source.take(torch.arange(source.shape[0], device=CPU), row_slice)
        span = range(int(stored_rows[0]), int(stored_rows[-1]) + 1)
        matrix = scheme.block(span, columns, device)
        return matrix if len(span) == len(rows) else keep_rows(matrix, stored_rows - span.start)

    def activation_bits(self, name: str, shape: tuple[int, int]) -> int:
        _, scheme = self._locate(name, shape)
        return scheme.activation_bits() if scheme else 16

    def input_divisor(self, name: str, shape: tuple[int, int]) -> float | None:
        _, scheme = self._locate(name, shape)
        return scheme.input_divisor() if scheme else None

    def _stores(self, prefix: str) -> bool:
        return any(tensor.startswith(prefix) for tensor in self._stored)

    def _locate(self, name: str, shape: tuple[int, ...]) -> tuple[Source, Scheme | None]:
        source = self._names.locate(name, shape) if name.split("/")[0] in self.configs else None
        if source is None or source.tensor not in self._stored:
            raise ModelError(
                f"{self._folder.path} has no tensor {source.tensor if source else name}; "
                "use a complete copy of the model"
            )
        module, _, role = source.tensor.rpartition(".")
        if role == "weight" and (
            scheme := find_scheme(self._shards, self._quantization, module, source.shape)
        ):
            return source, scheme
        self._shards.check(source.tensor, FLOATS, source.shape)
        return source, None


def _copy(mapped: Tensor, **destination: Any) -> Tensor:
    return mapped.to(**destination, copy=True, memory_format=torch.contiguous_format)
