"""From what the user typed to a checkpoint."""

import logging
import os
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from capyflash.errors import ModelError
from capyflash.weights.architecture import Architecture
from capyflash.weights.checkpoint import Checkpoint
from capyflash.weights.drafted import DraftedCheckpoint
from capyflash.weights.gguf.file import is_gguf
from capyflash.weights.gguf.reader import GgufDrafter, GgufModel
from capyflash.weights.huggingface.folder import Folder
from capyflash.weights.huggingface.reader import HuggingFaceCheckpoint
from capyflash.weights.ninfer.reader import NinferCheckpoint
from capyflash.weights.parameters import list_parameters
from capyflash.weights.quantised import QuantisedCheckpoint
from capyflash.weights.random_weights import RandomCheckpoint
from capyflash.weights.recipes import Recipe, find_recipe

if TYPE_CHECKING:
    from capyflash.weights.hub.repository import Repository

log = logging.getLogger(__name__)

HUB_ID = r"\w[\w.-]*/[\w.-]+(:.+)?"
FILE_SUFFIXES = (".ninfer", ".json", ".safetensors", ".gguf")


def resolve(model: str, *, weights: bool = True) -> str:
    """The local path of a `.ninfer` or `.gguf` file, a model folder, its config, or a hub id.

    A hub model is downloaded if need be; with `weights=False`, only its config and tokenizer.
    """
    if not _is_hub_id(model):
        return str(_existing(model))
    repository = _repository(model)
    return str(repository.cached(weights) or repository.download(weights))


def resolve_pair(
    model: str, drafter: str | None, weights: bool, vet: Callable[[str, str | None], object]
) -> tuple[str, str | None]:
    """Before any weights are downloaded, `vet` sees the paths from `headers_of`, and may refuse."""
    if weights and any(_must_download(name) for name in (model, drafter) if name):
        with headers_of(model, drafter) as paths:
            vet(*paths)
    return resolve(model, weights=weights), drafter and resolve(drafter, weights=weights)


@contextmanager
def headers_of(
    model: str, drafter: str | None, weights: bool = True
) -> Iterator[tuple[str, str | None]]:
    """As `resolve_pair`, but a temporary copy of their headers stands in for absent weights.

    Open these paths only to size the model, through `SizingCheckpoint`.
    """
    with ExitStack() as stack:

        def local_path(name: str) -> str:
            if not (weights and _must_download(name)):
                return resolve(name, weights=weights)
            scratch = stack.enter_context(TemporaryDirectory(prefix="capyflash-"))
            return str(_repository(name).copy_headers(Path(scratch)))

        yield local_path(model), drafter and local_path(drafter)


def open_checkpoint(
    path: str,
    *,
    random_weights: str | None = None,
    drafter: str | None = None,
    quantize: str | None = None,
    mmproj: str | None = None,
    search_scales: bool = True,
) -> Checkpoint:
    """Open what `resolve` returned, reading headers only.

    `random_weights` names a recipe to make up all weights with, and `quantize` one to apply to
    plain weights as they are read. `drafter` is a DFlash or DFlash2 checkpoint, which replaces any
    drafter that the model stores. `mmproj` is the vision file of a GGUF model. Without
    `search_scales`, `quantize` fits each scale to the largest value of its group.
    """
    recipe = None if random_weights is None else find_recipe(random_weights)
    model = _open_model(_existing(path), recipe, _existing(mmproj) if mmproj else None)
    if drafter is not None:
        model = DraftedCheckpoint(model, _open_drafter(_existing(drafter), recipe))
    if recipe is not None:
        check_recipe(recipe, model)
    if quantize is not None:
        recipe = check_recipe(find_recipe(quantize), model)
        recipe = replace(recipe, search_scales=recipe.search_scales and search_scales)
        model = QuantisedCheckpoint(model, recipe)
    return model


