"""A model behind a running server, reached through its Chat Completions."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import httpx2

from capyflash.cli.arguments import Arguments
from capyflash.cli.chat.model import Messages, Usage
from capyflash.cli.display import ReplyDisplay, printable
from capyflash.errors import RequestError, SettingsError
from capyflash.flags.table import flag_for
from capyflash.frontend.options import Options

_CONNECT_SECONDS = 10
_CLIENT_FIELDS = ("url", "api_key", "api_key_file", "system", "images", "log_level", "greedy")
_SAME_NAME = (
    *("temperature", "top_p", "top_k", "min_p", "seed"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
    *("reasoning_effort", "thinking_budget", "preserve_thinking"),
    *("stop", "stop_token_ids", "ignore_eos"),
)
_REQUEST_FIELDS = {
    **{field: field for field in _SAME_NAME},
    "max_new": "max_tokens",
    "thinking": "enable_thinking",
}
_GREEDY = {"temperature": 0, "presence_penalty": 0, "frequency_penalty": 0, "repetition_penalty": 1}


@contextmanager
def connect(arguments: Arguments) -> Iterator["RemoteModel"]:
    flags = arguments.flags
    for field in sorted(flags.keys() - {*_CLIENT_FIELDS, *_REQUEST_FIELDS}):
        name = flag_for(field) or "MODEL"
        raise SettingsError(f"{name} is for a model that is loaded here; drop it, or drop --url")
    Options(**arguments.fields_of(Options))  # This checks the ranges before the first message.
    options = {_REQUEST_FIELDS[name]: flags[name] for name in flags.keys() & _REQUEST_FIELDS}
    key = arguments.api_key()
    headers = {b"Authorization": b"Bearer " + key.encode(errors="surrogateescape")} if key else {}
    timeout = httpx2.Timeout(None, connect=_CONNECT_SECONDS)
    with httpx2.Client(base_url=_base_url(flags["url"]), headers=headers, timeout=timeout) as http:
        yield RemoteModel(http, options | _GREEDY if "greedy" in flags else options)


class RemoteModel:
    def __init__(self, http: httpx2.Client, options: dict[str, Any]) -> None:
        self._http, self._options = http, options
        with self._request("GET", "props", timeout=_CONNECT_SECONDS) as response:
            props = json.loads(response.read())
            self.name = str(props["model_alias"])
            self.context = int(props["default_generation_settings"]["n_ctx"])
            self.vision = bool(props["modalities"]["vision"])

    def reply(self, messages: Messages, display: ReplyDisplay) -> Usage:
        body = {"messages": messages, "stream": True, "return_progress": True, **self._options}
        with self._request("POST", "v1/chat/completions", content=json.dumps(body)) as response:
            usage = None
            for chunk in _chunks(response):
                usage = _show(chunk, display) or usage
        if usage is None:
            raise RequestError("the connection closed before the reply ended", "unreachable")
        return usage

    @contextmanager
    def _request(self, method: str, path: str, **more: Any) -> Iterator[httpx2.Response]:
        """Leaving the block closes the connection, which makes the server cancel the reply."""
        url = self._http.base_url
        try:
            with self._http.stream(method, path, **more) as response:
                if not response.is_success:
                    raise _refusal(json.loads(response.read())["error"])
                yield response
        except httpx2.HTTPError as error:
            problem = f"cannot talk to {url}: {printable(str(error))}; check that a server is there"
            raise RequestError(problem, "unreachable") from None
        except (ValueError, LookupError, TypeError, AttributeError):
            problem = f"{url} does not answer as capyflash does; check --url"
            raise RequestError(problem, "unreachable") from None


def _base_url(text: str) -> httpx2.URL:
    try:
        url = httpx2.URL(text.rstrip("/").removesuffix("/v1"))
        if url.scheme in ("http", "https") and url.host and (url.port or 0) < 2**16:
            return url
    except httpx2.InvalidURL:
        pass
    raise SettingsError(f"--url takes an address such as http://127.0.0.1:8080, not {text!r}")


def _chunks(response: httpx2.Response) -> Iterator[dict[str, Any]]:
    # `iter_lines` would also split at U+2028 and its like, which JSON strings may hold.
    partial_line = b""
    for data in response.iter_bytes():
        *lines, partial_line = (partial_line + data).split(b"\n")
        for line in lines:
            if line.startswith(b"data: {"):
                chunk = json.loads(line.removeprefix(b"data: "))
                if "error" in chunk:
                    raise _refusal(chunk["error"])
                yield chunk


def _show(chunk: dict[str, Any], display: ReplyDisplay) -> Usage | None:
    """Only the last chunk has a usage."""
    choice = chunk["choices"][0]
    if progress := chunk.get("prompt_progress"):
        cached = progress["cache"]
        display.show_progress(progress["processed"] - cached, progress["total"] - cached)
    if text := choice["delta"].get("reasoning_content"):
        display.show_reasoning(text)
    if text := choice["delta"].get("content"):
        display.show_answer(text)
    if not choice["finish_reason"]:
        return None
    timings = chunk["timings"]
    return Usage(
        prompt_tokens=int(timings["cache_n"] + timings["prompt_n"]),
        cached_tokens=int(timings["cache_n"]),
        output_tokens=int(timings["predicted_n"]),
        decode_tok_s=float(timings["predicted_per_second"]),
        cut=choice["finish_reason"] == "length",
    )


def _refusal(error: dict[str, Any]) -> RequestError:
    if error["code"] == "invalid_api_key":
        problem = "the server's API key is missing or wrong; give it with --api-key"
        return RequestError(problem, error["code"])
    return RequestError(printable(error["message"]), error["code"])
