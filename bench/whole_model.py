"""`transformers` on the same config, in BF16; it uses flash-linear-attention if that is there."""

import importlib.util
import time

import torch

from bench.context import PROMPT_TOKENS, Context, Figures

_STEPS = 32


def transformers_peer(context: Context) -> Figures:
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.from_pretrained(context.model).get_text_config()
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    prompt = torch.randint(config.vocab_size, (1, PROMPT_TOKENS), device="cuda")
    _seconds(model, prompt)  # Triton compiles and tunes here.
    prefill, decode = _seconds(model, prompt)
    name = f"{'with' if importlib.util.find_spec('fla') else 'WITHOUT'} flash-linear-attention"
    yield f"prefill, {name}", PROMPT_TOKENS / prefill, "tok/s"
    yield f"decode, {name}", _STEPS / decode, "tok/s"


@torch.inference_mode()
def _seconds(model: torch.nn.Module, tokens: torch.Tensor) -> tuple[float, float]:
    times, cache = [time.perf_counter()], None
    for _ in range(1 + _STEPS):
        output = model(tokens, past_key_values=cache, use_cache=True, logits_to_keep=1)
        tokens, cache = output.logits.argmax(2), output.past_key_values
        tokens.item()
        times.append(time.perf_counter())
    return times[1] - times[0], times[-1] - times[1]
