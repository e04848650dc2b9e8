"""What each sequence brings to a round: drafts from the host, or room for the drafter's."""

from typing import NamedTuple

from capyflash.engine.draft_policy import DraftPolicy
from capyflash.engine.ngram import LONG_MATCH
from capyflash.engine.sequence import Sequence
from capyflash.ops.batch import MAX_TREE_COLUMNS
from capyflash.runtime import messages as m
from capyflash.runtime.speculation import Effort, Speculation

_NO_DRAFTS = m.Drafts([], [], [])
_SHORT_MATCH = 4
"""Enough for a chain where there is no neural drafter to displace."""
_TRUSTED_RUN = 0.9
"""With this chance for each token, a long copied run is better than any tree."""
_LEAST_CHANCE = 0.02
"""About what one more column costs, in plain steps."""
_FORCED_CHANCE = 0.995


class _Offer(NamedTuple):
    drafts: m.Drafts
    replaces_drafter: bool


class Drafting:
    def __init__(self, speculation: Speculation):
        self._speculation, self._policy = speculation, DraftPolicy()

    def plan(self, sequences: list[Sequence]) -> tuple[Effort, list[m.Row]]:
        offers = [self._offer(sequence, len(sequences)) for sequence in sequences]
        pairs = [*zip(sequences, offers, strict=True)]
        effort = self._effort(
            [(s, offer.drafts) for s, offer in pairs if not offer.replaces_drafter], len(pairs)
        )
        return effort, [self._row(sequence, offer, effort) for sequence, offer in pairs]

    def width(self, effort: Effort, rows: list[m.Row]) -> int:
        columns = max(row.count for row in rows)
        return self._speculation.padded_width(
            max(columns, effort.drafts + 1 if effort.depth else 1)
        )

    def observe(self, effort: Effort, step: m.Round, seconds: float) -> None:
        if step.width == effort.drafts + 1:
            self._policy.observe(self._speculation.padded_batch(len(step.rows)), effort, seconds)

    def _offer(self, sequence: Sequence, batch_size: int) -> _Offer:
        speculation, ngrams = self._speculation, sequence.ngrams
        most = min(speculation.round_width, sequence.remaining) - 1
        if sequence.forced:
            return _Offer(_chain([*sequence.forced][:most]), True)
        if not sequence.may_draft:
            return _Offer(_NO_DRAFTS, True)
        # A grammar's next tokens are certain, but a drafter may well guess them and go further.
        if certain := sequence.certain[:most]:
            return _Offer(_chain(certain), 2 * len(certain) >= speculation.max_depth)
        if ngrams:
            ngrams.search()
        if not (ngrams and ngrams.matches):
            return _Offer(_NO_DRAFTS, False)
        length = ngrams.matches[0].length
        if speculation.has_trees:
            longer = speculation.drafter or speculation.ngram_drafts >= MAX_TREE_COLUMNS
            copies = bool(longer) and length >= LONG_MATCH and ngrams.chance(length) >= _TRUSTED_RUN
        else:
            copies = length >= (LONG_MATCH if speculation.drafter else _SHORT_MATCH)
        if copies and speculation.ngram_drafts:
            return _Offer(_chain(ngrams.run(min(most, speculation.ngram_drafts))), True)
        if not speculation.has_trees:
            return _Offer(_NO_DRAFTS, False)
        # Rounds are as wide as their widest tree, so in a batch a column costs every sequence.
        least = _LEAST_CHANCE * (1 if speculation.drafter else batch_size)
        return _Offer(ngrams.tree(min(most, MAX_TREE_COLUMNS - 1), least), False)

    def _effort(self, open_rows: list[tuple[Sequence, m.Drafts]], batch_size: int) -> Effort:
        speculation = self._speculation
        if not open_rows:
            return Effort(0, 0)
        efforts = speculation.efforts
        copied = [_running_chances(drafts) for _, drafts in open_rows]
        if len(efforts) > 1 and not speculation.drafter:
            widest = speculation.padded_width(max(map(len, copied)))
            efforts = tuple(effort for effort in efforts if effort.drafts < widest)

        def expected_tokens(effort: Effort) -> float:
            offered = effort.drafts if effort.branches else 0
            return sum(
                max(sequence.acceptance.expected_tokens(effort), totals[: 1 + offered][-1])
                for (sequence, _), totals in zip(open_rows, copied, strict=True)
            )

        return self._policy.choose(efforts, expected_tokens, speculation.padded_batch(batch_size))

    def _row(self, sequence: Sequence, offer: _Offer, effort: Effort) -> m.Row:
        drafts, room = offer.drafts, min(effort.drafts, sequence.remaining - 1)
        depth = 0 if offer.replaces_drafter else min(effort.depth, room)
        if not offer.replaces_drafter:
            size = room if effort.branches else 0
            drafts = m.Drafts(drafts.tokens[:size], drafts.parents[:size], drafts.chances[:size])
        return m.Row(
            sequence.seq_id,
            start=sequence.consumed,
            anchor=sequence.tokens[-1],
            new_tokens=sequence.new_tokens,
            commit=sequence.commit,
            skipped=sequence.skipped,
            count=1 + (room if depth else len(drafts.tokens)),
            depth=depth,
            offers=drafts,
        )


def _chain(tokens: list[int]) -> m.Drafts:
    return m.Drafts(tokens, [*range(len(tokens))], [_FORCED_CHANCE] * len(tokens))


def _running_chances(drafts: m.Drafts) -> list[float]:
    """The tokens to expect from a round with none of the drafts, with the first, and so on."""
    paths, totals = [1.0], [1.0]
    for parent, chance in zip(drafts.parents, drafts.chances, strict=True):
        paths.append(paths[parent] * chance)
        totals.append(totals[-1] + paths[-1])
    return totals
