"""What the disk cache and slot files have in common."""

from collections.abc import Callable
from dataclasses import dataclass

from capyflash.runtime import messages as m
from capyflash.storage.records import HEADER_BYTES, QUEUED_RECORDS

RECORDS_PER_SLICE = QUEUED_RECORDS
"""Moved between two steps. A rank's idle writer takes this many without blocking."""


@dataclass(frozen=True)
class Files:
    """How the ranks write their pages and states to files, and read them back."""

    fingerprint: bytes
    """A hash of the weights, and of every setting that changes what a page or a state holds."""
    budgets: list[m.Budget]
    transfer: Callable[[m.Export | m.Import | m.Flush], m.Refused | None]
    earlier_fingerprint: bytes | None = None
    """What 0.1 wrote under the same command line, where it prefilled in another precision."""

    @property
    def state_sizes(self) -> list[int]:
        """The size of each rank's record."""
        return [HEADER_BYTES + budget.per_state for budget in self.budgets]

    @property
    def page_sizes(self) -> list[int]:
        return [HEADER_BYTES + budget.per_page for budget in self.budgets]
