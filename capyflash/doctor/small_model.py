"""A small Qwen3.5 with made-up NVFP4 weights, which are the same on every device and split."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from capyflash.engine.core import Core
from capyflash.engine.request import Outcome, Request
from capyflash.errors import CapyflashError
from capyflash.runtime.sampling import Logprobs, Sampling
from capyflash.runtime.settings import Settings

VOCABULARY = 512
NEW_TOKENS = 8
_PROMPT = [index**2 % 509 for index in range(600)]
"""Long enough that each half of its prefill crosses the mailbox in bulk."""
_CONFIG = {
    "model_type": "qwen3_5_text",
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 1024,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "rms_norm_eps": 1e-6,
    "rope_parameters": {"rope_theta": 1e7, "partial_rotary_factor": 0.25},
    "tie_word_embeddings": False,
}


@contextmanager
def small_engine(**settings: Any) -> Iterator[Core]:
    with tempfile.TemporaryDirectory(prefix="capyflash-") as folder:
        Path(folder, "config.json").write_text(json.dumps(_CONFIG))
        settings = {"max_context": 1024, "prefix_reuse": False, **settings}
        exact = Settings(model=folder, random_weights="nvfp4", prefill_precision="bf16", **settings)
        with Core(exact) as core:
            yield core


class Reply:
    """The engine's answer to the one prompt."""

    def __init__(self, core: Core, sampling: Sampling, with_logprobs: bool) -> None:
        self.tokens: list[int] = []
        self.logprobs: list[list[float]] = []
        """For each token, the whole vocabulary's, by id."""
        self._end: SimpleQueue[Outcome | CapyflashError] = SimpleQueue()
        top = VOCABULARY if with_logprobs else None
        core.submit(Request(_PROMPT, self, sampling, NEW_TOKENS, top_logprobs=top))
        if isinstance(end := self._end.get(), CapyflashError):
            raise end

    def prefilled(self, done: int, cached: int) -> None:
        pass

    def token(self, token: int, logprobs: Logprobs | None) -> bool:
        self.tokens.append(token)
        if logprobs:
            self.logprobs.append([value for _, value in sorted(logprobs.top)])
        return False

    def finished(self, result: Outcome | CapyflashError) -> None:
        self._end.put(result)

    failed = finished
