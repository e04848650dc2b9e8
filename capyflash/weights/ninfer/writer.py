"""Writing an artifact's files, so that they appear whole or not at all."""

import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import msgspec

from capyflash.errors import SettingsError
from capyflash.weights.ninfer.container import (
    ENTRY_MAGIC,
    HEADER,
    PAGE,
    PART_MAGIC,
    Segment,
    round_up,
)
from capyflash.weights.ninfer.directory import Directory, File

MAX_FILE_BYTES = 32_000_000_000

Write = Callable[[int, bytes | memoryview], None]
"""Takes `(offset in the payload, data)`, in any order. What is never written is zero."""


def lay_out(path: Path, directory: Directory) -> tuple[bytes, list[Segment]]:
    """The directory's text, with its `files` filled in, and each file's share of the payload."""
    size = max(item.offset + item.bytes for item in directory.objects)
    start = PAGE
    while True:  # The list of files lengthens the text, which may add a file.
        first = min(size, (MAX_FILE_BYTES - start) // PAGE * PAGE)
        step = (MAX_FILE_BYTES - PAGE) // PAGE * PAGE
        segments = [Segment(path, start, range(first))]
        for index, begin in enumerate(range(first, size, step), start=1):
            part = path.with_name(f"{path.name}.part-{index:04}")
            segments.append(Segment(part, PAGE, range(begin, min(begin + step, size))))
        files = [File(None if s.path == path else s.path.name, len(s.payload)) for s in segments]
        try:
            text = msgspec.json.encode(msgspec.structs.replace(directory, files=files))
        except UnicodeError:
            raise SettingsError("the output's parts need a name in UTF-8; choose another") from None
        if HEADER.size + len(text) <= start:
            return text.ljust(start - HEADER.size), segments
        start = round_up(HEADER.size + len(text), PAGE)


@contextmanager
def write_artifact(path: Path, directory: Directory) -> Iterator[Write]:
    """The files get their names when the block ends, the entry last. Nothing is replaced."""
    text, segments = lay_out(path, directory)
    artifact_id = uuid.uuid4().bytes
    heads = [HEADER.pack(PART_MAGIC, index, artifact_id) for index in range(len(segments))]
    heads[0] = HEADER.pack(ENTRY_MAGIC, len(text), artifact_id) + text
    try:
        _check_room(segments)
        with ExitStack() as stack:
            drafts = [stack.enter_context(_Draft(segment.path)) for segment in segments]
            for draft, segment, head in zip(drafts, segments, heads, strict=True):
                os.ftruncate(draft.descriptor, segment.file_bytes)
                draft.write(0, memoryview(head))

            def write(offset: int, data: bytes | memoryview) -> None:
                for draft, segment in zip(drafts, segments, strict=True):
                    if overlap := segment.overlap(offset, len(data)):
                        position, span = overlap
                        draft.write(position, memoryview(data)[span])

            yield write
            for draft in drafts:
                os.fsync(draft.descriptor)
            with ExitStack() as undo:
                for draft in reversed(drafts):
                    draft.publish()
                    undo.callback(draft.path.unlink)
                undo.pop_all()
    except OSError as error:
        raise SettingsError(
            f"cannot write {path}: {error.strerror}; choose another path, or free some space"
        ) from None


def check_destination(path: Path) -> None:
    _refuse_existing(path)
    if path.suffix == ".json":
        raise SettingsError(f"{path} would be opened as a config; end its name in .ninfer")
    if not os.access(path.parent, os.W_OK):
        raise SettingsError(
            f"cannot write {path}: its folder is missing or read-only; choose another"
        )


def _check_room(segments: list[Segment]) -> None:
    for segment in segments:
        check_destination(segment.path)
    folder = segments[0].path.parent
    needed, free = sum(segment.file_bytes for segment in segments), shutil.disk_usage(folder).free
    if needed > free:
        raise SettingsError(
            f"the output takes {needed / 1e9:.2f} GB and {folder} has {free / 1e9:.2f}; "
            "free some space"
        )


def _refuse_existing(path: Path) -> None:
    if os.path.lexists(path):
        raise SettingsError(f"{path} exists; remove it, or choose another name")


class _Draft:
    """A file with no name yet, so that even a killed process leaves nothing behind.

    Where the file system cannot do that, it has a hidden name meanwhile.
    """

    def __init__(self, path: Path):
        self.path = path
        self._hidden: Path | None = None
        try:
            self.descriptor = os.open(path.parent, os.O_TMPFILE | os.O_WRONLY, 0o666)
        except OSError:
            self._hidden = path.with_name(f".capyflash-{uuid.uuid4().hex}.tmp")
            self.descriptor = os.open(self._hidden, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o666)

    def __enter__(self) -> "_Draft":
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self.descriptor)
        if self._hidden:
            self._hidden.unlink(missing_ok=True)

    def write(self, position: int, data: memoryview) -> None:
        while data:
            count = os.pwrite(self.descriptor, data, position)
            data, position = data[count:], position + count

    def publish(self) -> None:
        _refuse_existing(self.path)
        if self._hidden:
            self._hidden.rename(self.path)
        else:
            # Any `src_dir_fd` makes Python call linkat, which alone follows the link in /proc.
            os.link(f"/proc/self/fd/{self.descriptor}", self.path, src_dir_fd=self.descriptor)
