"""Whether the whole engine gives the same answer wherever it is placed."""

from typing import Any

import torch
from torch import Tensor

from capyflash.doctor.finding import Verdict
from capyflash.doctor.kernels.deviation import error
from capyflash.doctor.small_model import NEW_TOKENS, Reply, small_engine
from capyflash.errors import EngineError
from capyflash.runtime.sampling import Sampling

# Relative to the logits' spread. BF16 rounding gives about 0.01, and a lost share about 1.
_GPU_LIMIT, _CPU_LIMIT = 0.04, 1e-4
_FORCED = Sampling(logit_bias={7: 100.0})
"""So that a near tie cannot send two engines down different texts."""


def agreement(placement: dict[str, Any], reference: dict[str, Any]) -> Verdict:
    """Each is some fields of `Settings`."""
    want, _ = _logits(reference)
    got, transport = _logits(placement)
    apart = error(got, want)
    limit = _CPU_LIMIT if placement.get("device") == "cpu" else _GPU_LIMIT
    over = "" if transport == "none" else f", over {transport}"
    detail = f"logits of {NEW_TOKENS} tokens differ by {apart:.2g} (limit {limit:g}){over}"
    return Verdict("ok" if apart <= limit else "failed", detail)


def _logits(placement: dict[str, Any]) -> tuple[Tensor, str]:
    with small_engine(**placement) as core:
        # Asking for log-probabilities takes another path than the usual exchange of candidates.
        by_candidates, by_rows = (Reply(core, Sampling(), whole) for whole in (False, True))
        if by_candidates.tokens != by_rows.tokens:
            raise EngineError("the greedy tokens are not those with the largest logits")
        logprobs = torch.tensor(Reply(core, _FORCED, with_logprobs=True).logprobs)
        return logprobs - logprobs.mean(1, keepdim=True), core.transport
