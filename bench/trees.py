"""Draft trees: what a round costs at the 27B's size, and what it yields on trained models."""

import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bench.context import NEW_TOKENS, PROMPT_TOKENS, Context, Figures
from capyflash.cli.bench import Stopwatch, measure
from capyflash.engine.core import Core
from capyflash.engine.request import Outcome, Request
from capyflash.runtime.sampling import Sampling
from capyflash.runtime.settings import Settings
from tests.capy_tiny import STOP_TOKENS, text_cases, unpack

_STORIES = ("story_a", "story_b_think", "story_c_system", "story_d_long_system")
_SEEDS, _REPEATS = 4, 3


def cost(context: Context) -> Figures:
    """Each figure is the median of three replies, since single replies differ by about 2%."""

    def round_ms(**settings: Any) -> float:
        with Core(context.settings(**settings)) as core:
            runs = (measure(core, PROMPT_TOKENS, NEW_TOKENS, 1, None) for _ in range(_REPEATS))
            return statistics.median(run["round_ms"] for run in runs)

    plain = round_ms()
    dflash2 = {"drafter": context.drafter, "lm_head_draft": True}
    chain = round_ms(spec="dflash2", draft_tokens=15, **dflash2)
    tree = round_ms(spec="dflash2", draft_tokens=15, draft_tree=15, **dflash2)
    yield "plain step", plain, "ms"
    yield "DFlash2, 16 columns as a chain", chain, "ms"
    yield "as a tree", tree, "ms"
    yield "the tree against the chain", tree / chain, "x"
    yield "the tree in plain steps", tree / plain, "x"
    for name, drafter in (("MTP", {"lm_head_draft": True}), ("DFlash2", dflash2)):
        usual = round_ms(spec=name.lower(), draft_tree=15, **drafter)
        yield f"{name}, a tree of 16 columns at the default depth", usual / plain, "steps"
        auto = round_ms(spec="auto", ngram_draft_tokens=15, **drafter)
        yield f"auto with {name}, whose drafts all fail, of plain speed", 100 * plain / auto, "%"


def stories(context: Context | None = None, **placement: Any) -> Figures:
    """capy-tiny's, at temperature 1."""
    with tempfile.TemporaryDirectory() as name:
        folder = unpack(Path(name))
        for spec, depth in (("mtp", 5), ("dflash2", 7), ("dflash2", 15)):
            drafter = None if spec == "mtp" else str(folder / spec)
            for shape, tree in (("chain", 0), ("tree of 16 columns", 15)):
                drafting = {
                    "spec": spec,
                    "drafter": drafter,
                    "draft_tokens": depth,
                    "draft_tree": tree,
                }
                settings = Settings(
                    model=str(folder / "model"), max_context=1024, **drafting, **placement
                )
                with Core(settings) as core:
                    outcomes = [*tell_stories(core)]
                tokens = sum(len(outcome.token_ids) - 1 for outcome in outcomes)
                rounds = sum(outcome.rounds for outcome in outcomes)
                yield f"{spec}, depth {depth}, {shape}, {tokens} tokens", tokens / rounds, "a round"


def tell_stories(core: Core, seeds: int = _SEEDS) -> Iterator[Outcome]:
    cases = text_cases()
    for seed in range(seeds):
        for story in _STORIES:
            watch, sampling = Stopwatch(), Sampling(temperature=1.0, seed=seed)
            core.submit(Request(cases[story]["prompt_ids"], watch, sampling, 300, STOP_TOKENS))
            yield watch.outcome()
