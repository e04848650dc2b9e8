"""The bytes of a media file, from a data URI, a URL or a path."""

import base64
import os
import re
from urllib.parse import unquote, urlsplit

from capyflash.frontend.fields import quoted
from capyflash.frontend.media.limits import Budget, unreadable
from capyflash.frontend.options import Policy

_SCHEME = re.compile(r"\s*(data|https?|file):", re.IGNORECASE)
# Base64 comes wrapped in lines, unpadded, and in the alphabet for URLs.
_STANDARD_ALPHABET = bytes.maketrans(b"-_", b"+/")
_FILLER = b" \t\r\n="


def read_source(source: str | bytes | None, policy: Policy, budget: Budget) -> bytes:
    data = source if isinstance(source, bytes) else _read_named(source, policy, budget)
    budget.check_bytes(len(data))
    budget.file_bytes -= len(data)
    return data


def _read_named(source: str | None, policy: Policy, budget: Budget) -> bytes:
    scheme = match[1].lower() if (match := _SCHEME.match(source or "")) else None
    if source and scheme == "data":
        return _decode_data_uri(source, budget)
    if source and scheme in ("http", "https"):
        from capyflash.frontend.media.download import Downloader

        return Downloader(policy.allow_private_media_urls).fetch(source.strip(), budget)
    if not policy.allow_media_files:
        raise unreadable("must hold a base64 data URI or an HTTP(S) URL")
    if not source:
        raise unreadable("must hold a path, a base64 data URI or an HTTP(S) URL")
    return _read_file(source, scheme == "file", budget)


def _decode_data_uri(uri: str, budget: Budget) -> bytes:
    """The declared type is ignored: clients often get it wrong, and the bytes say what they are."""
    header, _, payload = uri.partition(",")
    if not header.lower().endswith(";base64"):
        raise unreadable("is a data URI without ;base64, before its data")
    try:
        text = unquote(payload).encode("ascii").translate(_STANDARD_ALPHABET, _FILLER)
        budget.check_bytes(len(text) * 3 // 4)
        return base64.b64decode(text + b"=" * (-len(text) % 4), validate=True)
    except ValueError:
        raise unreadable("is not valid base64") from None


def _read_file(name: str, is_url: bool, budget: Budget) -> bytes:
    try:
        path = unquote(urlsplit(name).path) if is_url else os.path.expanduser(name)
        with open(path, "rb") as file:
            budget.check_bytes(os.fstat(file.fileno()).st_size)
            return file.read(budget.file_bytes + 1)  # A pipe or a device has no size.
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        cure = "check the path, which starts from the working directory"
        raise unreadable(f"cannot be read from {quoted(name)}: {cause}; {cure}") from None
