"""Drawing from more tokens than the candidates hold, without sorting or exchanging the logits.

`top_k` and `top_p` each keep the tokens from some logit up. A radix search finds that logit a byte
at a time: the ranks add up how many tokens, or how much probability, each value of the next byte
stands for. The sums are integers, so they depend on no order and both ranks get the same. Each rank
then offers its best kept token with noise. Tokens that tie with the last one kept are kept too.
"""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from capyflash.device.extension import native, stream
from capyflash.ops.candidates import CANDIDATES, NO_CANDIDATE, decode, encode, order_bits
from capyflash.ops.sampling import Draw, Draws

_BINS, _DIGITS = 256, 4
_PEAK_MASS = 2.0**37
_LOW_BIN_BITS = 24  # A bin's higher bits start at bit 32, since bit 31 cannot travel.

Gather = Callable[[Tensor], Tensor]


def draw_wide(
    logits: Tensor,
    ids: Tensor,
    draws: Draws,
    candidates: Tensor,
    *,
    by_count: bool,
    by_mass: bool,
    gather: Gather,
    out: Tensor,
) -> None:
    """Overwrites the entries of `out` whose rules are wide.

    `logits` are what `top_candidates` adjusted, and `candidates` all ranks' results of it. The
    search for `top_k`, or that for `top_p`, may be left out if no wide rule needs it.
    """
    rows = len(logits)
    passes = [(mass, d) for mass in [False] * by_count + [True] * by_mass for d in range(_DIGITS)]
    # For each row: the lowest key that is kept, the digits found so far, and the weight to find.
    searches = candidates.new_zeros(rows, 3)
    all_bins = candidates.new_zeros(len(passes), rows, _BINS)
    winners = candidates.new_full((rows, CANDIDATES), NO_CANDIDATE)
    if logits.is_cuda:
        for (mass, digit), bins in zip(passes, all_bins, strict=True):
            native.weigh_digits(
                logits=logits,
                ids=ids,
                draws=draws.handle,
                best=candidates,
                searches=searches,
                by_mass=mass,
                digit=digit,
                bins=bins,
                stream=stream(),
            )
            native.choose_digit(
                bins=gather(bins),
                draws=draws.handle,
                by_mass=mass,
                digit=digit,
                searches=searches,
                stream=stream(),
            )
        native.best_with_noise(
            logits=logits,
            ids=ids,
            draws=draws.handle,
            best=candidates,
            searches=searches,
            out=winners,
            stream=stream(),
        )
        native.pick_wide(winners=gather(winners), draws=draws.handle, out=out, stream=stream())
        return

    peaks, _ = decode(candidates[:, :, 0].amax(0))
    keys = order_bits(logits.view(torch.int32)).long() + 2**31

    def kept_tokens() -> Iterator[tuple[int, Draw, Tensor, Tensor]]:
        for row, draw in enumerate(draws):
            if draw.rule.is_wide:
                kept = (logits[row] != -torch.inf) & (keys[row] >= searches[row, 0])
                yield row, draw, kept, (logits[row, kept] - peaks[row]) / draw.rule.temperature

    for (mass, digit), bins in zip(passes, all_bins, strict=True):
        for row, draw, kept, scaled in kept_tokens():
            leading, shares = keys[row, kept] >> 8 * (_DIGITS - 1 - digit), scaled.exp()
            weights = (shares * (shares >= draw.rule.min_p) * _PEAK_MASS).long() if mass else 1
            under_way = leading // _BINS == (searches[row, 1] if digit else 0)
            bins[row].index_add_(0, leading % _BINS, under_way.long() * weights)
        words = gather(bins >> _LOW_BIN_BITS << 32 | bins % 2**_LOW_BIN_BITS)
        sums = ((words >> 32 << _LOW_BIN_BITS) + words % 2**32).sum(0)
        for row, draw in enumerate(draws):
            _choose_digit(sums[row], draw, mass, digit, searches[row])
    for row, draw, kept, scaled in kept_tokens():
        noisy = encode(scaled + draw.rule.noise(ids[kept], draw.position), ids[kept])
        if len(noisy := noisy[scaled.exp() >= draw.rule.min_p]):
            winners[row, 0] = noisy.max()
    _, tokens = decode(gather(winners)[:, :, 0].amax(0))
    for draw, token in zip(draws, tokens, strict=True):
        if draw.rule.is_wide:
            out[draw.sequence, draw.column - draws.columns.start] = token


def _choose_digit(bins: Tensor, draw: Draw, by_mass: bool, digit: int, search: Tensor) -> None:
    floor, prefix, missing = search.tolist()
    from_the_top = bins.flip(0).cumsum(0)
    if not (total := int(from_the_top[-1])):
        return
    if not digit:
        target = math.ceil(draw.rule.top_p * total) if by_mass else draw.rule.top_k
        prefix, missing = 0, min(max(target, 1), total)
    above = int((from_the_top < missing).sum())
    prefix = prefix * _BINS + _BINS - 1 - above
    missing -= int(from_the_top[above - 1]) if above else 0
    ends = digit == _DIGITS - 1 and not (by_mass and draw.rule.top_p >= 1)
    search[:] = torch.tensor((prefix if ends else floor, prefix, missing))
