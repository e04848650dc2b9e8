"""Parameters out of the safetensors files of a folder."""

from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from capyflash.errors import ModelError
from capyflash.ops.matrix import Format, Matrix
from capyflash.weights.checkpoint import Checkpoint
from capyflash.weights.huggingface.folder import MTP_FILES, Folder, mtp_config
from capyflash.weights.huggingface.names import Names, Source

PLAIN_DTYPES = ("BF16", "F16", "F32")


class HuggingFaceCheckpoint(Checkpoint):
    """The files are mapped, so a slice costs only the pages that it touches."""

    def __init__(self, folder: Folder, configs: dict[str, dict[str, Any]]):
        folder.refuse_quantised()
        self._folder = folder
        self._files: dict[str, safe_open] = {}
        shards = [folder.path / name for name in folder.shard_names()]
        for path in dict.fromkeys([*shards, *sorted(folder.path.glob(MTP_FILES))]):
            file = _open_shard(path)
            self._files |= dict.fromkeys(file.keys(), file)

        self.name = folder.name
        self.configs = dict(configs)
        # Re-saved checkpoints drop these tensors, or gain them, without a change of config.
        if not self._stores("mtp."):
            self.configs.pop("mtp", None)
        elif "text" in configs:
            self.configs["mtp"] = mtp_config(configs["text"])
        if not self._stores("model.visual."):
            self.configs.pop("vision", None)
        self._names = Names(self.configs, self._files)

    def resource(self, name: str) -> bytes | None:
        return self._folder.resource(name)

    def tensor(self, name: str, shape: tuple[int, ...]) -> Tensor:
        return _copy(self._rows(name, shape, slice(None)), dtype=torch.float32)

    def formats(self, name: str, shape: tuple[int, int]) -> list[tuple[range, Format]]:
        self._source(name, shape)
        return [(range(shape[0]), Format.DENSE)]

    def matrix(
        self, name: str, shape: tuple[int, int], rows: range, columns: range, device: torch.device
    ) -> Matrix:
        block = self._rows(name, shape, slice(rows.start, rows.stop))
        return Matrix(Format.DENSE, _copy(block[:, columns.start : columns.stop], device=device))

    def _stores(self, prefix: str) -> bool:
        return any(tensor.startswith(prefix) for tensor in self._files)

    def _rows(self, name: str, shape: tuple[int, ...], rows: slice) -> Tensor:
        source = self._source(name, shape)
        return source.take(self._files[source.tensor].get_tensor(source.tensor), rows)

    def _source(self, name: str, shape: tuple[int, ...]) -> Source:
        path = self._folder.path
        source = self._names.locate(name, shape) if name.split("/")[0] in self.configs else None
        if source is None or source.tensor not in self._files:
            missing = source.tensor if source else name
            raise ModelError(f"{path} has no tensor {missing}; use a complete copy of the model")
        header = self._files[source.tensor].get_slice(source.tensor)
        if header.get_dtype() not in PLAIN_DTYPES:
            raise ModelError(
                f"{path}: {source.tensor} is quantised as {header.get_dtype()}, which capyflash "
                "cannot read; use the model's BF16 release or a .ninfer file"
            )
        if header.get_shape() != list(source.shape):
            raise ModelError(
                f"{path}: {source.tensor} has shape {header.get_shape()}, not "
                f"{list(source.shape)}; use the config.json that came with these weights"
            )
        return source


def _copy(mapped: Tensor, **destination: Any) -> Tensor:
    """A view of a mapped file would fault if the file were later replaced in place."""
    return mapped.to(**destination, copy=True, memory_format=torch.contiguous_format)


def _open_shard(path: Path) -> safe_open:
    if not path.is_file():
        raise ModelError(
            f"{path} is missing; download the model's safetensors weights, "
            "or time it without them with --random-weights"
        )
    try:
        return safe_open(path, framework="pt")
    except SafetensorError as error:
        fault = " ".join(str(error).split())
        raise ModelError(f"{path} is truncated or damaged: {fault}; download it again") from None
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error}; check its permissions") from None
