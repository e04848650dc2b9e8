"""What the workers do with a parsed body. Large results go back already encoded."""

import re
from array import array
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Literal

from msgspec.json import encode

from capyflash.errors import RequestError
from capyflash.frontend.chat import Chat
from capyflash.frontend.fields import JsonObject, invalid, validate
from capyflash.frontend.prepare import Frontend
from capyflash.frontend.task import Task
from capyflash.server.protocols.base import (
    Context,
    Json,
    ParsedRequest,
    Protocol,
    Writer,
    respelled,
)
from capyflash.server.protocols.chat import CHAT
from capyflash.server.protocols.known_fields import normalise

_MAX_PROMPT_SCORES = 1_000_000


@dataclass(frozen=True)
class Batch:
    """A request that is ready to run."""

    tasks: list[Task]
    """One for each prompt."""
    writer: Writer
    notices: list[str]
    """What the request asked for and will not get, for the log."""


class _Tokenize(JsonObject):
    content: str
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class _VllmTokenize(JsonObject):
    prompt: str
    add_special_tokens: bool = True


class _Detokenize(JsonObject):
    tokens: list[int]


class _SlotFile(JsonObject):
    filename: Any = None
    if_digest: str | None = None


class _Paging(JsonObject):
    order: Literal["asc", "desc"] = "desc"


def prepare(frontend: Frontend, body: Any, protocol: Protocol, context: Context) -> Batch:
    with _reading(frontend, body, protocol, context) as (parsed, notices):
        first = frontend.prepare(parsed.prompts[0], parsed.options)
    if parsed.kept_tokens and first.pictures:
        raise invalid("truncate_prompt_tokens", "cannot cut a prompt that holds images or video")
    others = (array("I", prompt) for prompt in parsed.prompts[1:] if isinstance(prompt, list))
    prompts = [prompt[parsed.kept_tokens or slice(None)] for prompt in (first.prompt, *others)]
    choices = parsed.writer.choices
    if first.prompt_logprobs is not None:
        scores = sum(map(len, prompts)) * choices * (1 + first.prompt_logprobs)
        if scores > _MAX_PROMPT_SCORES:
            problem = f"asks for over {_MAX_PROMPT_SCORES} log-probabilities; send less at once"
            raise invalid(protocol.prompt_field, problem)
    # With a seed, each prompt gets the reply that it would get alone. Without, equal ones differ.
    seeded = parsed.options.seed is not None or frontend.policy.defaults.seed is not None
    tasks = [
        replace(first, prompt=prompt).reseeded(0 if seeded else index * choices)
        for index, prompt in enumerate(prompts)
    ]
    for keyword in sorted(first.grammar.unenforced) if first.grammar else ():
        notices.append(f"A request's schema is not enforced in this: {keyword}")
    parsed.writer.set_prompts(prompts, frontend.tokenizer)
    return Batch(tasks, parsed.writer, notices)


def count_tokens(frontend: Frontend, body: Any, protocol: Protocol, context: Context) -> int:
    return len(frontend.tokenizer.encode_prompt(_render(frontend, body, protocol, context)))


def apply_template(frontend: Frontend, body: Any, protocol: Protocol, context: Context) -> bytes:
    markup = _render(frontend, body, protocol, context)
    return encode({"prompt": frontend.tokenizer.unescape(markup)})


def tokenize(frontend: Frontend, body: Any, context: Context) -> bytes:
    """llama-server's request has `content`, and vLLM's has `prompt` or `messages`."""
    tokenizer, raw_fields = frontend.tokenizer, validate(body, JsonObject).raw
    fields = {name for name, value in raw_fields.items() if value is not None}
    if "content" not in fields and fields & {"prompt", "messages"}:
        if "messages" in fields:
            tokens = frontend.encode(_render(frontend, body, CHAT, context))
        else:
            raw = validate(body, _VllmTokenize)
            tokens = tokenizer.start * raw.add_special_tokens + frontend.encode(raw.prompt)
        return encode(
            {"tokens": tokens, "count": len(tokens), "max_model_len": context.max_context}
        )
    request = validate(body, _Tokenize)
    text = request.content if request.parse_special else tokenizer.escape(request.content)
    tokens = tokenizer.start * request.add_special + frontend.encode(text)
    if request.with_pieces:
        return encode({"tokens": [_piece(token, tokenizer.token_bytes(token)) for token in tokens]})
    return encode({"tokens": tokens})


def _piece(token: int, data: bytes) -> Json:
    """A token that holds part of a character is given as its bytes."""
    text = data.decode(errors="replace")
    return {"id": token, "piece": text if text.encode() == data else list(data)}


def detokenize(frontend: Frontend, body: Any, context: Context) -> bytes:
    tokens = validate(body, _Detokenize).tokens
    frontend.check_ids("tokens", tokens)
    text = frontend.tokenizer.decode(tokens)
    # vLLM's clients name a model, and read the text from another key.
    return encode({"content": text} | ({"prompt": text} if "model" in body else {}))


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
    with _reading(frontend, body, protocol, context) as (parsed, _):
        [chat] = parsed.prompts
        assert isinstance(chat, Chat)
        markup, _clips = frontend.render(chat, parsed.options)
    return markup


@contextmanager
def _reading(
    frontend: Frontend, body: Any, protocol: Protocol, context: Context
) -> Iterator[tuple[ParsedRequest, list[str]]]:
    """The request and its notices. An error in the block names the field as the client did."""
    known = normalise(body)
    try:
        parsed = protocol.read(known.body, frontend, replace(context, spelling=known.spelling))
        yield parsed, known.notices
    except RequestError as error:
        raise respelled(error, known.spelling) from None
