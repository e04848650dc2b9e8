"""The page's HTML, under its content security policy."""

import base64
import hashlib
import re
from importlib.resources import files

from fastapi import Response
from fastapi.responses import HTMLResponse


def page_response() -> Response:
    page = (files("capyflash.server") / "page.html").read_text("utf-8")
    rules = ["default-src 'none'", "connect-src 'self'", "img-src data:", "frame-ancestors 'none'"]
    for tag, source in re.findall(r"<(script|style)>(.*?)</\1>", page, re.DOTALL):
        digest = base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()
        rules.append(f"{tag}-src 'sha256-{digest}'")
    return HTMLResponse(page, headers={"Content-Security-Policy": "; ".join(rules)})
