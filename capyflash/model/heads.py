"""Output heads, each rank holding a run of the rows."""

from dataclasses import dataclass

import torch
from torch import Tensor

from capyflash.comm.group import Group
from capyflash.errors import ModelError
from capyflash.formats.packing import TILE_ROWS
from capyflash.model.loader import Loader, in_four_bits
from capyflash.ops.linear import linear_logits
from capyflash.ops.sampling import Draws, top_candidates
from capyflash.ops.weight import Weight
from capyflash.weights.architecture import TextConfig


@dataclass(frozen=True)
class Head:
    weight: Weight
    ids: Tensor
    """The token of each row."""
    token_count: int
    """Rows for ids from here up are padding, and not zero."""

    def candidates(self, x: Tensor, draws: Draws, group: Group, least: int = 1) -> Tensor:
        """Every rank's best tokens for each row of `x`."""
        logits = linear_logits(x, self.weight)
        return group.gather(top_candidates(logits, self.ids, self.token_count, draws, least=least))


def proposal_head(loader: Loader, config: TextConfig, token_count: int, derived: bool) -> Head:
    """A drafter's shortlist. One derived from the output head is rounded to four bits here."""
    size = loader.checkpoint.proposal_rows or 0
    ids = loader.checkpoint.tensor("proposal/token_ids", (size,))
    if ids.dtype != torch.int32 or not 0 <= ids.min() <= ids.max() < config.vocab_size:
        raise ModelError("proposal/token_ids is damaged; drop --lm-head-draft")
    mine = loader.shard.cut(size, TILE_ROWS)
    runs = loader.rows("proposal/head", (size, config.hidden_size), mine)
    weight = loader.weight([in_four_bits(run) for run in runs] if derived else runs)
    return Head(weight, loader.keep(ids[mine.start : mine.stop]), token_count)
