"""Models from the Hugging Face hub, through its cache: checkpoints and `.ninfer` files."""

import glob
import os
from collections.abc import Callable, Iterable
from pathlib import Path

from huggingface_hub import HfApi, snapshot_download
from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError

from capyflash.errors import ModelError
from capyflash.weights.huggingface.folder import CONFIG, EXTRA_FILES, INDEX, SINGLE_FILE, Folder
from capyflash.weights.ninfer.reader import NinferCheckpoint

SIDE_FILES = [
    CONFIG,
    INDEX,
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
    "preprocessor_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "video_preprocessor_config.json",
]
_IN_SUBFOLDERS = ["*/*"]


def download(repository: str, *, weights: bool, vet: Callable[[Path], object]) -> Path:
    """The model's folder or `.ninfer` file in the cache. The hub is asked if files are missing."""
    if path := _cached_folder(repository, weights) or _cached_artifact(repository):
        return path
    files = _listing(repository)
    if artifacts := _artifacts(files):
        return _fetch_artifact(repository, artifacts, weights)
    return _fetch_folder(repository, files, weights, vet)


def _listing(repository: str) -> list[str]:
    try:
        return HfApi().list_repo_files(repository)
    except Exception:  # Fetching will find the files in the cache, or say what is wrong.
        return []


def _artifacts(files: Iterable[str]) -> list[str]:
    """None where there is a checkpoint too. A config alone may be there to count downloads."""
    names = {*files}
    return [] if names & {INDEX, SINGLE_FILE} else sorted(n for n in names if n.endswith(".ninfer"))


def _cached_folder(repository: str, weights: bool) -> Path | None:
    patterns = [*SIDE_FILES, *EXTRA_FILES] if weights else SIDE_FILES
    try:
        path = Path(
            snapshot_download(
                repository,
                allow_patterns=patterns,
                ignore_patterns=_IN_SUBFOLDERS,
                local_files_only=True,
            )
        )
        folder = Folder(path)
        shards = folder.shard_names() if weights else []
    except (OSError, HFValidationError, ModelError):
        return None
    # The client can vouch for a snapshot only if it has kept the repository's listing.
    required = shards if folder.drafter else ["tokenizer.json", *shards]
    return path if all(os.path.isfile(path / name) for name in required) else None


def _cached_artifact(repository: str) -> Path | None:
    try:
        path = Path(snapshot_download(repository, allow_patterns=[], local_files_only=True))
        (name,) = _artifacts(str(file.relative_to(path)) for file in path.rglob("*"))
        NinferCheckpoint(path / name)  # An interrupted download may lack a part.
    except (OSError, ValueError, ModelError):
        return None
    return path / name


def _fetch_artifact(repository: str, names: list[str], weights: bool) -> Path:
    if len(names) > 1:
        raise ModelError(
            f"{repository} holds {', '.join(names)}; fetch one with "
            f"`hf download {repository} --include 'FILE*'`, and run again"
        )
    if not weights:
        raise ModelError(
            f"{repository} has its config inside {names[0]}, and this command fetches no weights; "
            f"run `hf download {repository}` first"
        )
    entry = glob.escape(names[0])
    return _fetch(repository, [entry, f"{entry}.part-*"]) / names[0]


def _fetch_folder(
    repository: str, files: list[str], weights: bool, vet: Callable[[Path], object]
) -> Path:
    """Side files come first: they name the shards, or rule the model out."""
    path = _fetch(repository, SIDE_FILES)
    if not weights:
        return path
    folder = Folder(path)
    folder.quantization()  # refuses what could not be read
    vet(path)
    shards = folder.shard_names()
    if SINGLE_FILE in files and SINGLE_FILE not in shards:
        shards = [SINGLE_FILE]
    patterns = [*SIDE_FILES, *map(glob.escape, shards), *EXTRA_FILES]
    return _fetch(repository, patterns, ignored=_IN_SUBFOLDERS)


def _fetch(repository: str, patterns: list[str], ignored: list[str] | None = None) -> Path:
    try:
        return Path(snapshot_download(repository, allow_patterns=patterns, ignore_patterns=ignored))
    except GatedRepoError:
        raise ModelError(
            f"{repository} is gated; accept its terms on the hub, then run `hf auth login`"
        ) from None
    except (RepositoryNotFoundError, HFValidationError):
        raise ModelError(
            f"{repository} is neither a local path nor a model on the hub; check the name, "
            "or run `hf auth login` if it is private"
        ) from None
    except Exception as error:  # the client passes on whatever its transports raise
        cause = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        raise ModelError(
            f"cannot download {repository}: {cause}; check the connection and free disk space, "
            "or give a local folder"
        ) from None
