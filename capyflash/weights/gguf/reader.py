"""Parameters out of GGUF files."""

import functools
import logging
from abc import abstractmethod
from pathlib import Path

import torch
from torch import Tensor

from capyflash.errors import ModelError
from capyflash.formats.matrix import Format, Matrix
from capyflash.weights.architecture import parse_text
from capyflash.weights.blocks import columns_of_blocks, cut, groups_of, keep_columns
from capyflash.weights.checkpoint import CPU, Checkpoint
from capyflash.weights.gguf import configs, file_names, names
from capyflash.weights.gguf.companions import find_companion
from capyflash.weights.gguf.file import GgufFile, read_rows, read_values
from capyflash.weights.gguf.header import DamagedError, UnsupportedError, naming_the_file
from capyflash.weights.gguf.names import Shape, Source
from capyflash.weights.gguf.tokenizer import SideFiles
from capyflash.weights.huggingface.folder import mtp_config
from capyflash.weights.recipes import usual_activation_bits

log = logging.getLogger(__name__)

_LAYER_SIZES = (
    *("embedding_length", "feed_forward_length", "expert_count", "expert_feed_forward_length"),
    *("attention.head_count", "attention.head_count_kv", "attention.key_length"),
)


class _GgufCheckpoint(Checkpoint):
    """Opening reads headers. A tensor's shape and values are checked when it is first needed."""

    def __init__(self, path: Path):
        self._file = GgufFile(path)
        self.name = self._file.name
        self._files: dict[str, GgufFile] = {}
        """The file that holds each component."""
        self._source = functools.lru_cache(64)(self._checked_source)
        self._warned_of_rounding = False

    @abstractmethod
    def _locate(self, file: GgufFile, name: str, shape: Shape) -> Source: ...

    def tensor(self, name: str, shape: tuple[int, ...]) -> Tensor:
        source = self._source(name, shape)
        width = source.tensor.shape[-1] if source.columns is None else len(source.columns)
        values = _block(source, range(len(source.rows)), range(width), CPU).decode()
        return (source.restore(values) if source.restore else values).reshape(shape).contiguous()

    def formats(self, name: str, shape: tuple[int, int]) -> list[tuple[range, Format]]:
        source = self._source(name, shape)
        stored = Format.NVFP4 if source.scales else source.tensor.format
        return [(range(shape[0]), Format.DENSE if source.restore else stored)]

    def matrix(
        self, name: str, shape: tuple[int, int], rows: range, columns: range, device: torch.device
    ) -> Matrix:
        source = self._source(name, shape)
        if source.restore:
            values = self.tensor(name, shape)[rows.start : rows.stop]
            return Matrix(Format.DENSE, cut(values, columns).to(device))
        block = _block(source, rows, columns, device)
        if block.format is Format.DENSE and device.type != "cpu":
            self._warn_if_rounded(source, block.codes)
        return block

    def activation_bits(self, name: str, shape: tuple[int, int]) -> int:
        """llama.cpp rounds the inputs of quantised matrices to 8 bits."""
        return usual_activation_bits(self._source(name, shape).tensor.format)

    def _checked_source(self, name: str, shape: Shape) -> Source:
        if (file := self._files.get(name.partition("/")[0])) is None:
            raise ModelError(f"{self._file.path} has no tensor {name}; use a file that has it")
        with naming_the_file(file.path):
            source = self._locate(file, name, shape)
            if scales := source.scales:
                if source.tensor.format is not Format.GGUF_NVFP4:
                    raise UnsupportedError(f"the tensor {scales.name} beside one that is not NVFP4")
                if scales.shape not in ((1,), source.tensor.shape[:-2]):
                    raise DamagedError(f"the tensor {scales.name} has shape {list(scales.shape)}")
        return source

    def _warn_if_rounded(self, source: Source, values: Tensor) -> None:
        """Most F16 and F32 matrices were widened from BF16, and lose nothing."""
        if not (
            self._warned_of_rounding or torch.equal(values.bfloat16().to(values.dtype), values)
        ):
            self._warned_of_rounding = True
            log.warning(
                "%s and any other matrices in F16 or F32 are rounded to BF16 on the GPU",
                source.tensor.name,
            )


