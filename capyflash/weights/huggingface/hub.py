"""Models from the Hugging Face hub, through its cache."""

from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError

from capyflash.errors import ModelError
from capyflash.weights.huggingface.folder import CONFIG, INDEX, MTP_FILES, Folder

SIDE_FILES = [
    CONFIG,
    INDEX,
    "chat_template.jinja",
    "generation_config.json",
    "preprocessor_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "video_preprocessor_config.json",
]


def download(repository: str, *, weights: bool) -> Path:
    """The model's folder in the cache. The hub is asked only if files are missing there."""
    return _cached(repository, weights) or _fetch_missing(repository, weights)


def _cached(repository: str, weights: bool) -> Path | None:
    patterns = [*SIDE_FILES, MTP_FILES] if weights else SIDE_FILES
    try:
        path = Path(snapshot_download(repository, allow_patterns=patterns, local_files_only=True))
        shards = Folder(path).shard_names() if weights else []
    except (OSError, HFValidationError, ModelError):
        return None
    # The client can vouch for a snapshot only if it has kept the repository's listing.
    required = [CONFIG, "tokenizer.json", *shards]
    return path if all((path / name).is_file() for name in required) else None


def _fetch_missing(repository: str, weights: bool) -> Path:
    """Side files come first: they name the shards, or rule the model out."""
    path = _fetch(repository, SIDE_FILES)
    if not weights:
        return path
    folder = Folder(path)
    folder.quantization()  # refuses what could not be read
    return _fetch(repository, [*SIDE_FILES, *folder.shard_names(), MTP_FILES])


def _fetch(repository: str, patterns: list[str]) -> Path:
    try:
        return Path(snapshot_download(repository, allow_patterns=patterns))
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
