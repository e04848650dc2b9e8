"""Time and host memory of converting a model, and of starting the result from the page cache.

    python -m bench.loading MODEL [--recipe RECIPE] [--devices 0,1]

MODEL is a folder. If it has only a config.json the weights are made up, and --layers may then cut
the model short. The converted file is deleted afterwards. Private memory is what the kernel cannot
drop: anonymous and shared pages, but not mapped files. It is sampled, so a peak shorter than 20 ms
can be missed. On the CPU it includes the weights themselves, in float32.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

SAMPLE_SECONDS = 0.02
# Some kernels do not say how much of the resident memory is private.
MEMORY = "private" if "RssAnon" in Path("/proc/self/status").read_text() else "resident"
_START = "import sys, bench.loading; bench.loading.start_engine(sys.argv[1])"


def private_mib(pid: int) -> float:
    status = Path(f"/proc/{pid}/status").read_text()
    fields = "RssAnon|RssShmem" if MEMORY == "private" else "VmRSS"
    return sum(map(int, re.findall(rf"(?:{fields}):\s+(\d+)", status))) / 1024


def children(pid: int) -> list[int]:
    found = []
    for entry in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError):  # it has ended
            parent = Path(f"/proc/{entry}/stat").read_text().rpartition(")")[2].split()[1]
            found += [int(entry)] * (int(parent) == pid)
    return found


def watch(*arguments: str) -> tuple[Any, dict[int, float]]:
    """Runs Python. Returns the JSON that it prints, and the peak of it and of each child."""
    peaks: dict[int, float] = defaultdict(float)
    with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE) as process:
        while process.poll() is None:
            for pid in (process.pid, *children(process.pid)):
                with suppress(OSError):
                    peaks[pid] = max(peaks[pid], private_mib(pid))
            time.sleep(SAMPLE_SECONDS)
        printed = process.communicate()[0]
    if process.returncode:
        raise SystemExit(process.returncode)
    return json.loads(printed), peaks


def start_engine(encoded_settings: str) -> None:
    """The child whose start is measured."""
    from capyflash.engine.core import Core
    from capyflash.runtime.settings import Settings

    imported = time.monotonic()
    with Core(msgspec.json.decode(encoded_settings, type=Settings)) as core:
        print(json.dumps({"imported": imported, "ready": time.monotonic(), "pids": core.rank_pids}))


def cut_short(model: Path, layers: int, folder: Path) -> Path:
    config = json.loads((model / "config.json").read_text())
    text = config.get("text_config", config)
    text.update(num_hidden_layers=layers, layer_types=text["layer_types"][:layers])
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def convert(model: Path, recipe: str, device: str, out: Path) -> None:
    flags = ["--recipe", recipe, "--device", device, "--out", str(out), "--json"]
    if not any(model.glob("*.safetensors")):
        # Nothing is quantised to gguf blocks, so those are made up as they are and then copied.
        flags += ["--random-weights", recipe if recipe.startswith("gguf") else "bf16"]
    started = time.monotonic()
    summary, peaks = watch("-m", "capyflash", "convert", str(model), *flags)
    report("file", summary["file_bytes"] / 1e9, "GB")
    report("conversion", time.monotonic() - started, "s")
    report(f"conversion, peak {MEMORY} memory", max(peaks.values()), "MiB")


def fill_page_cache(path: Path) -> None:
    """Reads the file, and any parts of it that lie beside it."""
    for file in path.parent.glob(f"{path.name}*"):
        with file.open("rb") as stream:
            while stream.read(1 << 24):
                pass


def load(path: Path, devices: list[str]) -> None:
    fill_page_cache(path)
    place = {"device": "cpu"} if "cpu" in devices else {"devices": [*map(int, devices)]}
    # The cache's host tier is pinned memory of the user's choosing, and no part of loading.
    settings = {"max_context": 1024, "host_state_slots": 0, "host_kv_mib": 0, "tp": len(devices)}
    started = time.monotonic()
    facts, peaks = watch("-c", _START, json.dumps({"model": str(path), **place, **settings}))
    report("start, with Python's imports", facts["ready"] - started, "s")
    report("start, without rank 0's", facts["ready"] - facts["imported"], "s")
    for rank, pid in enumerate(facts["pids"]):
        report(f"rank {rank}, peak {MEMORY} memory", peaks[pid], "MiB")


def report(name: str, value: float, unit: str) -> None:
    print(f"{name:<36}{value:>10.2f} {unit}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.loading", description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--recipe", default="nvfp4")
    parser.add_argument("--devices", default="0", help="one for each rank: 0, 0,1, cpu or cpu,cpu")
    parser.add_argument("--layers", type=int, help="keep only this many, with made-up weights")
    parser.add_argument("--folder", default="/var/tmp", help="where the file is written")
    parser.add_argument("--convert-only", action="store_true")
    arguments = parser.parse_args()

    devices, model = arguments.devices.split(","), arguments.model
    with tempfile.TemporaryDirectory(prefix="capyflash-", dir=arguments.folder) as name:
        if arguments.layers:
            model = cut_short(model, arguments.layers, Path(name))
        convert(model, arguments.recipe, devices[0], Path(name, "model.ninfer"))
        if not arguments.convert_only:
            load(Path(name, "model.ninfer"), devices)


if __name__ == "__main__":
    main()
