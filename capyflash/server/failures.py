"""Errors as HTTP statuses, in the shapes of OpenAI and Anthropic."""

import traceback
from dataclasses import dataclass
from typing import Any

from capyflash.errors import CapyflashError, RequestError

_STATUSES = {
    "invalid_api_key": 401,
    "forbidden": 403,
    "not_found": 404,
    "model_not_found": 404,
    "response_not_found": 404,
    "item_not_found": 404,
    "method_not_allowed": 405,
    "request_timeout": 408,
    "engine_busy": 409,
    "slot_busy": 409,
    "slot_session_mismatch": 409,
    "request_too_large": 413,
    "unsupported_content_encoding": 415,
    "server_overloaded": 429,
    "internal_error": 500,
    "slot_persistence_disabled": 501,
    "model_loading": 503,
    "request_queue_timeout": 503,
    "service_unavailable": 503,
}
_ANTHROPIC_STATUSES = {"server_overloaded": 529, "request_queue_timeout": 504}
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _TYPES | {
    404: "not_found_error",
    413: "request_too_large",
    504: "timeout_error",
    529: "overloaded_error",
}


class BugError(Exception):
    """Where an unexpected exception arose, without its message, which may quote a prompt."""

    @classmethod
    def of(cls, error: BaseException) -> "BugError":
        if isinstance(error, BugError):
            return error
        frames = "".join(traceback.format_tb(error.__traceback__))
        return cls(f"{type(error).__name__}\n{frames}".rstrip())


@dataclass(frozen=True)
class Failure:
    status: int
    code: str
    message: str
    param: str | None = None

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        if isinstance(error, RequestError):
            return cls(_STATUSES.get(error.code, 400), error.code, str(error), error.param)
        if isinstance(error, CapyflashError):
            return cls(503, "service_unavailable", str(error))
        return cls(500, "internal_error", "capyflash has a bug; its log says where")

    @property
    def anthropic_status(self) -> int:
        return _ANTHROPIC_STATUSES.get(self.code, self.status)

    def for_openai(self) -> dict[str, Any]:
        usual = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = _TYPES.get(self.status, usual)
        error = {"message": self.message, "type": kind, "param": self.param, "code": self.code}
        return {"error": error}

    def for_anthropic(self, request_id: str) -> dict[str, Any]:
        usual = "api_error" if self.status >= 500 else "invalid_request_error"
        kind = _ANTHROPIC_TYPES.get(self.anthropic_status, usual)
        error = {"type": kind, "message": self.message}
        return {"type": "error", "error": error, "request_id": request_id}
