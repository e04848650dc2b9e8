"""One rank's share of each dimension."""

from dataclasses import dataclass

from capyflash.errors import SettingsError
from capyflash.sizes import ceil_div


@dataclass(frozen=True)
class Shard:
    rank: int = 0
    shares: tuple[float, ...] = (1.0,)

    def cut(self, total: int, unit: int = 1, what: str = "rows") -> range:
        """This rank's run of `range(total)`: whole units, at least one, nearest to its share."""
        if len(self.shares) == 1:
            return range(total)
        units = ceil_div(total, unit)
        if units < 2:
            raise SettingsError(f"the model has too few {what} to split; use --tp 1")
        first = min(max(int(units * self.shares[0] / sum(self.shares) + 0.5), 1), units - 1)
        return range(first * unit, total) if self.rank else range(first * unit)

    def all_cuts(self, total: int, unit: int = 1) -> list[range]:
        return [Shard(rank, self.shares).cut(total, unit) for rank in range(len(self.shares))]


def scaled(run: range, factor: int) -> range:
    """Heads as the rows that they take."""
    return range(run.start * factor, run.stop * factor)
