"""python -m bench.cpu MODEL_FOLDER: decode on the CPU beside `transformers`, both in float32."""

import sys
import time

import torch
from transformers import AutoModelForCausalLM

from capyflash.cli.bench import measure
from capyflash.engine.core import Core
from capyflash.runtime.settings import Settings

PROMPT_TOKENS, NEW_TOKENS = 128, 128


@torch.inference_mode()
def transformers_tok_s(folder: str) -> float:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    output = model(torch.randint(1000, (1, PROMPT_TOKENS)))
    started = time.perf_counter()
    for _ in range(NEW_TOKENS):
        output = model(output.logits[:, -1:].argmax(-1), past_key_values=output.past_key_values)
    return NEW_TOKENS / (time.perf_counter() - started)


if __name__ == "__main__":
    with Core(Settings(model=sys.argv[1], device="cpu", max_context=1024)) as core:
        ours = measure(core, PROMPT_TOKENS, NEW_TOKENS, 1, None)["decode_tok_s"]
    theirs = transformers_tok_s(sys.argv[1])
    print(f"{torch.get_num_threads()} threads: {ours:.1f} tok/s, transformers {theirs:.1f} tok/s")
