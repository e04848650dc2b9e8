"""A long prefill expands each sublayer's weights on the SMs that the one before it leaves idle."""

import functools
import itertools
from collections.abc import Iterator

import torch

from capyflash.comm.group import Group, Reduction
from capyflash.device.side_stream import SideStream
from capyflash.model.layers import Forward, Sublayer
from capyflash.ops.batch import Batch
from capyflash.ops.rounded import Activations

_BOUND_BY_HOST_TOKENS = 512
"""Up to here the host is about as busy as the GPU, and a second stream adds to its work."""


class LookAhead:
    """It takes only copies of 8 bits or fewer, of which two fit about where one in BF16 does."""

    def prepare(
        self, sublayers: list[Sublayer], prefill_tokens: int, group: Group
    ) -> Iterator[Forward]:
        """Each sublayer in turn. At one rank, which has one lane, each must be called just once.

        Two ranks gain nothing, as they expand while their sums travel.
        """
        if prefill_tokens <= _BOUND_BY_HOST_TOKENS or group.ranks > 1:
            return (sublayer.prepare(prefill_tokens) for sublayer in sublayers)
        main = functools.cache(torch.cuda.current_stream)
        # A list, so that no name here keeps a copy alive once it has been used.
        ready: list[Forward] = []

        # The streams meet only here, after the sublayer's norm, which hides that wait.
        def forward(
            own: Sublayer, following: Sublayer | None, x: Activations, batch: Batch, group: Group
        ) -> Reduction:
            if ready:
                self._side.join(main())
            else:
                ready.append(own.prepare(prefill_tokens))
            if following and own.has_narrow_copies and following.has_narrow_copies:
                # The copy is allocated for the main stream, which the fork has let finish with it.
                ready.append(following.prepare(prefill_tokens, self._side.fork(main())))
            return ready.pop(0)(x, batch, group)

        pairs = itertools.zip_longest(sublayers, sublayers[1:])
        return (functools.partial(forward, *pair) for pair in pairs)

    @functools.cached_property
    def _side(self) -> SideStream:
        return SideStream()


def most_prefill_bytes(sublayers: list[Sublayer], tokens: int) -> int:
    """What any sublayer takes: with its copies in BF16, or with its own and the next in 8 bits."""
    alone = [sublayer.prefill_bytes(tokens) for sublayer in sublayers]
    copies = [sublayer.copy_bytes(tokens) for sublayer in sublayers]
    rises = ((following - own) // 2 for own, following in itertools.pairwise([*copies, 0]))
    return max(size + max(rise, 0) for size, rise in zip(alone, rises, strict=True))
