"""Everything in a model folder but the weights themselves."""

import fnmatch
import os
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from capyflash.errors import ModelError
from capyflash.weights.families import DFLASH, family_of
from capyflash.weights.gguf.file_names import model_names
from capyflash.weights.huggingface.quantization_config import QuantizationConfig
from capyflash.weights.huggingface.rope import with_rope_parameters

CONFIG = "config.json"
INDEX = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
EXTRA_FILES = ("*mtp*.safetensors", "*visual*.safetensors")
"""Files of optional components, which are often added or deleted without updating the index."""
DRAFTERS = {"DFlashDraftModel": "dflash", "DFlash2DraftModel": "dflash2"}

T = TypeVar("T")


class Index(msgspec.Struct):
    weight_map: dict[str, str] = {}


class Outline(msgspec.Struct):
    """The members of a config that say what it holds."""

    architectures: list[str] | None = None
    model_type: str = ""
    tie_word_embeddings: bool | None = None
    text_config: dict[str, Any] | None = None
    vision_config: dict[str, Any] | None = None
    quantization_config: dict[str, Any] | None = None


class Folder:
    """Opened from the folder's own path or from that of its config."""

    def __init__(self, path: Path):
        self._config_path = path / CONFIG if path.is_dir() else path
        self.path = self._config_path.parent
        if not self._config_path.is_file():
            cure = "give a model's folder, or a .gguf or .ninfer file"
            if names := model_names(file.name for file in self.path.glob("*.gguf")):
                cure = f"give one of its GGUF files, such as {self.path / names[0]}"
            raise ModelError(f"{path} has no {CONFIG}; {cure}")
        self._config = _read_json(self._config_path, dict[str, Any])
        self._outline = _read_json(self._config_path, Outline)

    @property
    def name(self) -> str:
        """The hub id of a cached download, else the folder's name."""
        path = self.path.resolve()
        repository = path.parent.parent.name
        if path.parent.name == "snapshots" and repository.startswith("models--"):
            return repository.removeprefix("models--").replace("--", "/")
        return os.fsencode(path.name).decode(errors="replace")

    def resource(self, name: str) -> bytes | None:
        path = self._config_path if name == CONFIG else self.path / name
        return _read(path) if path.is_file() else None

    def model_configs(self) -> dict[str, dict[str, Any]]:
        """The components that the config describes, whether or not their weights are stored."""
        if self.drafter:  # Its model_type is Qwen3's.
            raise ModelError(f"{self.name} is a drafter; give it as --drafter, with its model")
        outline = self._outline
        text = dict(outline.text_config or self._config)
        if outline.text_config:
            text.setdefault("model_type", f"{outline.model_type}_text")
        if outline.tie_word_embeddings is not None:  # The outer config decides about the head.
            text["tie_word_embeddings"] = outline.tie_word_embeddings
        text.setdefault("tie_word_embeddings", False)

        configs = {"text": with_rope_parameters(text, family_of(text.get("model_type")))}
        if text.get("mtp_num_hidden_layers"):
            configs["mtp"] = mtp_config(text)
        if outline.vision_config:
            configs["vision"] = outline.vision_config
        return configs

    @property
    def drafter(self) -> str | None:
        """`dflash` or `dflash2`, if the folder holds a drafter and not a model."""
        return next(filter(None, map(DRAFTERS.get, self._outline.architectures or ())), None)

    def drafter_configs(self) -> dict[str, dict[str, Any]]:
        if self.drafter:
            return {self.drafter: with_rope_parameters(self._config, DFLASH)}
        raise ModelError(
            f"{self.path} holds {self._outline.architectures or 'no architecture'}, not a drafter; "
            "give a DFlash or DFlash2 checkpoint"
        )

    def quantization(self) -> QuantizationConfig:
        """How the weights are quantised. A method that cannot be read is refused."""
        config = self._outline.quantization_config or {}
        try:
            quantization = msgspec.convert(config, QuantizationConfig)
            obstacle = quantization.obstacle()
        except msgspec.ValidationError as error:
            obstacle = f"{config.get('quant_method')!r} in an unknown form ({error})"
        if obstacle:
            raise ModelError(
                f"{self.name} is quantised with {obstacle}, which capyflash cannot read; "
                "use its BF16, FP8, NVFP4, int4 or GGUF release"
            )
        return quantization

    def has_weights(self) -> bool:
        return all(os.path.isfile(self.path / name) for name in self.shard_names())

    def shard_names(self) -> list[str]:
        """The weight files that must be present."""
        if not (self.path / INDEX).is_file():
            return [SINGLE_FILE]
        listed = set(_read_json(self.path / INDEX, Index).weight_map.values())
        if SINGLE_FILE in listed:
            listed -= {name for pattern in EXTRA_FILES for name in fnmatch.filter(listed, pattern)}
        names = sorted(listed) or [SINGLE_FILE]
        if SINGLE_FILE not in names and (self.path / SINGLE_FILE).is_file():
            return [SINGLE_FILE]  # The index is left over from before a merge.
        for name in names:
            if Path(name).name != name or not name.endswith(".safetensors"):
                raise ModelError(
                    f"{self.path / INDEX} lists {name!r}, which is not a safetensors file "
                    "beside it; download the model again"
                )
        return names


def mtp_config(text: dict[str, Any]) -> dict[str, Any]:
    return {"architectures": ["Qwen3_5MoeMTP" if "num_experts" in text else "Qwen3_5MTP"]}


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}; check its permissions") from None


def _read_json(path: Path, schema: type[T]) -> T:
    try:
        return msgspec.json.decode(_read(path), type=schema)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise ModelError(f"{path} is damaged: {error}; download it again") from None
