"""The files that add a vision tower or MTP to a model, found beside it."""

import logging
from collections.abc import Callable
from pathlib import Path

from capyflash.errors import ModelError
from capyflash.weights.gguf.file import GgufFile
from capyflash.weights.gguf.file_names import SUFFIX, companion_names
from capyflash.weights.gguf.header import naming_the_file
from capyflash.weights.gguf.names import check_tensor_names

log = logging.getLogger(__name__)


def find_companion(model: GgufFile, role: str, fits: Callable[[GgufFile], bool]) -> GgufFile | None:
    """A folder may hold the files of many models, so a companion must fit and be unambiguous.

    One that cannot be read does not keep the model from running without it.
    """
    own = model.path.parent
    fitting = _fitting(own, model, role, fits) or _fitting(own.parent, model, role, fits)
    fitting = [file for file in fitting if _origin(file) == _origin(model)] or fitting
    if len({_origin(file) for file in fitting}) > 1:
        log.warning(
            "not using %s, since they come from different models and none from %s",
            " or ".join(file.path.name for file in fitting),
            model.name,
        )
        return None
    return fitting[0] if fitting else None


def _fitting(
    folder: Path, model: GgufFile, role: str, fits: Callable[[GgufFile], bool]
) -> list[GgufFile]:
    fitting = []
    for name in companion_names(map(str, folder.glob(f"*{SUFFIX}")), str(model.path), role):
        try:
            file = GgufFile(Path(name))
            with naming_the_file(file.path):
                if fits(file):
                    check_tensor_names(file)
                    fitting.append(file)
        except ModelError as error:
            log.warning("not using a file beside the model: %s", error)
    return fitting


def _origin(file: GgufFile) -> str:
    with naming_the_file(file.path):
        return file.value("general.name", str, "")
