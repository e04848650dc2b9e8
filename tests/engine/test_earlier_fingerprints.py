"""What 0.1 stored still loads where the same command line now prefills in int8."""

import tarfile
from pathlib import Path

import pytest
import torch

from capyflash.device import devices
from capyflash.errors import RequestError
from tests.driver import generate, start
from tests.promises import stored


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return stored.write_model(tmp_path_factory.mktemp("model"))


def start_in(folder, model, **settings):
    stores = {"slot_save_path": str(folder), "disk_cache_dir": str(folder), "disk_cache_gib": 1}
    return start(model, max_context=256, **stores, **settings)


def assert_both_load(core, folder):
    def cached():
        outcome = generate(core, stored.PROMPT, 1).outcome
        core.erase_slot(outcome.id_slot)
        return outcome.cached_tokens

    assert cached() == len(stored.PROMPT) - 1
    assert cached() == 0
    core.restore_slot(0, folder / "chat")
    assert cached() == len(stored.PROMPT) - 1


def test_the_releases_files_load_under_the_int8_that_a_profile_now_adds(model, tmp_path):
    with tarfile.open(Path(stored.__file__).with_name("stored-v1.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    folder = tmp_path / "cpu"
    with start_in(folder, model, device="cpu", prefill_precision="int8") as core:
        assert_both_load(core, folder)
        core.save_slot(generate(core, stored.PROMPT, 1).outcome.id_slot, folder / "in int8")
    refusal = pytest.raises(RequestError, match="other weights or settings")
    with start_in(folder, model, device="cpu") as core, refusal:
        core.restore_slot(0, folder / "in int8")


def test_files_load_where_auto_now_takes_int8(emulator, model, tmp_path, monkeypatch):
    def precisions(core):
        return {w.lossy and w.lossy.name for w in core._ranks.worker.assembly.model.expandable}

    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (12, 0))
    settings = {"device": 0, "quantize": "fp8", "prefill_precision": "auto", "prefill_chunk": 128}
    with monkeypatch.context() as as_in_the_release:
        as_in_the_release.setitem(devices._FIRST_CAPABILITY_WITH, "int8", (99, 0))
        with start_in(tmp_path, model, **settings) as core:
            assert precisions(core) == {"fp8"}
            core.save_slot(generate(core, stored.PROMPT, 1).outcome.id_slot, tmp_path / "chat")
    with start_in(tmp_path, model, **settings) as core:
        assert precisions(core) == {"int8"}
        assert_both_load(core, tmp_path)
