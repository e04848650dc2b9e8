"""Tokens and logits against those that `transformers` gave."""

import json

import pytest
import torch
from safetensors.torch import load_file

from tests import tiny_models
from tests.capy_tiny import drafted_cases
from tests.driver import as_row, generate, on_gpu, setups, start, submit, transport_of

FILES = ("dense-groupwise", "dense-nvfp4", "dense-nvfp4-fp8")
CPU_TOLERANCE = 1e-3
GPU_TOLERANCE = 0.2
"""Largest error in log-probabilities whose standard deviation is near 2.6."""


@setups()
def test_capy_tiny(capy_tiny, setup):
    # Two ranks on a CPU leave out the 8k prompt, which shows no more than the 4k one.
    cases = drafted_cases(5000 if "tp" in setup and not on_gpu(setup) else 10_000).values()
    limits = {"max_context": 8448, "kv_capacity": 16384, "max_pending_requests": 64}
    with start(capy_tiny / "model", max_concurrency=8, **limits, **setup) as core:
        replies = [submit(core, case["prompt_ids"], len(case["greedy_ids"])) for case in cases]
        for case, reply in zip(cases, replies, strict=True):
            assert reply.wait().tokens == case["greedy_ids"], case["name"]
        if "tp" in setup and on_gpu(setup):
            assert core.transport == transport_of(setup)


@setups()
@pytest.mark.parametrize(
    "name", [*FILES, pytest.param("moe-groupwise", marks=pytest.mark.emulated)]
)
def test_ninfer_files(third_party, name, setup):
    expected = json.loads((third_party / f"ninfer/{name}.expected.json").read_text())
    assert expected["cases"]
    logits = load_file(third_party / f"ninfer/{name}.expected.safetensors")
    count, worst = expected["token_count"], 0.0
    with start(third_party / f"ninfer/{name}.ninfer", max_concurrency=4, **setup) as core:
        assert core.token_count == count
        replies = [
            submit(core, case["prompt_ids"], len(case["greedy_ids"]), top_logprobs=count)
            for case in expected["cases"]
        ]
        for case, reply in zip(expected["cases"], replies, strict=True):
            assert reply.wait().tokens == case["greedy_ids"]
            for which, step in (("prompt", 0), ("final", -1)):
                want = logits[f"{case['name']}.{which}_logits"][:count].log_softmax(0)
                worst = max(worst, float((as_row(reply.logprobs[step]) - want).abs().max()))
    print(f"largest log-probability error {worst:.2g}")
    assert worst < (GPU_TOLERANCE if on_gpu(setup) else CPU_TOLERANCE)


def transformers_greedy(folder, prompt, count):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokens = list(prompt)
    with torch.no_grad():
        for _ in range(count):
            tokens.append(int(model(torch.tensor([tokens])).logits[0, -1].argmax()))
    return tokens[len(prompt) :]


def test_smollm2(smollm2):
    from transformers import AutoTokenizer

    chat = [{"role": "user", "content": "What is the capital of France?"}]
    tokenizer = AutoTokenizer.from_pretrained(smollm2)
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    expected = transformers_greedy(smollm2, prompt, 24)
    assert "Paris" in tokenizer.decode(expected)
    for settings in ({}, {"tp": 2}, {"tp": 2, "tp_split": (1, 3)}):
        with start(smollm2, device="cpu", **settings) as core:
            assert generate(core, prompt, 24).tokens == expected


@setups("cpu-tp1", "cpu-tp2", "gpu-tp1", "gpu-mailbox")
@pytest.mark.parametrize("kind", ["qwen", "tied", "llama", "experts"])
def test_generated_models(tmp_path, kind, setup):
    from transformers import AutoModelForCausalLM

    if kind == "llama":
        folder = tiny_models.write_llama(tmp_path)
    else:
        folder = tiny_models.write_qwen(
            tmp_path, tied=kind == "tied", experts=7 * (kind == "experts")
        )
    prompt = torch.randint(200, (300,), generator=torch.Generator().manual_seed(0)).tolist()
    with start(folder, prefill_chunk=256, **setup) as core:
        reply = generate(core, prompt, 8, top_logprobs=core.token_count)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        logits = model(torch.tensor([prompt + reply.tokens[:-1]])).logits[0, -8:]
    want = logits[:, : core.token_count].log_softmax(1)
    got = torch.stack([as_row(logprobs) for logprobs in reply.logprobs])
    errors = (got - want).square().mean(1).sqrt() / want.std()
    print("errors by position:", errors)
    if kind == "experts" and on_gpu(setup):
        # BF16 tips a random router now and then: `transformers` in BF16 is off by 0.13 here.
        assert errors.median() < 0.03 and errors.max() < 0.15
    else:
        assert errors.square().mean().sqrt() < (0.04 if on_gpu(setup) else 1e-4)
    assert reply.tokens == got.argmax(1).tolist()
