"""Which of a repository's files make the model: a checkpoint, or `.ninfer` or `.gguf` files."""

import fnmatch
import glob
import os
import shlex
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path

import httpx2
from huggingface_hub import HfApi, RepoFile, snapshot_download
from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import disable_progress_bars

from capyflash.errors import ModelError
from capyflash.weights.gguf import file_names as gguf
from capyflash.weights.hub.headers import copy_gguf, copy_ninfer, copy_safetensors
from capyflash.weights.hub.transfer import RemoteFile, delete_outdated_partials, download_all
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
_NINFER = ".ninfer"


class Repository:
    """`OWNER/REPO`, or `OWNER/REPO:NAME` for one of its `.ninfer` or `.gguf` files.

    With `weights=False`, the model is only a checkpoint's config and tokenizer.
    """

    def __init__(self, hub_id: str):
        self._id, _, self._choice = hub_id.partition(":")

    def cached(self, weights: bool = True) -> Path | None:
        """The model in the hub's cache, if it is whole there. The hub is asked only in doubt."""
        folder = None if self._choice else self._cached_folder(weights)
        # A drafter has no tokenizer; a model without one may have been interrupted before it.
        if folder and (folder.drafter or os.path.isfile(folder.path / "tokenizer.json")):
            return folder.path
        if path := self._cached_ninfer(exactly=True):
            return path
        try:
            self._files  # noqa: B018
        except ModelError:  # Without the hub, what the cache has is the best that can be had.
            if path := folder.path if folder else self._cached_ninfer(exactly=False):
                return path
            if path := self._cached_gguf(listing=None):
                return path
            raise
        return self._cached_gguf(self._files)

    def download(self, weights: bool = True) -> Path:
        if not (names := self._gguf_files(self._files) or self._ninfer_files()):
            folder = self._fetch_side_files()
            return self._fetch(self._shards(folder)) if weights else folder.path
        if not weights:
            raise ModelError(
                f"{self._id} has its config inside {names[0]}, and this command fetches no "
                f"weights; run `hf download {shlex.join([self._id, *names])}` first"
            )
        return self._fetch(names) / names[0]

    def copy_headers(self, scratch: Path) -> Path:
        """The model without its weights, in a folder under `scratch`; see `hub.headers`."""
        # A folder takes its public name from a path that is laid out as the cache's are.
        copy = scratch / repo_folder_name(repo_id=self._id, repo_type="model") / "snapshots/headers"
        copy.mkdir(parents=True)
        with self._explaining_failures():
            if names := self._gguf_files(self._files):
                return copy_gguf(self._look_up(names), copy)
            if names := self._ninfer_files():
                return copy_ninfer(self._look_up(names), copy)
            folder = self._fetch_side_files()
            for name in self._files.keys() & SIDE_FILES:
                (copy / name).symlink_to(folder.path.absolute() / name)
            copy_safetensors(self._look_up(self._shards(folder)), copy)
        return copy

    @cached_property
    def _files(self) -> dict[str, RepoFile]:
        with self._explaining_failures():
            tree = HfApi().list_repo_tree(self._id, recursive=True)
            return {entry.path: entry for entry in tree if isinstance(entry, RepoFile)}

    def _gguf_files(self, files: Collection[str]) -> list[str]:
        """The chosen GGUF model's files. A checkpoint or a `.ninfer` file that the id fits wins."""
        if self._matches(files) or (not self._choice and {INDEX, SINGLE_FILE} & {*files}):
            return []
        if not (model := gguf.choose(files, self._choice)):
            return []
        names = gguf.files_to_fetch(files, model)
        for name in sorted({*names} - {*files}):
            raise ModelError(f"{self._id} lacks the shard {name}; use another release")
        return names

    def _ninfer_files(self) -> list[str]:
        """The chosen file and then its parts; none if the model is a checkpoint."""
        matches = self._matches(self._files)
        if len(matches) == 1:
            return [*matches, *fnmatch.filter(self._files, f"{glob.escape(matches[0])}.part-*")]
        if not (matches or self._choice):
            return []
        if not (choices := matches or _ninfer_names(self._files) + gguf.model_names(self._files)):
            raise ModelError(f"{self._id} has no {_NINFER} or .gguf files; drop :{self._choice}")
        raise ModelError(
            f"{self._id} holds {', '.join(choices)}; name one, as in {self._id}:{choices[0]}"
        )

    def _matches(self, files: Iterable[str], exactly: bool = False) -> list[str]:
        """The `.ninfer` files that the id may mean. A checkpoint beats them unless one is named."""
        names = _ninfer_names(files := {*files})
        if not self._choice:
            return [] if files & {INDEX, SINGLE_FILE} else names
        exact = [name for name in names if self._choice in (name, name.removesuffix(_NINFER))]
        if exact or exactly:
            return exact
        return [name for name in names if self._choice.lower() in name.lower()]

    def _shards(self, folder: Folder) -> list[str]:
        folder.quantization()  # This refuses a method that could not be read.
        shards = folder.shard_names()
        if SINGLE_FILE in self._files and SINGLE_FILE not in shards:
            shards = [SINGLE_FILE]  # The index is left over from before a merge.
        for name in sorted({*shards} - self._files.keys()):
            raise ModelError(
                f"{self._id} has no {name}; use a release with safetensors weights or a "
                f"{_NINFER} file"
            )
        at_top = [name for name in self._files if "/" not in name]
        extras = {name for pattern in EXTRA_FILES for name in fnmatch.filter(at_top, pattern)}
        return sorted({*shards, *extras})

    def _fetch_side_files(self) -> Folder:
        if CONFIG not in self._files:
            raise ModelError(
                f"{self._id} has neither a {CONFIG} nor a {_NINFER} or .gguf file; "
                "use another release"
            )
        return Folder(self._fetch([name for name in SIDE_FILES if name in self._files]))

    def _fetch(self, names: list[str]) -> Path:
        """The folder in the cache that then holds these files."""
        with self._explaining_failures():
            hashes = {file.lfs.sha256 for file in self._files.values() if file.lfs}
            delete_outdated_partials(self._id, hashes)
            download_all(self._look_up(names))
            with disable_progress_bars():  # The client only has links left to make.
                return Path(snapshot_download(self._id, allow_patterns=[*map(glob.escape, names)]))

    def _look_up(self, names: list[str]) -> list[RemoteFile]:
        with ThreadPoolExecutor(8) as pool:
            return list(pool.map(partial(RemoteFile, self._id), names))

    def _cached_folder(self, weights: bool) -> Folder | None:
        try:
            folder = Folder(self._snapshot([*SIDE_FILES, *EXTRA_FILES] if weights else SIDE_FILES))
            shards = folder.shard_names() if weights else []
        except (OSError, HFValidationError, ModelError):
            return None
        return folder if all(os.path.isfile(folder.path / name) for name in shards) else None

    def _cached_ninfer(self, exactly: bool) -> Path | None:
        try:
            snapshot = self._snapshot([])
            files = (str(file.relative_to(snapshot)) for file in snapshot.rglob("*"))
            (name,) = self._matches(files, exactly)
            NinferCheckpoint(snapshot / name)  # An interrupted download may lack a part.
        except (OSError, ValueError, ModelError):
            return None
        return snapshot / name

    def _cached_gguf(self, listing: Collection[str] | None) -> Path | None:
        """What a tag means depends on the hub's `listing`. Without one, the cache's own is used."""
        try:
            snapshot = self._snapshot([])
            cached = {str(file.relative_to(snapshot)) for file in snapshot.rglob("*")}
            names = self._gguf_files(cached if listing is None else listing)
        except (OSError, ValueError, ModelError):
            return None
        return snapshot / names[0] if names and cached.issuperset(names) else None

    def _snapshot(self, patterns: list[str]) -> Path:
        """Raises `OSError` if the client knows of matching files that the cache lacks."""
        return Path(
            snapshot_download(
                self._id, allow_patterns=patterns, ignore_patterns="*/*", local_files_only=True
            )
        )

    @contextmanager
    def _explaining_failures(self) -> Iterator[None]:
        try:
            yield
        except GatedRepoError:
            raise ModelError(
                f"{self._id} is gated; accept its terms on the hub, then run `hf auth login`"
            ) from None
        except (RepositoryNotFoundError, HFValidationError):
            raise ModelError(
                f"{self._id} is neither a local path nor a model on the hub; check the name, "
                "or run `hf auth login` if it is private"
            ) from None
        except (OSError, httpx2.HTTPError) as error:
            cause = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
            raise ModelError(
                f"cannot download {self._id}: {cause}; check the connection and free disk space, "
                "then run again to go on from there"
            ) from None


def _ninfer_names(files: Iterable[str]) -> list[str]:
    return sorted(name for name in files if name.endswith(_NINFER))
