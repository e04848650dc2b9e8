"""The ranks that share a model. The base class is a group of one."""

import functools
from collections.abc import Callable

from torch import Tensor

from capyflash.ops.norm import Norm, add_norm

Reduction = Callable[[Tensor | None, Norm], tuple[Tensor, Tensor]]
"""A sum over the ranks, perhaps still under way. Calling it finishes it as `add_norm` would."""


class Group:
    """Every rank makes the same calls in the same order, and gets the same bits."""

    transport = "none"
    overlaps = False
    """Whether a large sum travels while the caller computes."""

    ranks = 1
    mixed = False
    """Whether the ranks' cards or code differ, so that the same sum may round differently."""

    def all_reduce(self, parts: Tensor) -> Reduction:
        """Starts adding up every rank's `[parts, tokens, width]`. Two may be under way."""
        return functools.partial(add_norm, parts)

    def gather(self, x: Tensor) -> Tensor:
        """Every rank's `x`, stacked in rank order.

        Only int64 may be gathered in a graph. It must be contiguous, a multiple of 64 words long,
        and have bit 31 of every word clear.
        """
        return x[None]

    def agree(self, x: Tensor) -> Tensor:
        """Overwrites `x`, a row of 32-bit values for each token or sequence, with rank 0's.

        Whatever every rank computes for itself and then chooses by, such as a draft or a token's
        experts, must pass through here. Ranks that are alike have the same bits already.
        """
        return x.copy_(self._broadcast(x.contiguous())) if self.mixed else x

    def _broadcast(self, x: Tensor) -> Tensor:
        return self.gather(x)[0]

    def swap(self, x: Tensor) -> Callable[[], Tensor]:
        """Starts sending `x` to the other of two ranks; the result gives what that rank sent.

        That tensor is valid only until the next exchange starts.
        """
        raise NotImplementedError

    def check(self) -> None:
        """Raises `EngineError` if an exchange that has finished gave up on the other rank."""

    def abort(self) -> None:
        """Releases whatever waits for the other rank. Any thread may call it."""

    def close(self) -> None:
        """Ends both ranks' waits, lets this rank's work run out, and frees what it holds."""
