"""A warm answer equals the cold one, from every tier, on real ranks."""

import errno
import logging
import random
import shutil
import struct
import threading
import zlib

import msgspec
import pytest
from safetensors.torch import load_file, save_file

from capyflash.errors import RequestError
from tests import tiny_models
from tests.capy_tiny import text_cases
from tests.driver import as_row, generate, on_gpu, setups, start

TIERS = {
    "device": {"device_state_slots": 8, "host_state_slots": 0, "host_kv_mib": 0},
    "host": {"device_state_slots": 0, "host_state_slots": 8, "host_kv_mib": 64},
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_models.write_qwen(tmp_path_factory.mktemp("qwen"))


def words(seed, length):
    return random.Random(seed).choices(range(200), k=length)


def first_logprobs(core, prompt):
    reply = generate(core, prompt, 1, top_logprobs=core.token_count)
    return reply.outcome.cached_tokens, as_row(reply.logprobs[0])


@setups("cpu-tp2", "gpu-tp1", "gpu-mailbox")
@pytest.mark.parametrize("spec", ["off", "mtp", "dflash2"])
def test_a_chat_continues_from_each_tier(capy_tiny, tmp_path, spec, setup):
    cases = text_cases()
    call, result = cases["tool_shell_digits"], cases["tool_weather_result_think"]
    prompt, expected = result["prompt_ids"], result["greedy_ids"]
    settings = {"max_context": 448, "spec": spec, **setup}
    if spec == "dflash2":
        settings["drafter"] = str(capy_tiny / spec)

    def continue_reply(core, cached):
        outcome = generate(core, prompt + expected[:20], len(expected) - 20).outcome
        assert (outcome.cached_tokens, outcome.token_ids) == (cached, expected[20:])
        return outcome.rounds

    with start(capy_tiny / "model", prefix_reuse=False, **settings) as core:
        cold_rounds = continue_reply(core, cached=0)
    disk = {"disk_cache_dir": str(tmp_path), "disk_cache_gib": 1}
    for tier in (TIERS["device"], TIERS["host"] | disk):
        with start(capy_tiny / "model", **tier, **settings) as core:
            assert generate(core, prompt, 19).tokens == expected[:19]
            if tier["host_kv_mib"]:  # push the pages off the device
                assert generate(core, call["prompt_ids"], 3).tokens == call["greedy_ids"][:3]
            # Equal rounds show that the drafter's memory came back too.
            assert continue_reply(core, cached=len(prompt) + 18) == cold_rounds
    with start(capy_tiny / "model", **disk, **settings) as core:
        assert continue_reply(core, cached=len(prompt) + 18) == cold_rounds


def test_damaged_disk_files_are_never_used_and_writes_are_incremental(model, tmp_path, caplog):
    settings = {"device": "cpu", "disk_cache_dir": str(tmp_path), "disk_cache_gib": 1}
    prompt = words(0, 200)
    with start(model, **settings) as core:
        _, cold = first_logprobs(core, prompt)
    (folder,) = tmp_path.iterdir()
    pages = {path: path.stat().st_ino for path in folder.glob("*.page.0")}
    assert len(pages) == 3 and not any(
        p.stat().st_mode & 0o077 for p in (folder, *folder.iterdir())
    )

    def flip(path):
        data = bytearray(path.read_bytes())
        data[len(data) // 2] ^= 1
        path.write_bytes(data)

    damages = [
        ("*.page.0", flip),
        ("*.state.0", lambda path: path.write_bytes(path.read_bytes()[:-1])),
        ("*.last.0", lambda path: shutil.copy(next(iter(pages)), path)),
        ("*.json", lambda path: path.write_text("{")),
        ("*.page.0", lambda path: path.unlink()),
    ]
    for pattern, damage in damages:
        damage(next(folder.glob(pattern)))
        caplog.clear()
        with caplog.at_level(logging.WARNING), start(model, **settings) as core:
            cached, warm = first_logprobs(core, prompt)
        assert cached == 0 and warm.equal(cold) and "disk cache" in caplog.text

    pages = {path: path.stat().st_ino for path in folder.glob("*.page.0")}
    with start(model, **settings) as core:
        assert first_logprobs(core, prompt + words(1, 100))[0] == 199
    assert all(path.stat().st_ino == inode for path, inode in pages.items())
    assert len(list(folder.glob("*.page.0"))) == 4


def test_the_disk_cache_keeps_to_its_size(model, tmp_path):
    def size():
        return sum(path.stat().st_size for path in tmp_path.glob("*/*.0"))

    settings = {"device": "cpu", "disk_cache_dir": str(tmp_path)}
    with start(model, disk_cache_gib=1, **settings) as core:
        generate(core, words(0, 100), 1)
    one = size()
    for seed, cached in ((1, 0), (2, 0), (1, 99), (0, 0), (1, 99)):
        with start(model, disk_cache_gib=2.5 * one / 2**30, **settings) as core:
            assert first_logprobs(core, words(seed, 100))[0] == cached
        assert size() == 2 * one
    with start(model, disk_cache_gib=2.5 * one / 2**30, kv_dtype="int8", **settings) as core:
        generate(core, words(0, 100), 1)
    assert size() == one  # the cache of other settings has given way


def test_a_disk_that_was_full_spoils_no_later_entry(model, tmp_path, monkeypatch, caplog):
    def full(*arguments):
        failed.set()
        raise OSError(errno.ENOSPC, "No space left on device")

    settings = {"device": "cpu", "disk_cache_dir": str(tmp_path), "disk_cache_gib": 1}
    failed, prompt = threading.Event(), words(0, 300)
    with start(model, **settings) as core:
        with monkeypatch.context() as patch:
            patch.setattr("capyflash.storage.records.write_atomically", full)
            generate(core, prompt[:200], 1)
            assert failed.wait(30)
        generate(core, prompt, 1)
    assert "No space left" in caplog.text
    with start(model, **settings) as core:
        outcome = generate(core, prompt, 1).outcome
        assert outcome.cached_tokens == 299
        core.erase_slot(outcome.id_slot)
        assert first_logprobs(core, prompt)[0] == 0


@setups("cpu-tp1", "cpu-tp2", "gpu-tp1")
def test_a_slot_file_outlives_the_engine(model, tmp_path, setup):
    settings = {"slot_save_path": str(tmp_path), "spec": "mtp", **setup}
    prompt, file = words(0, 150), tmp_path / "chat"
    with start(model, **settings) as core:
        outcome = generate(core, prompt, 30).outcome
        with pytest.raises(RequestError, match="another chat"):
            core.save_slot(outcome.id_slot, file, if_digest="0" * 16)
        saved = core.save_slot(outcome.id_slot, file, outcome.session_digest)
        assert (saved.tokens, saved.bytes) == (179, file.stat().st_size)
        follow_up = prompt + outcome.token_ids + words(1, 9)
        _, before = first_logprobs(core, follow_up)
        assert core.erase_slot(outcome.id_slot) and not any(s.retained for s in core.slots())
        cached, cold = first_logprobs(core, follow_up)
        assert cached == 0 and (cold - before).abs().max() < (0.3 if on_gpu(setup) else 1e-3)
    with start(model, **settings) as core:
        assert core.restore_slot(3, file).session_digest == outcome.session_digest
        cached, after = first_logprobs(core, follow_up)
        assert cached == 179 and after.equal(before)


def test_a_slot_file_has_the_documented_layout(model, tmp_path):
    prompt, file = words(0, 150), tmp_path / "chat"
    with start(model, device="cpu", slot_save_path=str(tmp_path)) as core:
        core.save_slot(generate(core, prompt, 1).outcome.id_slot, file)
    with file.open("rb") as stored:
        magic, version, size, checksum = struct.unpack("<8sIII", stored.read(20))
        encoded = stored.read(size)
        assert (magic, version, checksum) == (b"CAPYSLOT", 1, zlib.crc32(encoded))
        index = msgspec.msgpack.decode(encoded)
        assert index["key"] == struct.pack("<149I", *prompt[:149])
        assert (index["snapshots"], index["pages"]) == ([[149, 1, [0, 1, 2]]], 3)
        for _ in range(1 + 3):
            rank, checksum, size = struct.unpack("<16xB3xIQ", stored.read(32))
            assert (rank, checksum) == (0, zlib.crc32(stored.read(size)))
        assert not stored.read()


def test_bad_slot_files_are_refused(model, tmp_path):
    slots = {"device_state_slots": 1, "host_state_slots": 0}
    settings = {"device": "cpu", "slot_save_path": str(tmp_path), **slots}
    prompt, file, bad = words(0, 150), tmp_path / "chat", tmp_path / "bad"
    with start(model, **settings) as core:
        slot = generate(core, prompt, 1).outcome.id_slot
        core.save_slot(slot, file)
        with pytest.raises(RequestError, match="cannot write"):
            core.save_slot(slot, tmp_path / "absent" / "chat")
        core.erase_slot(slot)
        generate(core, words(1, 99), 1)
        data, rng = file.read_bytes(), random.Random(0)
        flips = [*range(24), *(rng.randrange(size) for size in (900, len(data)) * 20)]
        mutants = [data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :] for at in flips]
        for mutant in (b"", data[:15], data[:-1], data + b"x", *mutants):
            bad.write_bytes(mutant)
            with pytest.raises(RequestError) as refusal:
                core.restore_slot(0, bad)
            assert refusal.value.code == "slot_restore_failed"
        assert first_logprobs(core, words(1, 99))[0] == 98, "a refusal must cost nothing"
        assert first_logprobs(core, prompt)[0] == 0 and core.load().kv_usage == 0

    other = shutil.copytree(model, tmp_path / "other")
    weights = load_file(other / "model.safetensors")
    next(
        value
        for name, value in weights.items()
        if name.endswith("down_proj.weight") and "mtp" not in name
    )[7, 7] *= -1
    save_file(weights, other / "model.safetensors")
    for folder, changes in ((other, {}), (model, {"kv_dtype": "int8"})):
        with (
            start(folder, **settings, **changes) as core,
            pytest.raises(RequestError, match="other weights"),
        ):
            core.restore_slot(0, file)
