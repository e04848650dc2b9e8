"""Output heads, each rank holding a run of the rows."""

from dataclasses import dataclass

import torch
from torch import Tensor

from capyflash.comm.group import Group
from capyflash.errors import ModelError
from capyflash.model.config import TextConfig
from capyflash.model.loader import Loader, in_four_bits
from capyflash.ops.linear import linear_logits
from capyflash.ops.packing import TILE_ROWS
from capyflash.ops.sampling import Draws, top_candidates
from capyflash.ops.weight import Weight

_PROPOSAL_ROWS = 131072
_PROPOSAL_LAST_TOKENS = 64


@dataclass(frozen=True)
class Head:
    weight: Weight
    ids: Tensor
    """The token of each row."""
    token_count: int
    """Rows for ids from here up are padding, and not zero."""

    def candidates(
        self,
        x: Tensor,
        draws: Draws,
        group: Group,
        logits: Tensor | None = None,
        raw_top_k: int = 0,
    ) -> Tensor:
        """Every rank's best tokens for each row of `x`. This rank's logits stay in `logits`."""
        logits = linear_logits(x, self.weight, logits)
        return group.gather(top_candidates(logits, self.ids, self.token_count, draws, raw_top_k))


def proposal_head(loader: Loader, config: TextConfig, token_count: int) -> Head:
    """A shortlist for drafters: the stored one, or one derived from the output head."""
    size = loader.checkpoint.proposal_rows
    if size is None:
        return _derive_proposal_head(loader, config, token_count)
    ids = loader.checkpoint.tensor("proposal/token_ids", (size,))
    if ids.dtype != torch.int32 or not 0 <= ids.min() <= ids.max() < config.vocab_size:
        raise ModelError("proposal/token_ids is damaged; drop --lm-head-draft")
    mine = loader.shard.cut(size, TILE_ROWS)
    weight = loader.weight(loader.rows("proposal/head", (size, config.hidden_size), mine))
    return Head(weight, loader.keep(ids[mine.start : mine.stop]), token_count)


def _derive_proposal_head(loader: Loader, config: TextConfig, token_count: int) -> Head:
    """BPE numbers its frequent tokens first and Qwen its control tokens last, so take both ends."""
    size = min(_PROPOSAL_ROWS, token_count * 3 // 4 // TILE_ROWS * TILE_ROWS)
    last = range(token_count - _PROPOSAL_LAST_TOKENS, token_count)
    mine = loader.shard.cut(size, TILE_ROWS)
    ids = [*range(size - len(last)), *last][mine.start : mine.stop]
    first = range(mine.start, min(mine.stop, size - len(last)))
    spans = (first, last[len(last) - (len(mine) - len(first)) :] if mine.stop == size else None)
    shape = (config.vocab_size, config.hidden_size)
    runs = [run for span in spans if span for run in loader.rows("text/output_head", shape, span)]
    weight = loader.weight([in_four_bits(run) for run in runs])
    return Head(weight, loader.keep(torch.tensor(ids, dtype=torch.int32)), token_count)
