"""python -m bench: the figures of docs/performance.md, on the GPU at hand.

The models have the real dimensions (`bench/shapes.py`) and random weights.
"""

import argparse
import gc
import json
import tempfile
import traceback
from pathlib import Path

import torch

from bench import (
    agent,
    attention,
    engine,
    experts,
    gguf_files,
    kernels,
    memory,
    pair,
    projection,
    trees,
    whole_model,
)
from bench.context import Context
from bench.shapes import write_config
from capyflash.device.bandwidth import read_ceiling

SECTIONS = {
    "decode": engine.decode,
    "formats": engine.formats,
    "prefill": engine.prefill,
    "long-prompt": engine.long_prompt,
    "gguf": gguf_files.decode,
    "gguf-start": gguf_files.starts,
    "speculation": engine.speculation,
    "trees": trees.cost,
    "stories": trees.stories,
    "concurrency": engine.concurrency,
    "agent": agent.turns,
    "agent-pair": agent.turns_at_two_ranks,
    "long-context": engine.long_context,
    "pair": pair.rounds,
    "links": pair.links,
    "profile-memory": memory.profile_27b,
    "memory": memory.full_context,
    "projections": kernels.projections,
    "delta-net": kernels.delta_rule,
    "attention": kernels.attention,
    "attention-layer": attention.one_layer,
    "two-bit": engine.two_bit,
    "two-bit-memory": memory.small_memory,
    "tower": experts.tower,
    "experts": experts.speed,
    "experts-memory": experts.memory,
    "transformers": whole_model.transformers_peer,
    # Last, since the profiler slows every later launch.
    "breakdown": engine.breakdown,
    "rtx": projection.projection,
    "experts-breakdown": experts.breakdown,
    "small-card": kernels.small_card,
}

_SHAPES = ("Qwen3.8-27B", "Qwen3.8-27B-DFlash2", "Qwen3.6-35B-A3B")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS)
    parser.add_argument("--json", type=Path, help="also write the table here")
    arguments = parser.parse_args()

    configs = tempfile.TemporaryDirectory(prefix="capyflash-bench-")
    model, drafter, experts_model = (
        str(write_config(name, Path(configs.name))) for name in _SHAPES
    )
    context = Context(model, drafter, experts_model, read_ceiling(torch.device("cuda", 0)))
    card = torch.cuda.get_device_name()
    print(f"{card}, read ceiling {context.ceiling / 1e9:.0f} GB/s")
    table, failed = [], False
    for section in arguments.only or SECTIONS:
        try:
            for name, value, unit in SECTIONS[section](context):
                print(f"{section:<18}{name:<62}{value:>10.5g} {unit}", flush=True)
                table.append({"section": section, "name": name, "value": value, "unit": unit})
        except Exception:
            traceback.print_exc()
            failed = True
        if arguments.json:  # after every section, so that a fault or a time limit loses only one
            report = {"card": card, "read_ceiling_gb_s": context.ceiling / 1e9, "figures": table}
            arguments.json.write_text(json.dumps(report, indent=1))
        gc.collect()
        torch.cuda.empty_cache()
    raise SystemExit(failed)


main()
