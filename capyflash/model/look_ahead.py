"""A long prefill expands each sublayer's weights on the SMs that the one before it leaves idle."""

import functools
import itertools
from collections.abc import Iterator

import torch

from capyflash.comm.group import Group
from capyflash.device.side_stream import SideStream
from capyflash.model.layers import Forward, Sublayer
from capyflash.ops.vendor import EXPAND_ABOVE_TOKENS


class LookAhead:
    """It takes only copies of 8 bits or fewer, of which two fit about where one in BF16 does."""

    def prepare(
        self, sublayers: list[Sublayer], prefill_tokens: int, group: Group
    ) -> Iterator[Forward]:
        """Each sublayer in turn. Two ranks gain nothing, as they expand while their sums travel."""
        looks_ahead = prefill_tokens > EXPAND_ABOVE_TOKENS and group.ranks == 1
        narrow = [looks_ahead and layer.has_narrow_copies for layer in sublayers] + [False]
        main = torch.cuda.current_stream() if any(narrow) else None
        # A list, so that no name here keeps a copy alive once it has been yielded.
        ready: list[Forward] = []
        for index, sublayer in enumerate(sublayers):
            if main and ready:
                self._side.join(main)
            else:
                ready.append(sublayer.prepare(prefill_tokens))
            if main and narrow[index] and narrow[index + 1]:
                # The copy is allocated for the main stream, which the fork has let finish with it.
                ready.append(sublayers[index + 1].prepare(prefill_tokens, self._side.fork(main)))
            yield ready.pop(0)

    @functools.cached_property
    def _side(self) -> SideStream:
        return SideStream()


def most_prefill_bytes(sublayers: list[Sublayer], tokens: int) -> int:
    """What any sublayer takes: with its copies in BF16, or with its own and the next in 8 bits."""
    alone = [sublayer.prefill_bytes(tokens) for sublayer in sublayers]
    copies = [sublayer.copy_bytes(tokens) for sublayer in sublayers]
    rises = ((following - own) // 2 for own, following in itertools.pairwise([*copies, 0]))
    return max(size + max(rise, 0) for size, rise in zip(alone, rises, strict=True))
