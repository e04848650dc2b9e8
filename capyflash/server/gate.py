"""What every request passes first: who may ask, and how a failure is answered and recorded."""

import hmac
import ipaddress
import logging
import re
from collections.abc import Collection
from dataclasses import replace
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from capyflash.errors import RequestError
from capyflash.frontend.fields import quoted
from capyflash.server.failures import BugError, Failure
from capyflash.server.records import Ledger, Record

log = logging.getLogger(__name__)

CLIENT_CLOSED = 499
# A browser cannot send a key for the page, which holds nothing of the server's and asks for it.
_KEYLESS = ("/", "/health")
_VERSIONED = re.compile("/(chat/completions|models|responses|messages)(/|$)")


class Gate:
    def __init__(
        self,
        app: ASGIApp,
        ledger: Ledger,
        api_key: str | None,
        local_only: bool,
        origins: Collection[str] = (),
    ) -> None:
        """`local_only` keeps out web pages, which reach loopback through a visitor's browser.

        The pages of `origins` are let in all the same.
        """
        self._app = app
        self._ledger = ledger
        self._key = api_key.encode(errors="surrogateescape") if api_key else None
        self._local_only = local_only
        self._trusted = {"Origin": {*origins}, "Host": {urlsplit(o).netloc for o in origins}}
        self._noticed: set[str] = set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        requested = scope["path"]
        scope["path"] = path = _route_path(requested)
        scope["notice_once"] = self._notice_once
        headers = Headers(scope=scope)
        anthropic = path.startswith("/v1/messages") or "anthropic-version" in headers
        record = scope["record"] = Record()

        async def send_marked(message: Message) -> None:
            if message["type"] == "http.response.start":
                record.status = message["status"]
                name = "request-id" if anthropic else "x-request-id"
                MutableHeaders(scope=message)[name] = record.id
            await send(message)

        try:
            self._admit(path, headers)
            await self._app(scope, receive, send_marked)
        except ClientDisconnect:
            record.status = CLIENT_CLOSED
        except Exception as error:
            failure = explain(error, record)
            if failure.code == "not_found":
                record.route = f"{scope['method']} {quoted(requested)}"
                problem = f"there is no route {record.route}; check the base URL"
                failure = replace(failure, message=problem)
            if not record.status:
                await _response(failure, anthropic, record.id)(scope, receive, send_marked)
        finally:
            record.route = record.route or getattr(scope.get("route"), "path", "-")
            self._ledger.close(record)

    def _notice_once(self, notice: str) -> None:
        if notice not in self._noticed:
            self._noticed.add(notice)
            log.warning("%s", notice)

    def _admit(self, path: str, headers: Headers) -> None:
        if self._local_only:
            for name, prefix in (("Host", "//"), ("Origin", "")):
                values = {value.lower() for value in headers.getlist(name)} - self._trusted[name]
                if not all(_is_loopback(prefix + value) for value in values):
                    problem = f"{name} is not loopback; allow it with --cors"
                    raise RequestError(problem, "forbidden", name)
        if self._key is not None and path not in _KEYLESS and not path.startswith("/static/"):
            scheme, _, bearer = headers.get("authorization", "").partition(" ")
            offered = [bearer * (scheme.lower() == "bearer"), headers.get("x-api-key", "")]
            if not any(
                hmac.compare_digest(k.strip().encode("latin-1"), self._key) for k in offered
            ):
                problem = "the API key is missing or wrong; send it as a bearer token or x-api-key"
                raise RequestError(problem, "invalid_api_key")


def _route_path(requested: str) -> str:
    """Clients' base URLs often have a slash too many, or a /v1 too many or too few."""
    path = re.sub("/+", "/", requested).rstrip("/") or "/"
    bare = re.sub("^(/v1)+(?=/)", "", path)
    # llama-server answers /completions in a shape of its own, so that path is a route of its own.
    if _VERSIONED.match(bare) or (bare == "/completions" and bare != path):
        return f"/v1{bare}"
    return "/health" if bare == "/ping" else bare  # vLLM has both.


def explain(error: Exception, record: Record) -> Failure:
    failure = Failure.of(error)
    record.error = failure.code
    if failure.status == 500:
        log.error("%s  %s", record.id, BugError.of(error))
    return failure


def _response(failure: Failure, anthropic: bool, request_id: str) -> JSONResponse:
    again = failure.code in ("model_loading", "server_overloaded")
    headers = {"Retry-After": "2"} if again else {}
    if anthropic:
        return JSONResponse(failure.for_anthropic(request_id), failure.anthropic_status, headers)
    return JSONResponse(failure.for_openai(), failure.status, headers)


def _is_loopback(url: str) -> bool:
    try:
        host = urlsplit(url).hostname or ""
        return host.split(".")[-1] == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
