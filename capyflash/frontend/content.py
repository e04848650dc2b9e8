"""The content of a message: text, media and earlier reasoning, in any protocol's spelling."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field

from capyflash.frontend.documents import document_text
from capyflash.frontend.fields import JsonObject, quoted

_REASONING_TYPES = ("thinking", "reasoning", "reasoning_text", "redacted_thinking")
_MEDIA_KINDS = {
    **dict.fromkeys(("image", "image_url", "imageurl", "input_image"), "image"),
    **dict.fromkeys(("video", "video_url", "videourl", "input_video"), "video"),
    **dict.fromkeys(("file", "document", "input_file"), "document"),
    **dict.fromkeys(("audio", "audio_url", "input_audio"), "audio"),
}


@dataclass(frozen=True)
class Media:
    kind: str
    param: str
    """Where the request holds it."""
    source: str | bytes | None = field(default=None, repr=False)
    """A path, a URL, a data URI or a file's contents. It is checked only if it is read."""
    text: str | None = field(default=None, repr=False)
    """What a document of plain text says."""

    @property
    def visual(self) -> bool:
        return self.kind in ("image", "video")


Part = str | Media


class Block(JsonObject):
    """One part of a message's content, before its type has been looked at."""

    type: str = "text"


Content = str | list[str | Block]


class _TextBlock(JsonObject):
    text: str


class _RefusalBlock(JsonObject):
    refusal: str


class _Thought(JsonObject):
    """A piece of earlier reasoning. An encrypted one has none of these."""

    text: str = ""
    thinking: str | list[Block] = ""
    reasoning: str = ""
    summary: str | list[Block] = ""


Thoughts = str | bool | _Thought | list[str | _Thought]


def read_thoughts(thoughts: Thoughts | list[Block] | Block) -> str:
    if isinstance(thoughts, str | bool):  # Some clients note only whether there was any.
        return thoughts if isinstance(thoughts, str) else ""
    if isinstance(thoughts, list):
        return "".join(map(read_thoughts, thoughts))
    thought = thoughts.read_as(_Thought)
    return read_thoughts(thought.thinking or thought.text or thought.reasoning or thought.summary)


def read_content(content: Content | None) -> tuple[list[Part], str]:
    """The parts to show, and the reasoning that was among them."""
    parts, reasoning = [], ""
    for part in [content] if isinstance(content, str) else content or []:
        if isinstance(part, Block) and part.type in _REASONING_TYPES:
            reasoning += read_thoughts(part)
        else:
            parts.append(part if isinstance(part, str) else read_part(part))
    return parts, reasoning


def read_part(block: Block) -> Part:
    if block.type in ("text", "input_text", "output_text"):
        return block.read_as(_TextBlock).text
    if block.type == "refusal":
        return block.read_as(_RefusalBlock).refusal
    if kind := _MEDIA_KINDS.get(block.type):
        text = document_text(block) if kind == "document" else None
        return Media(kind, block.path, _read_source(block, kind), text)
    raise block.invalid("type", f"{quoted(block.type)} is not a known kind of content")


def _read_source(block: Block, kind: str) -> str | bytes | None:
    """Takes any protocol's spelling. Only Python's callers can give bytes or a path object."""
    values = map(block.raw.get, (kind, f"{kind}_url", f"{kind}url", "source", "url", "path"))
    source = next((value for value in values if value is not None), None)
    if isinstance(source, dict):
        data = source.get("data")
        source = f"data:;base64,{data}" if isinstance(data, str) else source.get("url")
    if isinstance(source, os.PathLike):
        return os.fsdecode(os.path.abspath(source))
    return source if isinstance(source, str | bytes) else None


def separated(parts: Iterable[Part]) -> list[Part]:
    """Puts a newline between texts, for protocols in which each is a block of its own."""
    pieces: list[Part] = []
    for part in filter(None, parts):
        if pieces and isinstance(pieces[-1], str) and isinstance(part, str):
            pieces.append("\n")
        pieces.append(part)
    return pieces
