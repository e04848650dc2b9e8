"""Files of every format version still open. An archive is never recorded again."""

import shutil
import tarfile
from pathlib import Path

import pytest

from capyflash.engine.cache import disk, slot_file
from tests.driver import as_row, generate
from tests.promises.stored import LAYOUTS, PROMPT, start_in, write_model

EMULATED = [pytest.mark.gpu, pytest.mark.emulated]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module", params=range(1, max(disk.VERSION, slot_file.VERSION) + 1))
def stored(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    with tarfile.open(Path(__file__).with_name(f"stored-v{request.param}.tar.xz")) as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.mark.parametrize(
    "layout", [pytest.param(name, marks=EMULATED * name.startswith("gpu")) for name in LAYOUTS]
)
def test_a_stored_chat_continues_as_a_fresh_one(model, stored, tmp_path, layout):
    def answer(cached):
        reply = generate(core, PROMPT, 1, top_logprobs=core.token_count)
        assert reply.outcome.cached_tokens == cached
        core.erase_slot(reply.outcome.id_slot)
        return as_row(reply.logprobs[0])

    folder = shutil.copytree(stored / layout, tmp_path / layout)
    with start_in(folder, model, layout) as core:
        from_disk = answer(cached=len(PROMPT) - 1)
        fresh = answer(cached=0)
        core.restore_slot(0, folder / "chat")
        from_slot = answer(cached=len(PROMPT) - 1)
    assert from_disk.equal(from_slot)
    assert (from_slot - fresh).abs().max() < (0.3 if layout.startswith("gpu") else 0.01)
