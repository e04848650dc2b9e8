"""How far a kernel's result lies from its torch version's, and how far it may."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor


class Deviation(NamedTuple):
    case: str
    error: float
    limit: float

    @property
    def passes(self) -> bool:
        """NaN does not."""
        return self.error <= self.limit


def error(got: Tensor, want: Tensor) -> float:
    """Relative RMS error."""
    got, want = got.double().cpu(), want.double().cpu()
    return float((got - want).norm() / want.norm())


def near(case: str, got: Tensor, want: Tensor, limit: float) -> Deviation:
    return Deviation(case, error(got, want), limit)


def same(case: str, got: Tensor, want: Tensor) -> Deviation:
    """The error is the share of values that differ."""
    return Deviation(case, float(torch.ne(got.cpu(), want.cpu()).double().mean()), 0.0)


def failures(deviations: Iterable[Deviation]) -> list[Deviation]:
    return [deviation for deviation in deviations if not deviation.passes]
