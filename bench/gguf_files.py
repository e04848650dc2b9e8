"""Decoding from GGUF files of one block type each, and what it takes to start the largest.

The files take 40 GB, and are written to /var/tmp and deleted. If CAPYFLASH_BENCH_FILES names a
folder they are kept there instead, and `python -m bench.random_gguf` can write them beforehand.
"""

import json
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from bench.context import NEW_TOKENS, PROMPT_TOKENS, Context, Figures
from bench.loading import MEMORY, fill_page_cache, watch
from bench.random_gguf import TYPES, model_file
from capyflash.cli.bench import measure
from capyflash.engine.core import Core

# The child is timed to its first token, so that neither the imports nor the tokenizer are left out.
_START = """
import json, sys, time, capyflash
with capyflash.Engine(**json.loads(sys.argv[1])) as engine:
    engine.generate("Hello", max_new=1)
    print(time.monotonic())
"""


def decode(context: Context) -> Figures:
    with _folder() as folder:
        for kind in TYPES:
            on_file = replace(context, model=str(model_file(folder, kind)))
            plain, drafting = _run(on_file), _run(on_file, spec="mtp", lm_head_draft=True)
            yield f"{kind}", plain["decode_tok_s"], "tok/s"
            yield f"{kind}, of the read ceiling", 100 * plain["ceiling_share"], "%"
            yield f"{kind}, MTP round in plain steps", drafting["round_ms"] / plain["round_ms"], "x"


def starts(context: Context) -> Figures:
    with _folder() as folder:
        path = model_file(folder, TYPES[0])
        fill_page_cache(path)
        yield f"{TYPES[0]} file", path.stat().st_size / 1e9, "GB"
        yield from start_figures(path, devices=[0])
        yield from start_figures(path, devices=[0, 0], tp=2)


def start_figures(path: Path, tp: int = 1, **placement: Any) -> Figures:
    # The cache's host tier is pinned memory of the user's choosing, and no part of loading.
    settings = {"model": str(path), "tp": tp, "host_state_slots": 0, "host_kv_mib": 0, **placement}
    settings |= {"kv_dtype": "int8", "max_context": 8192}
    started = time.monotonic()
    answered, peaks = watch("-c", _START, json.dumps(settings))
    yield f"tp {tp}: from the command to the first token", answered - started, "s"
    yield f"tp {tp}: most {MEMORY} memory of a process", max(peaks.values()), "MiB"


def _run(context: Context, **settings: Any) -> dict[str, Any]:
    with Core(context.settings(random_weights=None, **settings)) as core:
        return measure(core, PROMPT_TOKENS, NEW_TOKENS, 1, context.ceiling)


@contextmanager
def _folder() -> Iterator[Path]:
    if named := os.environ.get("CAPYFLASH_BENCH_FILES"):
        Path(named).mkdir(parents=True, exist_ok=True)
        yield Path(named)
    else:
        with tempfile.TemporaryDirectory(prefix="capyflash-", dir="/var/tmp") as name:
            yield Path(name)
