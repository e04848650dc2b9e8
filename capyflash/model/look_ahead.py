"""A long prefill expands each sublayer's weights on the SMs that the one before it leaves idle."""

import functools
import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from capyflash.comm.group import Group, Reduction
from capyflash.device.side_stream import SideStream
from capyflash.model.layers import Attention, Forward, Sublayer
from capyflash.ops.batch import Batch
from capyflash.ops.room import Room
from capyflash.ops.rounded import Activations
from capyflash.ops.vendor import EXPAND_ABOVE_TOKENS


class LookAhead:
    """It takes only copies of 8 bits or fewer, of which two fit about where one in BF16 does."""

    def prepare(
        self, sublayers: list[Sublayer], prefill_tokens: int, group: Group, room: Tensor | None
    ) -> Iterator[Forward]:
        """Each sublayer in turn. At one rank, which has one lane, each must be called just once.

        Two ranks gain nothing, as they expand while their sums travel.
        """

        def prepare(index: int, on: int | None = None) -> Forward:
            sublayer = sublayers[index]
            if room is None:
                return sublayer.prepare(prefill_tokens, on)
            # Neighbours take opposite ends.
            first = index % 2 * (len(room) - sublayer.room_bytes)
            own = Room(room[first : first + sublayer.room_bytes])
            return sublayer.prepare(prefill_tokens, on, own)

        if group.ranks > 1 or prefill_tokens <= EXPAND_ABOVE_TOKENS:
            return map(prepare, range(len(sublayers)))
        main = functools.cache(torch.cuda.current_stream)
        # A list, so that no name here keeps a copy alive once it has been used.
        ready: list[Forward] = []

        # The streams meet only here, after the sublayer's norm, which hides that wait.
        def forward(index: int, x: Activations, batch: Batch, group: Group) -> Reduction:
            if ready:
                self._side.join(main())
            else:
                ready.append(prepare(index))
            # A graph ends at attention, which it cannot do while the streams are apart.
            ends_graph = room is not None and isinstance(sublayers[index], Attention)
            if _are_narrow(sublayers[index : index + 2]) and not ends_graph:
                # The copy is allocated for the main stream, which the fork has let finish with it.
                ready.append(prepare(index + 1, self._side.fork(main())))
            return ready.pop(0)(x, batch, group)

        return (functools.partial(forward, index) for index in range(len(sublayers)))

    @functools.cached_property
    def _side(self) -> SideStream:
        return SideStream()


def _are_narrow(pair: Sequence[Sublayer]) -> bool:
    return len(pair) == 2 and all(sublayer.has_narrow_copies for sublayer in pair)


def room_bytes(sublayers: list[Sublayer], ranks: int) -> int:
    """What the copies that exist at one time take of a `Room`."""
    pairs = filter(_are_narrow, itertools.pairwise(sublayers)) if ranks == 1 else ()
    together = (own.room_bytes + following.room_bytes for own, following in pairs)
    return max(*together, *(sublayer.room_bytes for sublayer in sublayers))


def most_prefill_bytes(sublayers: list[Sublayer], tokens: int) -> int:
    """What any sublayer takes: with its copies in BF16, or with its own and the next in 8 bits."""
    alone = [sublayer.prefill_bytes(tokens) for sublayer in sublayers]
    copies = [sublayer.copy_bytes(tokens) for sublayer in sublayers]
    rises = ((following - own) // 2 for own, following in itertools.pairwise([*copies, 0]))
    return max(size + max(rise, 0) for size, rise in zip(alone, rises, strict=True))
