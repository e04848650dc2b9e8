"""Dense Qwen3, which is little more than its record in `families.py`."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from capyflash.model.config import text_config
from capyflash.weights.open import open_checkpoint
from tests.driver import as_row, generate, on_gpu, setups, start
from tests.tiny_models import write_qwen3
from tests.weights.checks import refused
from tests.weights.test_huggingface import edit_config


@setups("cpu-tp1", "cpu-tp2", "gpu-tp1", "gpu-mailbox")
def test_qwen3_gives_the_logits_of_transformers(tmp_path, setup):
    folder = write_qwen3(tmp_path)
    prompt = torch.randint(200, (300,), generator=torch.Generator().manual_seed(0)).tolist()
    with start(folder, prefill_chunk=256, **setup) as core:
        reply = generate(core, prompt, 8, top_logprobs=core.token_count)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        logits = model(torch.tensor([prompt + reply.tokens[:-1]])).logits[0, -8:]
    expected = logits[:, : core.token_count].log_softmax(1)
    actual = torch.stack([as_row(logprobs) for logprobs in reply.logprobs])
    error = (actual - expected).square().mean().sqrt() / expected.std()
    print(f"relative error {error:.2g}")
    assert error < (0.04 if on_gpu(setup) else 1e-4)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"layer_types": None, "use_sliding_window": True}, "no sliding window"),
        ({"layer_types": ["sliding_attention"] * 2}, "layers of full_attention"),
        ({"layer_types": ["linear_attention"] * 2}, "layers of full_attention"),
        ({"model_type": "qwen3_moe"}, "'qwen3_moe' is not supported"),
        ({"architectures": ["DFlashDraftModel"]}, "is a drafter"),
    ],
)
def test_what_only_looks_like_dense_qwen3_is_refused(tmp_path, changes, cause):
    edit_config(write_qwen3(tmp_path), **changes)
    with refused(cause):
        text_config(open_checkpoint(str(tmp_path)).configs["text"])
