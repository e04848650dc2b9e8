"""Named profiles and profile files, and how typed flags beat them."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import capyflash
from capyflash.cli.arguments import Arguments
from capyflash.cli.profile import apply_profile
from capyflash.flags import table
from capyflash.flags.parser import parse_flags
from capyflash.profiles.file import read_profile
from capyflash.profiles.keywords import read_settings
from capyflash.profiles.named import PROFILES
from tests.tiny_models import write_qwen

ROOT = Path(__file__).parents[2]
MANUAL = (ROOT / "docs/profiles.md").read_text()
FILE = """\
# Für den Rechner unter dem Tisch
version = 1
model-id = "modèle"
tp = 2
devices = [1, 0]
tp_split = "3,2"
kv-dtype = "int8"
temperature = 0.5
embedding-host = true
embedding-q4 = false
thinking = false
no-cuda-graph = true
stop = ["a,b", "\\n"]
prefill-cublas = true
"""
MEANING = (
    "--model-id modèle --tp 2 --devices 1,0 --tp-split 3,2 --kv-dtype int8 --temperature 0.5 "
    "--embedding-host --no-thinking --no-cuda-graph --stop a,b --stop '\n'"
)


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return write_qwen(tmp_path_factory.mktemp("qwen"))


def resolved(line):
    arguments = Arguments(shlex.split(line))
    apply_profile(arguments)
    return arguments


def test_the_manual_has_the_named_profiles_and_a_file_that_reads(tmp_path):
    assert dict(re.findall(r"^\| `(27b.*?)` \| `(.+?)`", MANUAL, re.M)) == PROFILES
    (path := tmp_path / "a.toml").write_text(re.search("```toml\n(.+?)```", MANUAL, re.S)[1])
    settings = resolved(f"--profile {path}").settings()
    assert (settings.devices, settings.model) == ((1, 0), "qwen3_8_27b_quasar_nvfp4.ninfer")
    assert resolved(f"other --profile {path}").settings().model == "other"


def test_27b_drafts_with_dflash2_where_there_is_one(capy_tiny, capy_ninfer):
    def drafting(model, more=""):
        chosen = resolved(f"{capy_tiny / model} --profile 27b {more}").settings()
        return chosen.spec, chosen.draft_tokens, chosen.lm_head_draft

    assert drafting("model") == drafting(capy_ninfer, "--spec mtp") == ("mtp", 3, False)
    assert drafting(capy_ninfer) == ("dflash2", 7, True)
    assert drafting("model", f"--drafter {capy_tiny}/dflash2") == ("dflash2", 7, True)


@pytest.mark.parametrize(
    ("profile", "typed", "expected"),
    [
        ("27b", "--kv-dtype fp8", {"kv_dtype": "fp8", "max_context": 196608, "devices": (0, 1)}),
        ("27b", "--tp 1", {"tp": 1, "devices": None, "vision": True}),
        ("27b", "--devices 1", {"tp": 1, "devices": (1,), "vision_device": None}),
        ("27b", "--devices 2,3", {"tp": 2, "devices": (2, 3), "vision_device": None}),
        ("27b", "--device cpu", {"tp": 2, "device": "cpu", "devices": None}),
        ("27b", "--no-vision", {"vision": False, "vision_device": None}),
        ("27b", "--no-prefix-reuse", {"host_kv_mib": None, "device_state_slots": None}),
        ("27b", "--kv-capacity 4096", {"kv_capacity": 4096, "max_context": None}),
        ("27b", "--prompt Hi", {"tp": 2, "host_kv_mib": None, "prefix_reuse": False}),
        ("27b-16gb", "--device 1", {"device": 1, "vision_device": None}),
        ("27b-16gb", "--kv-capacity 99999", {"max_context": 65536, "vram_headroom_mib": None}),
        ("27b-16gb", "--spec dflash", {"draft_tokens": None, "lm_head_draft": True}),
        ("27b-16gb", "--spec off", {"lm_head_draft": False, "ngram_draft_tokens": 0}),
    ],
)
def test_typed_flags_win_wherever_they_stand(qwen, profile, typed, expected):
    before = resolved(f"{qwen} {typed} --profile {profile}").settings()
    assert before == resolved(f"{qwen} --profile {profile} {typed}").settings()
    assert {name: getattr(before, name) for name in expected} == expected


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    (path := tmp_path / "mein Profil é.toml").write_text(FILE, encoding, newline=newline)
    flags = read_profile(str(path))
    assert flags == parse_flags(shlex.split(MEANING))[0]
    assert table.spell(flags) == shlex.split(MEANING)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (FILE.encode("cp1252"), "save it as UTF-8"),
        (b"", "start the file with `version = 1`"),
        (b"version = true", "start the file with `version = 1`"),
        (b"version = 2", "version 2 is newer than 1"),
        (b"version = 1\nkv-dtype = int8", "not valid TOML: Invalid value (at line 2"),
        (b"version = 1\nkv-type = 'int8'", "kv-type is not a flag; try kv-dtype"),
        (b"version = 1\nhelp = true", "help is not a flag"),
        (b"version = 1\nno-tp = 2", "no-tp is not a flag"),
        (b"version = 1\n[flags]\ntp = 2", "delete the line [flags]"),
        (b"version = 1\nvision = 'no'", "vision takes true or false"),
        (b"version = 1\ntp = true", "tp takes a number or a quoted text"),
        (b"version = 1\ntp = 'two'", "--tp: takes an integer"),
        (b"version = 1\nprofile = 'a.toml'", "profile cannot be in a profile"),
        (b"version = 1\nmax-model-len = 1", "--max-context"),
    ],
)
def test_a_bad_file_names_itself_and_the_cause(command, tmp_path, content, cause):
    (path := tmp_path / "a.toml").write_bytes(content)
    error = command("model", "--profile", path, fails=True)
    assert cause in error and str(path) in error


def test_every_path_expands_a_tilde_in_a_flag_and_in_a_file(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    flags = table.by_name().items()
    paths = {
        n: f for n, f in flags if f.keywords.get("metavar") in ("FILE", "FOLDER", "PATH_OR_ID")
    }
    assert {"--disk-cache-dir", "--request-log-jsonl", "--out"} < paths.keys()
    assert {flag.keywords["type"]("~/a") for flag in paths.values()} == {f"{tmp_path}/a"}
    (tmp_path / "a.toml").write_text("version = 1\ndisk-cache-dir = '~/cache'\ndisk-cache-gib = 1")
    assert resolved("m --profile ~/a.toml").settings().disk_cache_dir == f"{tmp_path}/cache"
    keywords = {"model": "m", "slot_save_path": Path("~/slots")}
    settings = read_settings(keywords, "~/a.toml")
    assert settings.disk_cache_dir == f"{tmp_path}/cache"
    assert settings.slot_save_path == f"{tmp_path}/slots"


def test_an_engines_keywords_beat_its_profile_as_flags_do(qwen):
    settings = read_settings({"model": qwen, "devices": [1], "max_context": None}, "27b")
    assert (settings.tp, settings.devices, settings.vision_device) == (1, (1,), None)
    assert (settings.max_context, settings.kv_dtype) == (196608, "int8")


def test_an_engine_answers_under_a_profile_and_names_what_it_leaves_out(qwen, tmp_path, caplog):
    (path := tmp_path / "a.toml").write_text("version = 1\nmax-context = 320\nport = 80")
    with capyflash.Engine(qwen, profile=path, device="cpu") as engine:
        assert engine.max_context == 320 and "only the command takes --port" in caplog.text
    with capyflash.Engine(qwen, profile="auto", device="cpu", max_context=64) as engine:
        assert engine.generate("Hi", max_new=8, ignore_eos=True).outcome.drafted


def test_an_unknown_profile(command):
    assert "auto, 27b, 27b-16gb, or a .toml" in command("m", "--profile", "27B", fails=True)
    assert "cannot read --profile absent.toml" in command("--profile", "absent.toml", fails=True)


def test_the_flags_are_printed_without_the_key(command, qwen, tmp_path):
    (path := tmp_path / "a.toml").write_text("version = 1\napi-key = 'secret'\nmax-context = 640")
    lines = command("plan", qwen, "--vram-mib", 4000, "--profile", path).splitlines()
    assert lines[0] == f"--profile {path} chose: --max-context 640"
    assert lines[-1] == "context: 640 tokens"


def test_sigterm_ends_a_server_with_0_while_its_profile_is_being_worked_out(tmp_path):
    os.mkfifo(path := tmp_path / "slow.toml")
    command = [sys.executable, "-m", "capyflash", "serve", "--profile", path]
    with subprocess.Popen(command, cwd=ROOT) as server, path.open("w"):  # opens once it is read
        server.terminate()
    assert server.returncode == 0
