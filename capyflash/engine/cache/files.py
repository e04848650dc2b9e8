"""What the disk cache and slot files have in common."""

from collections.abc import Callable
from dataclasses import dataclass

from capyflash.runtime import messages as m
from capyflash.storage.records import HEADER_BYTES


@dataclass(frozen=True)
class Files:
    """How the ranks' rows go to files and back."""

    fingerprint: bytes
    """Of the weights, and of every setting that gives a row its meaning."""
    budgets: list[m.Budget]
    transfer: Callable[[m.Export | m.Import | m.Flush], m.Refused | None]

    @property
    def state_sizes(self) -> list[int]:
        """The size of each rank's record."""
        return [HEADER_BYTES + budget.per_state for budget in self.budgets]

    @property
    def page_sizes(self) -> list[int]:
        return [HEADER_BYTES + budget.per_page for budget in self.budgets]
