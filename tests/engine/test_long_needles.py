"""Recall over a long prompt, with every product of the prefill in 8 bits."""

import pytest

from tests.capy_tiny import text_cases
from tests.driver import generate, on_gpu, setups, start

TURN_HEADER_TOKENS, PARAGRAPH_END = 3, 347


def parts(name):
    """The tokens of a needle case's header, its stories and its question."""
    ids = text_cases()[name]["prompt_ids"]
    question = len(ids) - ids[::-1].index(PARAGRAPH_END)
    return ids[:TURN_HEADER_TOKENS], ids[TURN_HEADER_TOKENS:question], ids[question:]


@setups("cpu-tp1", "gpu-tp1")
@pytest.mark.parametrize("kv_dtype", ["int8", "rk8v4"])
def test_needles_are_found_after_16000_tokens(capy_tiny, kv_dtype, setup):
    # The CPU has time for only a short prompt.
    names, length = (
        (["needle_4k", "needle_8k"], 16000) if on_gpu(setup) else (["needle_1k_think"], 0)
    )
    stories = [token for name in names for token in parts(name)[1]]
    while len(stories) < length:
        stories += parts("needle_1k_think")[1]
    settings = {"kv_dtype": kv_dtype, "prefill_precision": "int8", "max_context": 17408}
    with start(capy_tiny / "model", **settings, **setup) as core:
        for name in names:
            header, _, question = parts(name)
            answer = text_cases()[name]["greedy_ids"]
            assert generate(core, header + stories + question, len(answer)).tokens == answer
