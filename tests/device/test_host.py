"""Machines unlike ours: other cards, containers, WSL2, and Pythons built on an old libc."""

import os
import platform
from pathlib import Path

import pytest

from capyflash.device.extension import kernels
from capyflash.device.host_memory import free_host_bytes, shared_file
from capyflash.device.targets import code_for
from tests import tiny_models
from tests.driver import generate, start

GIB = 1 << 30
EVERY_CARD = "80-real 86-real 89-real 90 120a-real"


@pytest.mark.parametrize(
    ("targets", "capability", "code"),
    [
        *((EVERY_CARD, card, "binary") for card in ((8, 0), (8, 6), (8, 7), (9, 0), (12, 0))),
        *((EVERY_CARD, card, "ptx") for card in ((10, 0), (12, 1), (13, 0))),
        (EVERY_CARD, (7, 5), None),
        ("86-virtual", (9, 0), "ptx"),
        ("86-virtual", (8, 0), None),
        ("86-real", (9, 0), None),
        ("120a", (12, 1), None),
        ("120f-real", (12, 1), "binary"),
    ],
)
def test_the_code_that_a_card_runs(targets, capability, code):
    assert code_for(capability, targets) == code


@pytest.mark.parametrize(
    ("files", "free"),
    [
        ({}, 60),
        ({"a/b/memory.max": "max", "a/b/memory.current": GIB}, 60),
        (
            {
                "a/b/memory.max": 8 * GIB,
                "a/b/memory.current": 5 * GIB,
                "a/b/memory.stat": f"anon 1\ninactive_file {GIB}",
            },
            4,
        ),
        ({"memory.max": 8 * GIB, "memory.current": 2 * GIB, "memory.stat": ""}, 6),
        (
            {
                "memory/memory.limit_in_bytes": 3 * GIB,
                "memory/memory.usage_in_bytes": GIB,
                "memory/memory.stat": "",
            },
            2,
        ),
    ],
)
def test_a_containers_limit_bounds_the_free_memory(tmp_path, files, free):
    texts = {f"sys/fs/cgroup/{name}": value for name, value in files.items()}
    texts["proc/meminfo"] = f"MemTotal: 1 kB\nMemAvailable: {60 << 20} kB"
    texts["proc/self/cgroup"] = "4:memory:/docker/1\n0::/a/b"
    for name, text in texts.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n" if text else "")
    assert free_host_bytes(tmp_path) == free * GIB


def test_the_mailboxs_file_needs_no_help_from_python(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    with shared_file() as path:
        Path(path).write_bytes(b"sums")
        assert Path(path).read_bytes() == b"sums"


@pytest.mark.gpu
@pytest.mark.emulated
@pytest.mark.parametrize("release", ["6.6.87.2-microsoft-standard-WSL2", "6.8.0-generic"])
def test_a_host_cache_that_cannot_be_pinned_is_pageable(tmp_path, monkeypatch, caplog, release):
    allocate, refused = kernels().allocate_pinned, []

    def scarce(size):
        if size > 1 << 20 or refused:  # One failure spoils all later pins.
            refused.append(size)
            raise RuntimeError("CUDA: out of memory")
        return allocate(size)

    monkeypatch.setattr(kernels(), "allocate_pinned", scarce)
    monkeypatch.setattr(platform, "release", lambda: release)
    caplog.set_level("INFO", "capyflash")
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    model, prompt = tiny_models.write_qwen(tmp_path, **layers), [*range(40)]
    with start(model, device=0, max_context=256, device_state_slots=0, host_kv_mib=2) as core:
        cold, warm = (generate(core, prompt, 2) for _ in range(2))
    assert warm.outcome.cached_tokens and warm.tokens == cold.tokens
    assert "pageable memory" in caplog.text and bool(refused) == ("WSL" not in release)
