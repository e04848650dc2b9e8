"""One chat, stored in each layout. `python -m tests.promises.stored ARCHIVE` records them."""

import contextlib
import hashlib
import math
import sys
import tarfile
import tempfile
from pathlib import Path

import torch

from tests.driver import generate, start
from tests.tiny_models import write_qwen

PROMPT = list(hashlib.shake_128(b"prompt").digest(70))
PAIR = {"tp": 2, "spec": "mtp", "gdn_state_fp16": True}
LAYOUTS = {
    "cpu": {"device": "cpu"},
    "cpu-pair": {"device": "cpu", **PAIR},
    "gpu-pair": {"devices": (0, 0), "kv_dtype": "int8", **PAIR},
} | {
    f"gpu-{format}": {"device": 0, "kv_dtype": format}
    for format in ("bf16", "int8", "fp8", "rk8v4", "k8v4", "nvfp4", "rk4v4")
}


def write_model(folder):
    """Its weights are in the files' fingerprints, so they come from no library's generator."""

    def noise(name, shape):
        data = bytearray(hashlib.shake_128(name.encode()).digest(math.prod(shape)))
        return torch.frombuffer(data, dtype=torch.int8).view(shape) / 64

    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    return write_qwen(folder, noise=noise, linear_num_value_heads=2, **layers)


def start_in(folder, model, layout):
    stores = {"slot_save_path": str(folder), "disk_cache_dir": str(folder), "disk_cache_gib": 1}
    return start(model, max_context=256, **stores, **LAYOUTS[layout])


def record(archive):
    from tests.emulator.device import emulated_gpu

    gpu = contextlib.nullcontext if torch.cuda.is_available() else emulated_gpu
    with tempfile.TemporaryDirectory() as root, tarfile.open(archive, "x:xz") as files:
        model = write_model(Path(root, "model"))
        for layout in LAYOUTS:
            (folder := Path(root, layout)).mkdir()
            device = gpu() if layout.startswith("gpu") else contextlib.nullcontext()
            with device, start_in(folder, model, layout) as core:
                core.save_slot(generate(core, PROMPT, 1).outcome.id_slot, folder / "chat")
            files.add(folder, layout)


if __name__ == "__main__":
    record(sys.argv[1])
