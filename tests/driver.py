"""Runs token-level requests on a real engine."""

import threading

import pytest
import torch

from capyflash.engine.core import Core
from capyflash.engine.request import Request
from capyflash.executor.transports import grants_peer_access
from capyflash.runtime.settings import Settings

CPU_SETUPS = {"cpu-tp1": {"device": "cpu"}, "cpu-tp2": {"device": "cpu", "tp": 2}}
_PAIR = {"tp": 2, "devices": (0, 1 if torch.cuda.device_count() > 1 else 0)}
GPU_SETUPS = {
    "gpu-tp1": {"device": 0},
    "gpu-peer": _PAIR,
    "gpu-mailbox": {**_PAIR, "tp_peer_access": False},
    "gpu-nccl": {**_PAIR, "tp_mailbox": False},
}


def setups(*names, emulated=()):
    """Parametrises `setup` over the named placements, or over all. The emulator has no NCCL."""
    marks = {
        name: [pytest.mark.gpu] + [pytest.mark.emulated] * (name in emulated) for name in GPU_SETUPS
    }
    return pytest.mark.parametrize(
        "setup",
        [
            pytest.param(setup, id=name, marks=marks.get(name, ()))
            for name, setup in {**CPU_SETUPS, **GPU_SETUPS}.items()
            if name in names or not names
        ],
    )


def transport_of(setup):
    """What should join two GPU ranks."""
    if not setup.get("tp_mailbox", True):
        return "nccl"
    direct = setup.get("tp_peer_access", True) and grants_peer_access(*setup["devices"])
    return "peer-access" if direct else "mailbox"


def on_gpu(setup):
    return setup.get("device") != "cpu"


def start(model, **settings):
    return Core(
        Settings(model=str(model), **{"max_context": 1024, "prefill_precision": "bf16", **settings})
    )


class Recorder:
    def __init__(self, stop_after=None):
        self.tokens, self.logprobs = [], []
        self.outcome = self.error = None
        self.started, self.ended = threading.Event(), threading.Event()
        self._stop_after = stop_after

    def prefilled(self, done, cached):
        pass

    def token(self, token, logprobs):
        self.tokens.append(token)
        self.logprobs.append(logprobs)
        self.started.set()
        return len(self.tokens) == self._stop_after

    def finished(self, outcome):
        assert not self.ended.is_set()
        self.outcome = outcome
        self.ended.set()

    def failed(self, error):
        assert not self.ended.is_set()
        self.error = error
        self.ended.set()

    def wait(self):
        assert self.ended.wait(240)
        if self.error:
            raise self.error
        assert self.tokens == self.outcome.token_ids
        return self


def submit(core, prompt, max_new, stop_after=None, **fields):
    recorder = Recorder(stop_after)
    stops = stop_after is not None
    recorder.request = Request(prompt, recorder, max_new=max_new, listener_stops=stops, **fields)
    core.submit(recorder.request)
    return recorder


def generate(core, prompt, max_new, **fields):
    return submit(core, prompt, max_new, **fields).wait()


def record_branches(core):
    """For each later round, whether the path that it kept passed over any column."""
    settle, branches = core._scheduler._settle, []

    def recording_settle(sequence, *arguments):
        settle(sequence, *arguments)
        branches.append(bool(sequence.skipped))

    core._scheduler._settle = recording_settle
    return branches


def as_row(logprobs):
    """The log-probabilities of a request that asked for all of them, by token id."""
    return torch.tensor([value for _, value in sorted(logprobs.top)])
