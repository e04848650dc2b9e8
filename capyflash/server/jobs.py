"""What the workers do with a parsed body. Large results go back already encoded."""

import re
from collections.abc import Mapping
from typing import Any, Literal

from msgspec.json import encode

from capyflash.frontend.chat import Chat
from capyflash.frontend.fields import JsonObject, invalid, validate
from capyflash.frontend.prepare import Frontend
from capyflash.frontend.task import Task
from capyflash.server.protocols.base import Context, Protocol, Writer


class _Tokenize(JsonObject):
    content: str
    add_special: bool = False
    parse_special: bool = True


class _Detokenize(JsonObject):
    tokens: list[int]


class _SlotFile(JsonObject):
    filename: Any = None
    if_digest: str | None = None


class _Paging(JsonObject):
    order: Literal["asc", "desc"] = "desc"


def prepare(
    frontend: Frontend, body: Any, protocol: Protocol, context: Context
) -> tuple[Task, Writer]:
    ask = protocol.read(body, context)
    task = frontend.prepare(ask.prompt, ask.options)
    ask.writer.know_prompt(task.prompt, frontend.tokenizer)
    return task, ask.writer


def count_tokens(frontend: Frontend, body: Any, protocol: Protocol, context: Context) -> int:
    return len(frontend.tokenizer.encode_markup(_render(frontend, body, protocol, context)))


def apply_template(frontend: Frontend, body: Any, protocol: Protocol, context: Context) -> bytes:
    markup = _render(frontend, body, protocol, context)
    return encode({"prompt": frontend.tokenizer.unshield(markup)})


def tokenize(frontend: Frontend, body: Any) -> bytes:
    tokenizer, request = frontend.tokenizer, validate(body, _Tokenize)
    text = request.content if request.parse_special else tokenizer.shield(request.content)
    tokens = frontend.encode(text)
    return encode({"tokens": tokenizer.start + tokens if request.add_special else tokens})


def detokenize(frontend: Frontend, body: Any) -> bytes:
    tokens = validate(body, _Detokenize).tokens
    frontend.check_ids("tokens", tokens)
    return encode({"content": frontend.tokenizer.decode(tokens)})


def slot_file(frontend: Frontend, body: Any) -> tuple[str, str | None]:
    """A file name that cannot leave its folder, and the digest that the slot must have."""
    request = validate(body, _SlotFile)
    name = request.filename
    if not (isinstance(name, str) and re.fullmatch(r"(?!\.)[A-Za-z0-9._-]{1,128}(?<!\.)", name)):
        problem = "must be 1 to 128 of A-Z a-z 0-9 . _ -, with no dot at either end"
        raise invalid("filename", problem, "invalid_filename")
    return name.lower(), request.if_digest


def list_items(frontend: Frontend, stored: Any, query: Mapping[str, str]) -> bytes:
    """One page of a stored response's input."""
    limit = query.get("limit", "20")
    if not (limit.isdecimal() and len(limit) <= 3 and 1 <= int(limit) <= 100):
        raise invalid("limit", "must be 1 to 100")
    newest_first = validate(query, _Paging).order == "desc"
    items = stored["items"][:: -1 if newest_first else 1]
    if "after" in query:
        ids = [item["id"] for item in items]
        if query["after"] not in ids:
            raise invalid("after", "is not the id of an item of this response")
        items = items[ids.index(query["after"]) + 1 :]
    page = items[: int(limit)]
    first, last = (page[0]["id"], page[-1]["id"]) if page else (None, None)
    more = len(items) > len(page)
    return encode(
        {"object": "list", "data": page, "first_id": first, "last_id": last, "has_more": more}
    )


def _render(frontend: Frontend, body: Any, protocol: Protocol, context: Context) -> str:
    ask = protocol.read(body, context)
    assert isinstance(ask.prompt, Chat)
    markup, _ = frontend.render(ask.prompt, ask.options)
    return markup
