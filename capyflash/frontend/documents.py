"""The text of a file that is attached to a message."""

import mimetypes
import re
from urllib.request import DataHandler, Request

from capyflash.frontend.fields import JsonObject, invalid, validate, well_formed

_TEXT_TYPE = re.compile(
    r"text/.+|application/(.+\+)?(x-)?(json|ndjson|xml|yaml|toml|javascript|typescript|sh|sql)"
)
_TEXT_SUFFIXES = (".md", ".log", ".yaml", ".yml", ".toml", ".jsonl", ".rs", ".go", ".ts", ".java")


class _File(JsonObject):
    """OpenAI's fields and Anthropic's, for a file that is in the request itself."""

    file_data: str = ""
    file_url: str = ""
    data: str = ""
    url: str = ""
    media_type: str = ""
    filename: str = ""


def document_text(part: JsonObject) -> str | None:
    """None unless the part holds a file of text."""
    key = next((key for key in ("file", "source") if isinstance(part.raw.get(key), dict)), None)
    file = validate(part.raw[key], _File, part.param(key)) if key else part.read_as(_File)
    content = file.file_data or file.data
    uri = content or file.file_url or file.url
    if uri.startswith("data:"):
        declared, content = re.split("[;,]", uri[5:200])[0].lower(), uri
    elif content:
        declared, content = file.media_type, f"data:{file.media_type or 'text/plain'};base64,{uri}"
    else:
        return None
    if not _is_text(declared.partition(";")[0], file.filename):
        return None
    try:
        reply = DataHandler().data_open(Request(content))
        charset = reply.headers.get_content_charset("utf-8") if declared else "utf-8"
        return well_formed(reply.read().decode(charset, "replace")).removeprefix("\ufeff")
    except (ValueError, LookupError) as error:
        problem = f"holds a file that cannot be decoded ({str(error)[:80]}); check its encoding"
        raise invalid(part.path, problem, "invalid_media") from None


def _is_text(media_type: str, filename: str) -> bool:
    if media_type in ("", "application/octet-stream"):
        guessed = "text/plain" if filename.lower().endswith(_TEXT_SUFFIXES) else None
        media_type = guessed or mimetypes.guess_type(f"file/{filename}")[0] or ""
    return bool(_TEXT_TYPE.fullmatch(media_type))