def open_outline(model: str, drafter: str | None = None) -> Checkpoint:
    """For sizing a model, from what the user typed. No weights are downloaded.

    Where a folder has none, BF16 ones of the config's shapes stand in.
    """
    path = Path(resolve(model, weights=False))
    stand_in = _stand_in(Folder(path)) if _is_folder(path) else None
    outline = _open_model(path, stand_in)
    if stand_in:
        outline.proposal_rows = None  # No folder stores a proposal head.
    if drafter is None:
        return outline
    path = Path(resolve(drafter, weights=False))
    stand_in = _stand_in(Folder(path)) if _is_folder(path) else None
    return DraftedCheckpoint(outline, _open_drafter(path, stand_in))


def check_recipe(recipe: Recipe, model: Checkpoint) -> Recipe:
    """Each pattern of a recipe file must match a parameter, or the proposal head yet to come."""
    if recipe.base:
        parameters = list_parameters(Architecture.of(model.configs), proposal_rows=1)
        recipe.check_patterns(parameter.name for parameter in parameters)
    return recipe


def _open_model(path: Path, recipe: Recipe | None, mmproj: Path | None = None) -> Checkpoint:
    if not _is_folder(path) and is_gguf(path):
        return _stored_or_random(GgufModel(path, mmproj), recipe)
    if mmproj:
        raise ModelError(f"{path} is not a GGUF file, so it takes no --mmproj; drop that flag")
    if not _is_folder(path):
        return _stored_or_random(NinferCheckpoint(path), recipe)
    folder = Folder(path)
    return _open_folder(folder, folder.model_configs(), recipe)


def _open_drafter(path: Path, recipe: Recipe | None) -> Checkpoint:
    if _is_folder(path):
        folder = Folder(path)
        return _open_folder(folder, folder.drafter_configs(), recipe)
    if not is_gguf(path):
        raise ModelError(
            f"{path} is a file that is not GGUF; give --drafter a DFlash checkpoint's folder, "
            ".gguf file or hub id"
        )
    return _stored_or_random(GgufDrafter(path), recipe)


def _stored_or_random(stored: Checkpoint, recipe: Recipe | None) -> Checkpoint:
    if recipe is None:
        return stored
    return RandomCheckpoint(stored.name, stored.configs, stored.resource, recipe)


def _open_folder(
    folder: Folder, configs: dict[str, dict[str, Any]], recipe: Recipe | None
) -> Checkpoint:
    if recipe is None:
        return HuggingFaceCheckpoint(folder, configs)
    return RandomCheckpoint(folder.name, configs, folder.resource, recipe)


def _stand_in(folder: Folder) -> Recipe | None:
    if folder.has_weights():
        return None
    caveat = ", though the real ones are quantised" if folder.quantization().quant_method else ""
    log.warning("%s lacks its weights here, so sizes are those of BF16 ones%s", folder.name, caveat)
    return find_recipe("bf16")


def _is_folder(path: Path) -> bool:
    return path.is_dir() or path.suffix == ".json"


def _must_download(model: str) -> bool:
    return _is_hub_id(model) and _repository(model).cached() is None


def _repository(hub_id: str) -> "Repository":
    from capyflash.weights.hub.repository import Repository  # The hub's client is slow to import.

    return Repository(hub_id)


def _is_hub_id(model: str) -> bool:
    """A mistyped path should be reported as one, not sent to the hub."""
    if not re.fullmatch(HUB_ID, model) or model.partition(":")[0].endswith(FILE_SUFFIXES):
        return False
    return not os.path.exists(model.split("/")[0])


def _existing(name: str) -> Path:
    # Links are not followed: in the hub's cache, the model's other files lie beside the link.
    path = os.path.expanduser(name)
    if not (os.path.isfile(path) or os.path.isdir(path)):
        raise ModelError(
            f"{name}: no such file or folder; give a .ninfer or .gguf file, a Hugging Face folder "
            "or a hub id such as Qwen/Qwen3.5-0.8B"
        )
    return Path(path).absolute()
