"""What a round needs from a neural drafter."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from capyflash.comm.group import Group
from capyflash.model.heads import Head
from capyflash.model.pools import Pools
from capyflash.model.text import Features, Tokens
from capyflash.ops.batch import Batch, Span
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
    """Drafts to make; with 0 a drafter only keeps up."""
    passes: Tensor
    """`[passes, sequences, 4]`, from `Drafter.spans`."""
    sampler: SamplerState

    def draws(self, columns: range) -> Draws:
        return Draws(self.sampler, self.batch, self.tokens, columns)


class Drafter(ABC):
    name: str
    head: Head
    tap_layers: list[int]

    @abstractmethod
    def allocate(self, pools: Pools) -> None: ...

    @abstractmethod
    def spans(self, verify: Span, new_tokens: int, drafts: int, depth: int) -> list[Span]:
        """One sequence's span in each of the drafter's passes, worked out on the host."""

    @abstractmethod
    def draft(self, inputs: RoundInputs, group: Group) -> None:
        """Fills in `inputs.tokens`."""

    @abstractmethod
    def observe_round(self, inputs: RoundInputs, features: Features, group: Group) -> None:
        """Takes in the target's pass, before anyone knows how much of it will be kept."""

    def commit(
        self,
        seq_id: int,
        start: int,
        new_tokens: Tensor,
        group: Group,
        batch_of: Callable[[Span], Batch],
    ) -> None:
        """Leaves a sequence as a prefill to `start` would, given its last round's outputs."""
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
