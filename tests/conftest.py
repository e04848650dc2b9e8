import gc
import logging
import os
import signal
from pathlib import Path

import pytest
import torch

from tests.capy_tiny import unpack

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def pytest_addoption(parser):
    parser.addoption("--emulate", action="store_true", help="with no GPU, emulate every gpu test")


def pytest_configure():
    # A shell's background job ignores Ctrl-C, and so would every command that a test starts.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            emulate = config.getoption("emulate") or item.get_closest_marker("emulated")
            if emulate and "nccl" not in item.name:
                item.fixturenames = ["emulator", *item.fixturenames]  # its siblings share the list
            else:
                item.add_marker(pytest.mark.skip(reason="no CUDA device"))


@pytest.fixture(scope="module", autouse=True)
def earlier_objects_frozen():
    """Every engine collects garbage, which takes long among all that the tests have imported."""
    gc.collect()
    gc.freeze()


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
def capy_tiny(tmp_path_factory):
    """A folder with the small trained model in `model`, and drafters in `dflash` and `dflash2`."""
    return unpack(tmp_path_factory.mktemp("capy-tiny"))


@pytest.fixture(scope="session")
def capy_ninfer(capy_tiny):
    """capy-tiny in groupwise integers, with MTP, vision, DFlash2 and a proposal head."""
    from capyflash.weights.ninfer.convert import Conversion
    from capyflash.weights.open import open_checkpoint
    from capyflash.weights.recipes import RECIPES

    path = capy_tiny / "capy-tiny.ninfer"
    checkpoint = open_checkpoint(str(capy_tiny / "model"), drafter=str(capy_tiny / "dflash2"))
    checkpoint.name = path.stem
    Conversion(checkpoint, RECIPES["groupwise-int"]).write(path, torch.device("cpu"))
    return path


@pytest.fixture(scope="session")
def third_party():
    """Files that other projects wrote, which the repository does not carry.

    A test skips only where there is no such folder at all. A file missing from it is a failure.
    """
    if named := os.environ.get("CAPYFLASH_FIXTURES"):
        return Path(named)
    shared = Path(__file__).parents[2] / "shared"
    if not shared.exists():
        pytest.skip("needs files that other projects wrote; set CAPYFLASH_FIXTURES")
    return shared / "fixtures"


@pytest.fixture(scope="session")
def smollm2():
    """The folder of a small pretrained Llama."""
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(SMOLLM2, allow_patterns=["*.json", "*.safetensors"]))
    except OSError as error:
        pytest.skip(f"cannot download {SMOLLM2}: {error}")
