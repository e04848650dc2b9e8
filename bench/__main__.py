"""python -m bench MODEL: the figures of docs/performance.md, on the GPU at hand.

MODEL is a folder with Qwen3.8-27B's config.json; the weights are random.
"""

import argparse
import gc
import json
import traceback
from pathlib import Path

import torch

from bench import engine, experts, kernels, memory, pair, whole_model
from bench.context import Context
from capyflash.device.bandwidth import read_ceiling

SECTIONS = {
    "decode": engine.decode,
    "formats": engine.formats,
    "prefill": engine.prefill,
    "speculation": engine.speculation,
    "concurrency": engine.concurrency,
    "long-context": engine.long_context,
    "one-rank": pair.one_rank,
    "memory": memory.full_context,
    "exchange": pair.exchange,
    "projections": kernels.projections,
    "delta-net": kernels.delta_rule,
    "attention": kernels.attention,
    "two-bit": engine.two_bit,
    "two-bit-memory": memory.small_memory,
    "tower": experts.tower,
    "experts": experts.speed,
    "experts-memory": experts.memory,
    "transformers": whole_model.transformers_peer,
    # Last, since the profiler slows every later launch.
    "breakdown": engine.breakdown,
    "experts-breakdown": experts.breakdown,
    "overlap": pair.overlap,
    "small-card": kernels.small_card,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--drafter", help="a folder with the DFlash2 drafter's config.json")
    parser.add_argument("--experts-model", help="a folder with Qwen3.6-35B-A3B's config.json")
    parser.add_argument("--only", nargs="+", choices=SECTIONS)
    parser.add_argument("--json", type=Path, help="also write the table here, and traces beside it")
    arguments = parser.parse_args()

    folders = (arguments.model, arguments.drafter, arguments.experts_model)
    context = Context(
        *folders, arguments.json and arguments.json.parent, read_ceiling(torch.device("cuda", 0))
    )
    possible = [name for name in SECTIONS if context.experts_model or "experts" not in name]
    card = torch.cuda.get_device_name()
    print(f"{card}, read ceiling {context.ceiling / 1e9:.0f} GB/s")
    table, failed = [], False
    for section in arguments.only or possible:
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
