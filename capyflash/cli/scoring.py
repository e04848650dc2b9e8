"""How well an engine predicts a text, and how far its predictions lie from another engine's."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Self

import torch
from torch import Tensor

from capyflash.engine.core import Core
from capyflash.engine.request import Outcome, Request
from capyflash.errors import CapyflashError, SettingsError
from capyflash.runtime.sampling import Logprobs

Hear = Callable[[Tensor, Tensor], None]
"""Hears `(logits [rows, tokens], the token that followed each row)`, in the order of the text."""


def windows(length: int, window: int, stride: int) -> Iterator[tuple[range, range]]:
    """The tokens of each window, and those that it scores: each once, except the very first."""
    step, first, scored = min(stride, window - 1), 0, 1
    while scored < length:
        stop = min(first + window, length)
        yield range(first, stop), range(scored, stop)
        first, scored = first + step, stop


def predict(core: Core, tokens: list[int], window: int, stride: int, hear: Hear) -> None:
    """`window` is at most the engine's context. `hear` runs on the engine's thread."""
    for seen, scored in windows(len(tokens), window, stride):
        _predict_window(core, tokens[seen.start : seen.stop], scored.start - seen.start, hear)


def _predict_window(core: Core, tokens: list[int], first_scored: int, hear: Hear) -> None:
    def hear_new(position: int, logits: Tensor) -> None:
        first = max(position + 1, first_scored)
        if targets := tokens[first : position + 1 + len(logits)]:
            hear(logits[-len(targets) :], torch.tensor(targets, device=logits.device))

    waiter = _Waiter()
    core.submit(Request(tokens[:-1], waiter, max_new=0, prompt_logits=hear_new))
    if isinstance(result := waiter.result.get(), CapyflashError):
        raise result


class _Waiter:
    def __init__(self) -> None:
        self.result: SimpleQueue[Outcome | CapyflashError] = SimpleQueue()

    def prefilled(self, done: int, cached: int) -> None:
        pass

    def token(self, token: int, logprobs: Logprobs | None) -> bool:
        return False

    def finished(self, result: Outcome | CapyflashError) -> None:
        self.result.put(result)

    failed = finished


@dataclass
class Likelihood:
    tokens: int = 0
    nats: float = 0.0

    def add(self, logits: Tensor, targets: Tensor) -> None:
        self.tokens += len(targets)
        self.nats -= float(logits.log_softmax(1).gather(1, targets[:, None]).double().sum())

    @property
    def perplexity(self) -> float:
        return float(torch.tensor(self.nats / self.tokens, dtype=torch.float64).exp())


class Comparison:
    """Takes all of a reference's logits, then another engine's for the same text.

    The reference's logits are kept in a temporary file, so the two engines are never loaded
    together and little host memory is used.
    """

    def __init__(self, rows: int, token_count: int):
        # /var/tmp is on disk, whereas /tmp is often held in memory.
        folder = os.environ.get("TMPDIR") or "/var/tmp"
        needed = rows * token_count * torch.float16.itemsize
        try:
            free = shutil.disk_usage(folder).free
            self._spool = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        except OSError as error:
            raise _no_room(f"{folder}: {error.strerror}") from None
        if needed > free:
            self._spool.close()
            raise _no_room(f"they take {needed / 1e9:.1f} GB and {folder} has {free / 1e9:.1f}")
        self._rows = self._agreed = 0
        self._nats = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._spool.close()

    def keep(self, logits: Tensor) -> None:
        # Shifting the largest logit to zero gives the likeliest tokens float16's finest steps.
        halves = (logits - logits.amax(1, keepdim=True)).clamp_(min=-1e4).half()
        try:
            self._spool.write(halves.contiguous().cpu().numpy().data)
            self._spool.flush()
        except OSError as error:
            raise _no_room(str(error.strerror)) from None

    def compare(self, logits: Tensor) -> None:
        size = logits.numel() * torch.float16.itemsize
        self._spool.seek(self._rows * size // len(logits))
        kept = torch.frombuffer(bytearray(self._spool.read(size)), dtype=torch.float16)
        theirs = kept.view(logits.shape).to(logits.device).float().log_softmax(1)
        self._nats += float((theirs.exp() * (theirs - logits.log_softmax(1))).sum())
        self._agreed += int((theirs.argmax(1) == logits.argmax(1)).sum())
        self._rows += len(logits)

    @property
    def kl_divergence(self) -> float:
        """KL(reference || other) in nats a token. Rounding alone could take it below zero."""
        return max(self._nats / self._rows, 0.0)

    @property
    def top1_agreement(self) -> float:
        return self._agreed / self._rows


def _no_room(why: str) -> SettingsError:
    return SettingsError(
        f"cannot keep the logits of --against on disk ({why}); lower --max-tokens, or set TMPDIR"
    )
