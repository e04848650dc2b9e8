"""The disk cache and slot files beside running replies. A slow disk is one that a test holds."""

import os
import random
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from bench.server import wait_for
from capyflash.engine.cache import slot_file
from capyflash.engine.cache.disk_folder import DiskFolder
from capyflash.engine.cache.disk_index import DiskIndex, Entry, parts_of
from capyflash.engine.cache.snapshot import Kind, as_key
from capyflash.errors import EngineError
from capyflash.runtime.sampling import Sampling
from tests import tiny_models
from tests.driver import as_row, generate, start, submit

ONE_SNAPSHOT = {"device_state_slots": 1, "host_state_slots": 0, "host_kv_mib": 0}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_models.write_qwen(tmp_path_factory.mktemp("qwen"))


@pytest.fixture
def core(model, tmp_path):
    """Memory holds one snapshot, so a second prompt evicts the first."""
    files = {"disk_cache_dir": str(tmp_path / "cache"), "slot_save_path": str(tmp_path)}
    limits = {"max_concurrency": 2, "max_context": 4096, "kv_capacity": 8192, "disk_cache_gib": 1}
    with start(model, device="cpu", **ONE_SNAPSHOT, **files, **limits) as core:
        yield core


def words(seed, length=200):
    return random.Random(seed).choices(range(200), k=length)


def ask(core, prompt):
    reply = generate(
        core, prompt, 1, sampling=Sampling(repeatable=True), top_logprobs=core.token_count
    )
    return reply.outcome, as_row(reply.logprobs[0])


def entries(folder):
    return list(folder.glob("cache/*/*.json"))


@contextmanager
def held(monkeypatch, name):
    """Calls of the function block until the end. Yields an event that the first one sets."""
    reached, released = threading.Event(), threading.Event()
    owner, attribute = name
    real = getattr(owner, attribute)

    def slow(*args):
        reached.set()
        released.wait()
        return real(*args)

    with monkeypatch.context() as patch:
        patch.setattr(owner, attribute, slow)
        try:
            yield reached
        finally:
            released.set()


def assert_streams(reply):
    before = len(reply.tokens)
    wait_for(lambda: len(reply.tokens) >= before + 3)


def test_a_busy_engine_writes_and_reads_its_cache_and_never_waits_for_the_disk(
    core, tmp_path, monkeypatch
):
    endless = submit(core, [1], None)
    monkeypatch.setattr(os, "listdir", None)  # Listing would cost more as the cache grows.
    with held(monkeypatch, (os, "replace")) as writing:
        _, cold = ask(core, words(0, 700))  # More records than the writer's queue holds
        assert writing.wait(60)
        assert_streams(endless)
    monkeypatch.undo()
    wait_for(lambda: entries(tmp_path))
    core.erase_slot(ask(core, words(1, 900))[0].id_slot)

    with held(monkeypatch, (DiskFolder, "read_ahead")) as reading:
        warm = submit(
            core,
            words(0, 700),
            1,
            sampling=Sampling(repeatable=True),
            top_logprobs=core.token_count,
        )
        assert reading.wait(60)
        assert_streams(endless)
    assert warm.wait().outcome.cached_tokens == 699 and as_row(warm.logprobs[0]).equal(cold)
    assert not endless.ended.is_set()


def test_saving_and_restoring_a_slot_hold_up_no_reply(core, tmp_path, monkeypatch):
    outcome, _ = ask(core, words(0))
    endless, slot, file = submit(core, [1], None), outcome.id_slot, tmp_path / "chat"
    with ThreadPoolExecutor(1) as pool:
        for action, slow_call in (
            (core.save_slot, (os, "fsync")),
            (core.restore_slot, (slot_file, "read_record")),
        ):
            with held(monkeypatch, slow_call) as reached:
                transfer = pool.submit(action, slot, file)
                assert reached.wait(60)
                assert_streams(endless)
            assert transfer.result().session_digest == outcome.session_digest

        with held(monkeypatch, (slot_file, "read_record")) as reached:
            transfer = pool.submit(core.restore_slot, slot, file)
            assert reached.wait(60)
            core.close(disk_seconds=0)
            with pytest.raises(EngineError, match="closed"):
                transfer.result()


def test_a_chat_that_is_evicted_during_its_save_is_saved_whole(core, tmp_path):
    outcome, cold = ask(core, words(0))
    save = core._allocator.chats.save(outcome.id_slot, tmp_path / "chat", None)
    core._between_steps(lambda: next(save))
    ask(core, words(1, 400))
    assert not core.slots()[outcome.id_slot].retained
    core._run_job(save)
    core.restore_slot(0, tmp_path / "chat")
    outcome, warm = ask(core, words(0))
    assert outcome.cached_tokens == 199 and warm.equal(cold)


@pytest.mark.parametrize("doomed", ["cache", "cache/*", "cache/*/*", "cache/*/*.page.0"])
def test_what_is_deleted_while_it_runs_is_written_again(core, tmp_path, doomed):
    def files():
        return sorted(tmp_path.glob("cache/*/*"))

    ask(core, words(0))
    wait_for(lambda: entries(tmp_path))
    whole = files()
    for path in list(tmp_path.glob(doomed)):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    assert ask(core, words(0))[0].cached_tokens == 199
    core.close(disk_seconds=60)
    assert files() == whole and len(whole) == 6


def test_the_index_agrees_with_a_search_of_every_entry():
    rng, index, stored = random.Random(0), DiskIndex(state_bytes=100, page_bytes=1), {}
    stems = [words(0, 300), words(0, 64) + words(1, 236), words(0, 129) + words(2, 171)]
    lengths = [1, 63, 64, 65, 66, 128, 129, 130, 200, 257, 300]
    for _ in range(300):
        key = as_key(rng.choice(stems)[: rng.choice(lengths)])
        if key in stored and rng.random() < 0.6:
            index.remove(stored.pop(key).name)
        else:
            stored[key] = Entry(len(key) // 4, Kind.PROMPT, parts_of(key))
            index.add(stored[key])
        query = as_key(rng.choice(stems)[: rng.choice(lengths)])
        expected = sorted(filter(query.startswith, stored), key=len, reverse=True)
        assert index.prefixes(query) == [stored[prefix] for prefix in expected]
        parts = {part for entry in stored.values() for part in entry.parts}
        assert index.bytes == len(parts) + 99 * len(stored)
