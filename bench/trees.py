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
_SEEDS, _PAIRS = 4, 3


def cost(context: Context) -> Figures:
    """A plain step drifts by about 2% within a run. So each reply is divided by a plain one that
    follows it, and each figure is the median of three such pairs."""
    with Core(context.settings()) as plain:

        def in_steps(**settings: Any) -> float:
            with Core(context.settings(lm_head_draft=True, **settings)) as core:
                return statistics.median(_round_ms(core) / _round_ms(plain) for _ in range(_PAIRS))

        yield "plain step", _round_ms(plain), "ms"
        deep = {"spec": "dflash2", "drafter": context.drafter, "draft_tokens": 15}
        chain, tree = in_steps(**deep), in_steps(draft_tree=15, **deep)
        yield "DFlash2, 16 columns as a chain", chain, "steps"
        yield "as a tree", tree, "steps"
        yield "the tree against the chain", tree / chain, "x"
        for name, drafter in (("DFlash2", context.drafter), ("MTP", None)):
            usual = in_steps(spec=name.lower(), drafter=drafter, draft_tree=15)
            yield f"{name}, a tree of 16 columns at the default depth", usual, "steps"
            auto = in_steps(spec="auto", drafter=drafter, ngram_draft_tokens=15)
            yield f"auto with {name}, whose drafts all fail, of plain speed", 100 / auto, "%"


def _round_ms(core: Core) -> float:
    return measure(core, PROMPT_TOKENS, NEW_TOKENS, 1, None)["round_ms"]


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
