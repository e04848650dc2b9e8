"""capy-tiny, the small trained model in `tests/fixtures/capy-tiny`, and its expected replies."""

import json
import shutil
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

FOLDER = Path(__file__).parent / "fixtures/capy-tiny"
PARTS = ("model", "dflash", "dflash2")
TOKEN_COUNT = 1933
STOP_TOKENS = frozenset({1900, 1902})


def unpack(folder):
    """Write the model and its two drafters as ordinary Hugging Face folders of BF16 weights."""
    for part in PARTS:
        shutil.copytree(FOLDER / part, folder / part, ignore=shutil.ignore_patterns("*.npz"))
        with np.load(FOLDER / part / "weights.npz") as archive:
            tensors = {name: torch.from_numpy(array) for name, array in archive.items()}
        for name in [name for name in tensors if f"{name}:scales" in tensors]:
            tensors[name] = tensors[name] * tensors.pop(f"{name}:scales")
        tensors = {name: tensor.bfloat16() for name, tensor in tensors.items()}
        save_file(tensors, folder / part / "model.safetensors", metadata={"format": "pt"})
    return folder


def select_cases(condition):
    """The cases that meet a condition, by name. A test over none of them would show nothing."""
    cases = json.loads((FOLDER / "cases.json").read_text("utf-8"))
    selected = {case["name"]: case for case in cases if condition(case)}
    assert selected, "no case meets the condition"
    return selected


def text_cases():
    return select_cases(lambda case: "grid_thw" not in case)


def drafted_cases(longest_prompt=10_000):
    """The text cases with no forced tokens. Each has the rounds of all three drafters."""
    return select_cases(lambda c: "speculative" in c and len(c["prompt_ids"]) <= longest_prompt)


def picture_cases():
    """Each opens with an image or a video, which is given its whole path."""
    cases = select_cases(lambda case: "grid_thw" in case)
    for part in (case["messages"][0]["content"][0] for case in cases.values()):
        part[part["type"]] = str(FOLDER / part[part["type"]])
    return cases
