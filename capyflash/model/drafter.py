"""What a round needs from a neural drafter."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from capyflash.comm.group import Group
from capyflash.model.heads import Head
from capyflash.model.pools import Pools
from capyflash.model.text import Features, Tokens
from capyflash.ops.attention import KvCache
from capyflash.ops.batch import Batch, Span
from capyflash.ops.draft_tree import Lattice, Offers, grow_tree
from capyflash.ops.sampling import Draws, SamplerState


@dataclass(frozen=True)
class RoundInputs:
    """A round as the device sees it."""

    batch: Batch
    tokens: Tensor
    """`[sequences, width]`: each anchor, then drafts; negative where the drafter is to fill in."""
    new_tokens: Tensor
    """`[sequences, any]`: the outputs since the last round, the anchor last, then negatives."""
    depth: int
    """How far to look ahead; with 0 a drafter only keeps up."""
    depths: Tensor
    """How much of that each sequence takes. One with 0 has its drafts already."""
    branches: bool
    offers: Offers
    passes: Tensor
    """`[passes, sequences, SPAN_INTS]`, from `Drafter.spans`."""
    sampler: SamplerState

    def draws(self, columns: range) -> Draws:
        """Along the drafter's own chain, which fills `tokens` until `grow` replaces it."""
        return Draws(self.sampler, Batch(self.batch.spans, self.batch.width), self.tokens, columns)

    def grow(self, lattice: Lattice, group: Group) -> None:
        grow_tree(lattice, self.depths, self.offers, self.branches, self.batch, self.tokens)
        assert self.batch.skipped is not None
        group.agree(self.tokens)
        group.agree(self.batch.skipped)


class Drafter(ABC):
    name: str
    head: Head
    tap_layers: list[int]
    """The target's layers whose output it reads. With none, it reads the final hidden states."""

    @property
    def tree_caches(self) -> list[KvCache]:
        """Those that get a row for each verified column, of which only the kept path may stay."""
        return []

    @abstractmethod
    def allocate(self, pools: Pools) -> None: ...

    @abstractmethod
    def spans(self, verify: Span, new_tokens: int, depth: int) -> list[Span]:
        """One sequence's span in each of the drafter's passes, worked out on the host."""

    @abstractmethod
    def draft(self, inputs: RoundInputs, group: Group) -> None:
        """Fills in `inputs.tokens`, and for a tree `inputs.batch.skipped`."""

    @abstractmethod
    def observe_round(
        self, inputs: RoundInputs, verified: Batch, features: Features, group: Group
    ) -> None:
        """Takes in the target's pass, before anyone knows how much of it will be kept."""

    def commit(
        self,
        span: Span,
        kept: list[int],
        new_tokens: Tensor,
        group: Group,
        batch_of: Callable[[Span], Batch],
    ) -> None:
        """Leaves a sequence as a prefill to the span would, given its last round's kept columns
        and outputs."""
        return

    @abstractmethod
    def observe_prefill(
        self,
        span: Span,
        tokens: Tokens,
        features: Features,
        group: Group,
        batch_of: Callable[[Span], Batch],
    ) -> None: ...
