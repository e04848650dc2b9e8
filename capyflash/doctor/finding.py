"""What a check is, and what it says."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from capyflash.errors import CapyflashError

Status = Literal["ok", "warning", "failed", "skipped"]


class Verdict(NamedTuple):
    status: Status
    detail: str
    fix: str | None = None


@dataclass(frozen=True)
class Finding:
    check: str
    status: Status
    detail: str
    fix: str | None = None


@dataclass(frozen=True)
class Check:
    name: str
    judge: Callable[[], Verdict]
    fix: str
    """For a failure that names no cure of its own, such as a crash."""

    def run(self) -> Finding:
        try:
            status, detail, fix = self.judge()
        except Exception as error:
            kind = "" if isinstance(error, CapyflashError) else f"{type(error).__name__}: "
            return self.failed(kind + str(error).strip().partition("\n")[0])
        return Finding(self.name, status, detail, fix or (self.fix if status == "failed" else None))

    def failed(self, detail: str) -> Finding:
        return Finding(self.name, "failed", detail, self.fix)
