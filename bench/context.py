"""What every section of the benchmark is given, and what it yields."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from capyflash.runtime.settings import Settings

PROMPT_TOKENS, NEW_TOKENS = 7680, 256
Figures = Iterator[tuple[str, float, str]]


@dataclass(frozen=True)
class Context:
    model: str
    drafter: str
    experts_model: str
    ceiling: float
    """Bytes a second."""

    def settings(self, **changes: Any) -> Settings:
        usual = {"random_weights": "nvfp4", "kv_dtype": "int8", "max_context": 8192}
        usual |= {"prefill_precision": "bf16"}
        usual |= {"host_state_slots": 0, "host_kv_mib": 0}  # pinning would only slow the start
        return Settings(model=self.model, **{**usual, **changes})
