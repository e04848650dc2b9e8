"""The page's files, under a content security policy that lets nothing else load or run."""

from functools import cache
from importlib.resources import files
from pathlib import PurePath

from fastapi import Response

from capyflash.errors import RequestError

_MEDIA_TYPES = {
    ".html": "text/html",
    ".js": "text/javascript",
    ".css": "text/css",
    ".svg": "image/svg+xml",
}
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "connect-src 'self'",
    "img-src 'self' data:",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # Only static/markdown.js may turn a string into elements.
    "require-trusted-types-for 'script'",
    "trusted-types markdown",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",  # After an upgrade, no old script may meet a new one.
}


def page_response() -> Response:
    return file_response("index.html")


def file_response(name: str) -> Response:
    if name not in _files():
        raise RequestError("the page has no such file", "not_found")
    media_type = _MEDIA_TYPES[PurePath(name).suffix]
    return Response(_files()[name], media_type=media_type, headers=_HEADERS)


@cache
def _files() -> dict[str, bytes]:
    folder = files("capyflash.server.page") / "static"
    served = (file for file in folder.iterdir() if PurePath(file.name).suffix in _MEDIA_TYPES)
    return {file.name: file.read_bytes() for file in served}
