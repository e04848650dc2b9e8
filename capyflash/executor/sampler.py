"""One rank's part in drawing a step's tokens. All of it runs on the device."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from capyflash.comm.group import Group
from capyflash.device.host_memory import host_bytes
from capyflash.model.text import TextModel
from capyflash.ops.candidates import CANDIDATES
from capyflash.ops.rule import NO_WINDOW, Rule
from capyflash.ops.sampling import (
    Draws,
    Masks,
    SamplerState,
    add_scores,
    pick,
    read_scores,
    top_candidates,
)
from capyflash.ops.wide_sampling import draw_wide
from capyflash.runtime import messages as m
from capyflash.sizes import ceil_div

_LEAST_TEMPERATURE = 1e-30
"""Any lower is greedy, since float32 may round it to zero and a draw divides by it."""


class Sample(NamedTuple):
    """Logits that wait for a `Draw`."""

    logits: Tensor
    draws: Draws
    seq_ids: list[int]
    out: Tensor


class Sampler:
    def __init__(self, model: TextModel, state: SamplerState, group: Group, most_rows: int):
        self.state, self._head, self._group = state, model.head, group
        self._first_id = model.vocabulary.start
        self._rules: dict[int, Rule] = {}
        self._scored = (0, 0)
        """The rows that the last draw scored, and the best tokens of each."""
        # Kernels read the masks where the host wrote them, which spares a copy on the way.
        device, words = state.rules.device, ceil_div(model.head.token_count, 32)
        pinned = host_bytes(4 * most_rows * (words + 2), device).view(torch.int32)
        numbers, self._watched, bits = pinned.split((most_rows, most_rows, most_rows * words))
        self._masks = Masks(numbers, bits.view(most_rows, words))
        self._scores = host_bytes(8 * group.ranks * most_rows * CANDIDATES, device).view(
            torch.int64
        )

    def admit(self, step: m.Admit) -> None:
        sampling, state, seq_id = step.sampling, self.state, step.seq_id
        temperature = sampling.temperature if sampling.temperature >= _LEAST_TEMPERATURE else 0.0
        self._rules[seq_id] = rule = Rule(
            temperature=temperature,
            top_p=sampling.top_p,
            min_p=sampling.min_p,
            presence_penalty=sampling.presence_penalty,
            frequency_penalty=sampling.frequency_penalty,
            repetition_penalty=sampling.repetition_penalty,
            top_k=min(sampling.top_k, self._head.token_count) if temperature else 1,
            window=NO_WINDOW if step.window is None else min(step.window, NO_WINDOW),
            prompt_length=step.prompt_length,
            has_bias=bool(sampling.logit_bias),
            seed=sampling.seed % 2**64,
        )
        state.rules[seq_id].copy_(rule.pack(), non_blocking=True)
        state.counts[seq_id].zero_()
        if rule.has_bias:
            _set_row(state.bias[seq_id], [*sampling.logit_bias], [*sampling.logit_bias.values()])
        if rule.repetition_penalty != 1:
            prompt = np.frombuffer(step.prompt, np.uint32)
            positions = np.flatnonzero(prompt < self._head.token_count)  # not those of pictures
            _set_row(state.last_seen[seq_id], prompt[positions], positions + 1)

    def draw(self, sample: Sample, step: m.Draw) -> None:
        head, group, (logits, draws, seq_ids, out) = self._head, self._group, sample
        if step.masks:
            draws = replace(draws, masks=self._stage_masks(step.masks, len(logits)))
        wide = [rule for seq_id in seq_ids if (rule := self._rules[seq_id]).is_wide]
        adjusted = torch.empty_like(logits) if wide else None
        own = top_candidates(logits, head.ids, head.token_count, draws, adjusted=adjusted)
        candidates = group.gather(own)
        pick(candidates, draws, out)
        if adjusted is not None:
            draw_wide(
                adjusted,
                head.ids,
                draws,
                candidates,
                by_count=any(rule.top_k < head.token_count for rule in wide),
                by_mass=any(rule.top_p < 1 for rule in wide),
                gather=group.gather,
                out=out,
            )
        group.agree(out)
        self._scored = (0, 0) if step.top_logprobs is None else (len(logits), step.top_logprobs)
        if step.top_logprobs is not None:
            self._score(sample, step.top_logprobs, step.watched)

    def scores(self) -> list[m.Scores]:
        """The finished draw's, for each row, if it was asked for them."""
        rows, top = self._scored
        if not rows:
            return []
        named, best, ids = (
            part.tolist() for part in read_scores(self._scores_of(rows).numpy(), top)
        )
        tops = ([*zip(*row, strict=True)] for row in zip(ids, best, strict=True))
        return [
            m.Scores(sample, watched, top)
            for (sample, watched), top in zip(named, tops, strict=True)
        ]

    def _stage_masks(self, masks: Mapping[int, bytes], rows: int) -> Masks:
        numbers, bits = self._masks.numbers[:rows], self._masks.bits
        row_numbers, all_bytes = numbers.numpy(), bits.numpy().view(np.uint8)
        row_numbers[:] = -1
        for number, (row, mask) in enumerate(masks.items()):
            row_numbers[row] = number
            all_bytes[number, : len(mask)] = np.frombuffer(mask, np.uint8)
        return Masks(numbers, bits)

    def _score(self, sample: Sample, top: int, watched: Mapping[int, int]) -> None:
        head, logits, rows = self._head, sample.logits, len(sample.logits)
        self._watched.numpy()[:rows] = [watched.get(row, -1) for row in range(rows)]
        named = sample.out.new_empty(2, rows)
        named[0].view_as(sample.out).copy_(sample.out)
        named[1].copy_(self._watched[:rows], non_blocking=True)
        own = top_candidates(
            logits, head.ids, head.token_count, sample.draws, least=max(top, 1), raw=True
        )
        add_scores(logits, head.ids, head.token_count, self._first_id, named, own)
        self._scores_of(rows).copy_(self._group.gather(own), non_blocking=True)

    def _scores_of(self, rows: int) -> Tensor:
        return self._scores[: self._group.ranks * rows * CANDIDATES].view(-1, rows, CANDIDATES)


def _set_row(
    row: Tensor, tokens: "list[int] | np.ndarray", values: "list[float] | np.ndarray"
) -> None:
    """Zero for all other tokens. Where a token recurs, its last value counts."""
    dense = torch.zeros(len(row), dtype=row.dtype, device="cpu")
    dense.numpy()[tokens] = values
    row.copy_(dense, non_blocking=True)
