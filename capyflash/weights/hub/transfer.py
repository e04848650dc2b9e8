"""One file on the hub: any range of its bytes, or all of it in a download that can be resumed.

The hub's own client starts an interrupted file again from zero, and checks only its length.
"""

import hashlib
import logging
import re
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

import httpx2
from huggingface_hub import constants, get_hf_file_metadata, get_session, hf_hub_url
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import WeakFileLock, build_hf_headers, hf_raise_for_status, tqdm

from capyflash.errors import ModelError

log = logging.getLogger(__name__)

_SHA256 = re.compile("[0-9a-f]{64}")
_PARTIAL = ".incomplete"
_BUSY_STATUSES = (408, 429, 500, 502, 503, 504)
_RETRY_SECONDS = (0, 1, 2, 4, 8)


class RemoteFile:
    """It is pinned to the commit that was current when this object was made."""

    def __init__(self, repository: str, name: str):
        self.repository, self.name = repository, name
        facts = get_hf_file_metadata(hf_hub_url(repository, name), retry_on_errors=True)
        if facts.size is None or not re.fullmatch(r"[\w-]+", facts.etag or ""):
            raise ModelError(f"the hub gives no size or hash for {name}; check HF_ENDPOINT")
        self.size: int = facts.size
        self._url = hf_hub_url(repository, name, revision=facts.commit_hash)
        # The client links a file that it finds under this name, instead of downloading it.
        self._blob = _blobs(repository) / str(facts.etag)
        self._partial = self._blob.with_suffix(_PARTIAL)

    @property
    def missing_bytes(self) -> int:
        if self._blob.exists():
            return 0
        return max(0, self.size - (self._partial.stat().st_size if self._partial.exists() else 0))

    def read(self, offset: int, size: int) -> bytes:
        """The result is shorter if the file ends first."""
        return b"".join(self._stream(offset, min(offset + size, self.size)))

    def download(self) -> None:
        """Puts the file into the hub's cache. However this ends, the bytes so far are kept."""
        self._blob.parent.mkdir(parents=True, exist_ok=True)
        with WeakFileLock(_lock_of(self._blob)):
            # Under the lock, any other partial copy is one that the hub's client left behind.
            for abandoned in self._blob.parent.glob(f"{self._blob.name}.*{_PARTIAL}"):
                abandoned.unlink()
            if self._blob.exists():
                return
            # Large files are named by their SHA-256; small ones by a hash that mirrors may change.
            if self._complete() != self._blob.name and _SHA256.fullmatch(self._blob.name):
                self._partial.unlink()
                raise ModelError(
                    f"{self.name} of {self.repository} does not match its SHA-256, so it was "
                    "deleted; run again to download it anew"
                )
            self._partial.rename(self._blob)

    def _complete(self) -> str:
        """Appends what the partial file lacks, and returns the SHA-256 of the whole."""
        with self._partial.open("a+b") as file:
            file.seek(0)
            digest = hashlib.file_digest(file, "sha256")
            done = file.tell()
            with self._progress_bar(done) as bar:
                for piece in self._stream(done, self.size):
                    file.write(piece)
                    file.flush()
                    digest.update(piece)
                    bar.update(len(piece))
        return digest.hexdigest()

    def _progress_bar(self, done: int) -> tqdm:
        """Files that arrive within a second get none."""
        return tqdm(
            desc=self.name, initial=done, total=self.size, unit="B", unit_scale=True, delay=1
        )

    def _stream(self, begin: int, end: int) -> Iterator[bytes]:
        """Goes on after a broken connection, until several tries in a row have brought nothing."""
        failures = 0
        while begin < end:
            try:
                for piece in self._request(begin, end):
                    begin, failures = begin + len(piece), 0
                    yield piece
            except (httpx2.TransportError, ConnectionError) as error:
                if failures == len(_RETRY_SECONDS):
                    raise
                log.warning("%s: %s; going on from byte %d", self.name, error, begin)
                time.sleep(_RETRY_SECONDS[failures])
                failures += 1

    def _request(self, begin: int, end: int) -> Iterator[bytes]:
        headers = {"Range": f"bytes={begin}-{end - 1}", "Accept-Encoding": "identity"}
        with get_session().stream(
            "GET",
            self._url,
            headers=build_hf_headers() | headers,
            timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
            follow_redirects=True,
        ) as response:
            if response.status_code in _BUSY_STATUSES:
                raise ConnectionError(f"the hub answered with status {response.status_code}")
            hf_raise_for_status(response)
            # A server may ignore the range, and send the file from its start.
            position = begin if response.status_code == httpx2.codes.PARTIAL_CONTENT else 0
            for piece in response.iter_bytes():
                if in_range := piece[max(begin - position, 0) : max(end - position, 0)]:
                    yield in_range
                position += len(piece)
                if position > end:
                    return
        if position < end:
            raise ConnectionError("the hub sent less than was asked for")


def download_all(files: list[RemoteFile]) -> None:
    """Refuses at once if the disk cannot hold them."""
    cache = Path(constants.HF_HUB_CACHE)
    cache.mkdir(parents=True, exist_ok=True)
    needed, free = sum(file.missing_bytes for file in files), shutil.disk_usage(cache).free
    if needed > free:
        raise ModelError(
            f"{files[0].repository} needs {needed / 1e9:.1f} GB more in {cache}, which has "
            f"{free / 1e9:.1f} GB free; make room, or set HF_HOME to a folder on another disk"
        )
    if needed >= 1e8:
        log.info("Downloading %.1f GB of %s into %s", needed / 1e9, files[0].repository, cache)
    for file in files:
        file.download()


def delete_outdated_partials(repository: str, current_hashes: set[str]) -> None:
    """A file that has been replaced on the hub since its download broke off will never resume."""
    for partial in _blobs(repository).glob(f"*{_PARTIAL}"):
        if _SHA256.fullmatch(partial.stem) and partial.stem not in current_hashes:
            partial.unlink(missing_ok=True)


def _blobs(repository: str) -> Path:
    folder = repo_folder_name(repo_id=repository, repo_type="model")
    return Path(constants.HF_HUB_CACHE, folder, "blobs")


def _lock_of(blob: Path) -> Path:
    """The lock that the hub's client takes for the same file."""
    repository = blob.parents[1]
    folder = repository.parent / ".locks" / repository.name
    folder.mkdir(parents=True, exist_ok=True)
    return folder / f"{blob.name}.lock"
