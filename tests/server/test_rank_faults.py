"""Servers whose ranks are killed, frozen or paused. `bench/faults.py` times the same trials."""

import os
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

import pytest

from bench.faults import ENDLESS, FAULTS, FLAGS, PHASES, trial
from bench.server import events
from tests.driver import generate, start
from tests.server.harness import real_server, running_first, wait_for

COMPLETIONS = "/v1/completions"
STALL_SECONDS = 2
IMPATIENT = ("--stall-timeout-seconds", STALL_SECONDS)
TRIALS = list(product([fault for fault in FAULTS if "rank" in fault], PHASES))


@pytest.fixture(scope="module")
def aftermaths(long_model, request):
    """Trials mostly wait, so three run at a time: engines must not get in each other's way."""
    chosen = {
        tuple(item.callspec.params.values())
        for item in request.session.items
        if "aftermaths" in item.fixturenames
    }
    with ThreadPoolExecutor(3) as pool:
        yield {
            case: pool.submit(trial, long_model, *case, "--device", "cpu", *IMPATIENT)
            for case in TRIALS
            if case in chosen
        }
        pool.shutdown(cancel_futures=True)


@pytest.fixture(scope="module")
def steady(long_model, tmp_path_factory):
    with real_server(long_model, tmp_path_factory.mktemp("steady"), *FLAGS, *IMPATIENT) as server:
        yield server


def pieces(stream):
    return (choice["text"] for event in events(stream) for choice in event["choices"])


def right_text(server, length):
    text = ""
    with server.real.ask(COMPLETIONS, ENDLESS) as stream:
        for piece in pieces(stream):
            if len(text := text + piece) >= length:
                break
    return text[:length]


@pytest.mark.parametrize(("fault", "phase"), TRIALS)
def test_a_lost_rank_ends_the_server_and_leaves_nothing(aftermaths, steady, fault, phase):
    after = aftermaths[fault, phase].result()
    assert after.files == []
    if phase == "decode":
        assert after.text and after.text == right_text(steady, len(after.text))
    if fault == "kill rank 0":
        assert after.exit_code == -signal.SIGKILL
        return
    assert after.exit_code == 2, after.log
    assert re.search(f"ERROR .*{fault[-6:]}", after.log) and "Traceback" not in after.log
    if phase in ("prefill", "decode"):
        assert after.error["code"] == "service_unavailable"


def test_a_pause_of_every_process_is_no_stall(steady):
    with steady.real.ask(COMPLETIONS, ENDLESS | {"max_tokens": 64}) as stream:
        parts = pieces(stream)
        text = next(filter(None, parts))
        os.killpg(steady.process.pid, signal.SIGSTOP)
        time.sleep(1.5 * STALL_SECONDS)
        os.killpg(steady.process.pid, signal.SIGCONT)
        text += "".join(parts)
    whole = steady.post(COMPLETIONS, **ENDLESS | {"max_tokens": 64, "stream": False})
    assert text == whole.json()["choices"][0]["text"]


def test_idle_ranks_use_next_to_no_processor(steady):
    def seconds_used():
        stats = (Path(f"/proc/{pid}/stat").read_text() for pid in steady.real.processes())
        ticks = (int(field) for stat in stats for field in stat.rpartition(")")[2].split()[11:13])
        return sum(ticks) / os.sysconf("SC_CLK_TCK")

    def rests_for_a_second():
        before = seconds_used()
        time.sleep(1)
        return seconds_used() - before < 0.1

    steady.wait_for_load(0, 0)
    assert wait_for(rests_for_a_second)


def test_a_frozen_rank_does_not_outlive_a_killed_server(steady):
    """It uses the server up, so it is the last to have it."""
    os.kill(steady.real.rank(1), signal.SIGSTOP)
    steady.process.kill()
    assert wait_for(lambda: not steady.real.processes())


def test_a_kill_in_the_middle_of_a_disk_write_spoils_no_restart(byte_model, tmp_path):
    die_at_the_third_page = """
        import itertools, os, signal, sys
        pages = itertools.count(1)
        def hook(event, arguments):
            if event == "os.rename" and ".page." in str(arguments[1]) and next(pages) == 3:
                os.killpg(0, signal.SIGKILL)
        sys.addaudithook(hook)
    """
    cache, prompt = tmp_path / "cache", [7 * i % 256 for i in range(400)]
    flags = ("--disk-cache-dir", cache, "--disk-cache-gib", 1)
    env = running_first(die_at_the_third_page, tmp_path)
    with (
        real_server(byte_model, tmp_path, *flags, env=env) as server,
        server.open_request(COMPLETIONS, prompt=prompt, max_tokens=1),
    ):
        assert server.process.wait() == -signal.SIGKILL
    [folder] = cache.iterdir()
    assert list(folder.glob("*.draft"))

    settings = {"device": "cpu", "disk_cache_dir": str(cache), "disk_cache_gib": 1}
    with start(byte_model, **settings) as core:
        assert not list(folder.iterdir())
        cold = generate(core, prompt, 8)
    with start(byte_model, **settings) as core:
        warm = generate(core, prompt, 8)
    assert (cold.outcome.cached_tokens, warm.outcome.cached_tokens) == (0, 399)
    assert warm.tokens == cold.tokens and list(cache.iterdir()) == [folder]
