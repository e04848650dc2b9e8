import logging
import os
import signal
from pathlib import Path

import pytest
import torch

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def pytest_addoption(parser):
    parser.addoption("--emulate", action="store_true", help="with no GPU, emulate every gpu test")


def pytest_configure():
    # A shell's background job ignores Ctrl-C, and so would every command that a test starts.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            wanted = config.getoption("emulate") or item.get_closest_marker("emulated")
            if wanted and "nccl" not in item.name:
                item.fixturenames = ["emulator", *item.fixturenames]  # its siblings share the list
            else:
                item.add_marker(pytest.mark.skip(reason="no CUDA device"))


@pytest.fixture(autouse=True)
def logging_restored(monkeypatch):
    """A command that runs in this process points the log at its own test's stderr."""
    log = logging.getLogger("capyflash")
    monkeypatch.setattr(log, "handlers", [*log.handlers])
    monkeypatch.setattr(log, "propagate", log.propagate)
    level = log.level
    yield
    log.setLevel(level)


@pytest.fixture
def emulator():
    from tests.emulator.device import emulated_gpu

    with emulated_gpu():
        yield


@pytest.fixture(scope="session")
def fixtures():
    """Reference models and outputs that are too large for the repository."""
    default = Path(__file__).parents[2] / "shared" / "fixtures"
    folder = Path(os.environ.get("CAPYFLASH_FIXTURES", default))
    if not folder.is_dir():
        pytest.skip(f"no reference fixtures at {folder}; set CAPYFLASH_FIXTURES")
    return folder


@pytest.fixture(scope="session")
def smollm2():
    """The folder of a small pretrained Llama."""
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(SMOLLM2, allow_patterns=["*.json", "*.safetensors"]))
    except OSError as error:
        pytest.skip(f"cannot download {SMOLLM2}: {error}")
