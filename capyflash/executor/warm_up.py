"""The steps that a start runs, largest first, so that they claim all the memory ever needed."""

from capyflash.executor.assembly import Assembly
from capyflash.executor.medium_prefill import MAX_MEDIUM_TOKENS
from capyflash.formats.kv_cache import PAGE_TOKENS
from capyflash.ops.batch import MAX_ROUND_TOKENS
from capyflash.ops.vendor import EXPAND_ABOVE_TOKENS
from capyflash.runtime import messages as m
from capyflash.runtime.picture import TOKEN_PIXELS, Picture
from capyflash.runtime.sampling import Sampling
from capyflash.runtime.settings import Settings
from capyflash.sizes import ceil_div


def warm_up_steps(settings: Settings, assembly: Assembly, plan: m.Plan) -> list[m.Step]:
    speculation, sequences = assembly.speculation, settings.max_concurrency
    chunk = min(settings.prefill_chunk, plan.max_context)
    steps: list[m.Step] = [m.Admit(seq_id, Sampling()) for seq_id in range(sequences)]
    steps.append(m.MapPages(0, 0, list(range(ceil_div(chunk, PAGE_TOKENS)))))
    passes: list[m.Step] = [m.Prefill([m.Piece(0, 0, [0] * chunk, sample=True)])]
    if chunk > MAX_MEDIUM_TOKENS:
        passes.append(m.Prefill([m.Piece(0, 0, [0] * MAX_MEDIUM_TOKENS, sample=True)]))
    # Every sequence's table starts with page 0, so these pieces must stay within one page.
    length = min(
        chunk, MAX_ROUND_TOKENS // sequences, PAGE_TOKENS if sequences > 1 else EXPAND_ABOVE_TOKENS
    )
    passes.append(m.Prefill([m.Piece(n, 0, [0] * length, sample=True) for n in range(sequences)]))
    if settings.vision:
        size = min(chunk, 64)
        picture = Picture(0, size, 1, bytes(3 * size * TOKEN_PIXELS**2))
        passes.append(m.Prefill([m.Piece(0, 0, [0] * size, sample=False, pictures=(picture,))]))
    deepest = speculation.efforts[-1]
    shapes = [(sequences, speculation.round_width, deepest)]
    shapes += [(1, effort.drafts + 1, effort) for effort in speculation.efforts]
    for count, width, effort in dict.fromkeys(shapes):
        rows = [m.Row(seq_id, start=1, anchor=0, new_tokens=[0]) for seq_id in range(count)]
        passes.append(m.Round(rows, width, effort.depth, effort.branches))
    steps += [step for one in passes for step in (one, m.Draw())]
    if speculation.is_plain and plan.max_context > 2:
        steps[-1] = m.Draw(runs_ahead=True)
    return steps
