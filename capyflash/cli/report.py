"""What one answer cost, for people and as JSON."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from capyflash.engine.request import Outcome
from capyflash.errors import SettingsError

if TYPE_CHECKING:
    from capyflash.engine.core import Core


@dataclass(frozen=True)
class Report:
    model: str
    devices: list[str]
    transport: str
    peak_mib: list[float]
    drafter: str | None
    outcome: Outcome

    @classmethod
    def of(cls, model: str, core: "Core", outcome: Outcome) -> "Report":
        peaks = list[float](core.peak_mib())
        return cls(model, core.device_names, core.transport, peaks, core.drafter, outcome)

    def table(self, with_ids: bool) -> str:
        outcome = self.outcome
        link = "" if self.transport == "none" else f", over {self.transport}"
        rows = {
            "model": f"{self.model} on {' + '.join(self.devices)}{link}",
            "prefill": _speed(
                outcome.prompt_tokens, outcome.prefill_seconds, outcome.prefill_tok_s
            ),
            "decode": _speed(len(outcome.token_ids), outcome.decode_seconds, outcome.decode_tok_s),
        }
        if self.drafter or outcome.drafted:
            rows["drafts"] = (
                f"{outcome.accepted} of {outcome.drafted} accepted in {outcome.rounds} rounds"
                f" ({self.drafter or 'n-gram'})"
            )
        rows["memory"] = " + ".join(f"{peak:,.0f}" for peak in self.peak_mib) + " MiB at peak"
        rows["finish"] = outcome.finish_reason
        if with_ids:
            rows["token ids"] = ",".join(map(str, outcome.token_ids))
        return "".join(f"\n{label:<11}{value}" for label, value in rows.items())

    def write(self, path: str) -> None:
        record = asdict(self)
        record |= record.pop("outcome")
        record |= {
            "prefill_tok_s": self.outcome.prefill_tok_s,
            "decode_tok_s": self.outcome.decode_tok_s,
        }
        try:
            Path(path).write_text(json.dumps(record) + "\n")
        except OSError as error:
            raise _unwritable(path, error.strerror) from None


def check_writable(path: str) -> None:
    """So that a slip in the path is found before the model is loaded, not after."""
    file = Path(path)
    if file.is_dir() or not os.access(file if file.exists() else file.parent, os.W_OK):
        raise _unwritable(path, "it is not a file in a writable folder")


def _unwritable(path: str, reason: str | None) -> SettingsError:
    return SettingsError(f"cannot write --report-json {path}: {reason}; choose another path")


def _speed(tokens: int, seconds: float, rate: float) -> str:
    return f"{tokens:,} tokens in {seconds:.3f} s, {rate:,.1f} tok/s"