class GgufModel(_GgufCheckpoint):
    """A language model, with the MTP and vision files beside it. `mmproj` names the vision file."""

    def __init__(self, path: Path, mmproj: Path | None = None):
        super().__init__(path)
        file = self._file
        with naming_the_file(path):
            text = configs.text_config(file)
            self._text = parse_text(text)
            names.check_tensor_names(file)
            if self._has_mtp(file) and "blk.0.attn_norm.weight" not in file.tensors:
                raise ModelError(f"{path} holds only an MTP layer; give the model beside it")
            tokenizer = file.value("tokenizer.ggml.model", str, "none")
            self._side_files = None if tokenizer in ("none", "no_vocab") else SideFiles(file)
        self.configs, self._files = {"text": text}, {"text": file}

        if (
            mtp := file
            if self._has_mtp(file)
            else find_companion(file, file_names.MTP, self._is_mtp)
        ):
            self.configs["mtp"], self._files["mtp"] = mtp_config(text), mtp
        vision = GgufFile(mmproj) if mmproj else find_companion(file, file_names.VISION, self._sees)
        if vision:
            with naming_the_file(vision.path):
                self.configs["vision"], self._files["vision"] = (
                    configs.vision_config(vision),
                    vision,
                )
                names.check_tensor_names(vision)
                if not self._sees(vision):
                    raise ModelError(f"{vision.path} does not fit {self.name}; use one made for it")

    def resource(self, name: str) -> bytes | None:
        with naming_the_file(self._file.path):
            return self._side_files.contents.get(name) if self._side_files else None

    def _locate(self, file: GgufFile, name: str, shape: Shape) -> Source:
        if name.startswith("vision/"):
            return names.locate_in_vision(file, name, shape)
        return names.locate_in_text(file, self._text, name, shape)

    def _has_mtp(self, file: GgufFile) -> bool:
        return f"blk.{self._text.num_hidden_layers}.{names.MTP['input_projection']}" in file.tensors

    def _is_mtp(self, file: GgufFile) -> bool:
        """Whether it is this model's MTP layer alone, and not another whole model."""
        return (
            file.architecture == self._file.architecture
            and all(file.setting(k, int, 0) == self._file.setting(k, int, 0) for k in _LAYER_SIZES)
            and self._has_mtp(file)
            and "blk.0.attn_norm.weight" not in file.tensors
        )

    def _sees(self, file: GgufFile) -> bool:
        """Whether it is a vision tower that fits. Only models with three rotary axes have one."""
        return (
            bool(self._text.rope.mrope_section)
            and file.value("clip.projector_type", str, "") == "qwen3vl_merger"
            and configs.vision_config(file)["out_hidden_size"] == self._text.hidden_size
        )


class GgufDrafter(_GgufCheckpoint):
    """A DFlash or DFlash2 drafter."""

    def __init__(self, path: Path):
        super().__init__(path)
        with naming_the_file(path):
            self.configs = configs.drafter_configs(self._file)
            names.check_tensor_names(self._file)
        self._files = dict.fromkeys(self.configs, self._file)

    def resource(self, name: str) -> bytes | None:
        return None

    def _locate(self, file: GgufFile, name: str, shape: Shape) -> Source:
        return names.locate_in_drafter(file, name, shape)


def _block(source: Source, rows: range, columns: range, device: torch.device) -> Matrix:
    stored_rows = source.rows[rows.start : rows.stop]
    whole = read_rows(source.tensor, stored_rows, device)
    if source.scales:
        return keep_columns(_scaled_nvfp4(source, whole.codes), columns)
    if source.columns is not None:
        order = source.columns[columns.start : columns.stop]
        if whole.format.is_gguf:
            return Matrix(whole.format, whole.codes, columns=order)
        return Matrix(Format.DENSE, whole.codes[:, order.to(device)])
    if whole.format is Format.DENSE:
        return Matrix(Format.DENSE, cut(whole.codes, columns))
    groups = groups_of(columns, whole.format)
    blocks = cut(whole.format.blocks.split(whole.codes), groups).flatten(1)
    return columns_of_blocks(whole.format, blocks, groups.start, columns)


def _scaled_nvfp4(source: Source, blocks: Tensor) -> Matrix:
    """ggml's NVFP4 blocks and their tensor's factor, as our own NVFP4 with the same codes."""
    assert source.scales is not None
    factors, kind = read_values(source.scales), Format.GGUF_NVFP4.blocks
    factor = float(factors[int(source.rows[0]) * len(factors) // source.tensor.height])
    codes, scales = kind.read_codes(blocks).codes, kind.read_scales(blocks).scales
    with naming_the_file(source.tensor.path):
        if not 1e-38 < factor < 1e38 or (scales >= 0x7F).any():
            raise DamagedError(f"the tensor {source.tensor.name} has an invalid scale")
    if source.columns is not None:
        order = source.columns.to(blocks.device)
        codes, scales = (
            codes[:, order],
            scales[:, order[:: Format.NVFP4.group] // Format.NVFP4.group],
        )
    divisors = torch.full((len(codes),), 1 / factor, device=blocks.device)
    return Matrix(Format.NVFP4, codes, scales.contiguous().view(torch.float8_e4m3fn), divisors)
