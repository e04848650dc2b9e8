"""Sampling from a whole row of logits, for what a short list of candidates cannot do."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from capyflash.errors import RequestError
from capyflash.ops.sampling import CANDIDATES, Rule, best_tokens
from capyflash.runtime.sampling import Logprobs, Sampling


def needs_whole_rows(sampling: Sampling) -> bool:
    wide = sampling.temperature > 0 and sampling.top_k > CANDIDATES
    return wide or bool(sampling.logit_bias) or sampling.repetition_penalty != 1


def rule_of(sampling: Sampling, most: int) -> Rule:
    return Rule(
        sampling.temperature,
        sampling.top_p,
        sampling.min_p,
        sampling.presence_penalty,
        sampling.frequency_penalty,
        min(sampling.top_k, most) if sampling.temperature else 1,
        sampling.seed,
    )


@dataclass(frozen=True)
class WholeRow:
    """float32, one for each token."""

    logits: Tensor

    def draw(
        self,
        sampling: Sampling,
        position: int,
        prompt_tokens: Collection[int],
        output_counts: Counter[int],
        allowed: bytes | None,
        banned: Collection[int],
    ) -> int:
        logits, rule = self.logits.clone(), rule_of(sampling, most=len(self.logits))
        if sampling.logit_bias:
            bias = logits.new_tensor(list(sampling.logit_bias.values()))
            logits[self._index(sampling.logit_bias)] += bias
        if (penalty := sampling.repetition_penalty) != 1:
            seen = self._index({*prompt_tokens, *output_counts})
            logits[seen] *= torch.where(logits[seen] > 0, 1 / penalty, penalty)
        if rule.presence_penalty or rule.frequency_penalty:
            seen = self._index(output_counts)
            logits[seen] = rule.penalise(logits[seen], seen.new_tensor([*output_counts.values()]))
        if allowed is not None:
            bits = np.unpackbits(
                np.frombuffer(allowed, np.uint8), count=len(logits), bitorder="little"
            )
            logits.masked_fill_(torch.from_numpy(bits == 0).to(logits.device), -torch.inf)
        if banned:
            logits[self._index([token for token in banned if token < len(logits)])] = -torch.inf
        best, ids = best_tokens(logits, rule.top_k)
        if best[0] == -torch.inf:
            raise RequestError("the output constraint allows no token here; loosen it")
        return rule.draw(best, ids, position)

    def logprobs(self, chosen: int, top: int) -> Logprobs:
        logprobs = self.logits.log_softmax(0)
        values, ids = logprobs.topk(min(top, len(logprobs)))
        pairs = zip(ids.tolist(), values.tolist(), strict=True)
        return Logprobs(float(logprobs[chosen]), list(pairs))

    def _index(self, tokens: Collection[int]) -> Tensor:
        return torch.from_numpy(np.fromiter(tokens, np.int64)).to(self.logits.device)
