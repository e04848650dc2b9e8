"""The text of a file that is attached to a message."""

import mimetypes
import re
from base64 import b64decode
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from urllib.parse import unquote, unquote_to_bytes

from capyflash.frontend.fields import JsonObject, invalid, validate, well_formed

_TEXT_TYPE = re.compile(
    r"text/.+|application/(.+\+)?(x-)?(json|ndjson|xml|yaml|toml|javascript|typescript|sh|sql)"
)
_UNKNOWN_TYPES = ("", "application/octet-stream")
_NOT_TEXT = re.compile(r"\A%PDF-|[\x00-\x06\x0e-\x19]")
_TEXT_SUFFIXES = (".md", ".log", ".yaml", ".yml", ".toml", ".jsonl", ".rs", ".go", ".ts", ".java")


class _File(JsonObject):
    """OpenAI's, Anthropic's and LangChain's fields, for a file that is in the request itself."""

    file_data: str = ""
    file_url: str = ""
    data: str = ""
    url: str = ""
    media_type: str = ""
    mime_type: str = ""
    filename: str = ""


def document_text(part: JsonObject) -> str | None:
    """None unless the part holds a file of text."""
    key = next((key for key in ("file", "source") if isinstance(part.raw.get(key), dict)), None)
    file = validate(part.raw[key], _File, part.param(key)) if key else part.read_as(_File)
    if file.raw.get("type") == "text":
        return file.data
    content = file.file_data or file.data
    uri = content or file.file_url or file.url
    if uri.startswith("data:"):
        header, _, content = uri.removeprefix("data:").partition(",")
    elif content:
        header = f"{file.media_type or file.mime_type};base64"
    else:
        return None
    media_type, *parameters = map(str.strip, header[:1000].lower().split(";"))
    if media_type in _UNKNOWN_TYPES:
        media_type = _type_by_name(file.filename)
    unknown = media_type in _UNKNOWN_TYPES
    if not (unknown or _TEXT_TYPE.fullmatch(media_type)):
        return None
    charsets = (p.removeprefix("charset=") for p in parameters if p.startswith("charset="))
    try:
        data = _from_base64(content) if "base64" in parameters else unquote_to_bytes(content)
        usual = "utf-16" if data.startswith((BOM_UTF16_LE, BOM_UTF16_BE)) else "utf-8"
        text = data.decode(next(charsets, usual), "strict" if unknown else "replace")
    except (ValueError, LookupError) as error:
        if unknown:
            return None
        problem = f"holds a file that cannot be decoded ({str(error)[:80]}); check its encoding"
        raise invalid(part.path, problem, "invalid_media") from None
    return None if unknown and _NOT_TEXT.search(text) else well_formed(text).removeprefix("\ufeff")


def _from_base64(text: str) -> bytes:
    """In either alphabet, padded or not. Skipping other characters would turn prose into noise."""
    digits = unquote(text).replace("\r", "").replace("\n", "").strip().rstrip("=")
    return b64decode(digits + "=" * (-len(digits) % 4), altchars=b"-_", validate=True)


def _type_by_name(filename: str) -> str:
    if filename.lower().endswith(_TEXT_SUFFIXES):
        return "text/plain"
    return mimetypes.guess_type(f"file/{filename}")[0] or ""
