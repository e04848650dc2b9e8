"""The manual's table of other servers' flags against the code, and published command lines."""

import re
from pathlib import Path

import pytest

from capyflash.cli.arguments import Arguments
from capyflash.errors import SettingsError
from capyflash.flags import retired, table
from tests.server.harness import real_server

MANUAL = (Path(__file__).parents[2] / "docs/migrating.md").read_text().partition("## Flags")[2]
ROWS = re.findall(r"^\| (.+) \| (Works|Ignored|Refused) \|(.*)\|$", MANUAL, re.M)
TABLE = {name: row for row in ROWS for name in re.findall("`(.+?)`", row[0])}
PUBLISHED = [
    "--model-id underdog-saluki --max-context 65536 --kv-capacity 65536 --kv-dtype rk8v4 "
    "--gdn-state-fp16 --spec mtp --draft-tokens 3 --lm-head-draft --vision",
    "--max-context 262144 --kv-capacity 262144 --max-concurrency 1 --kv-dtype rk4v4 --spec dflash2 "
    "--draft-tokens 7 --lm-head-draft --embedding-q4 --gdn-state-fp16 --prefill-cublas "
    "--prefill-chunk 512 --ngram-draft-tokens 0 "
    "--host-cache-mib 64 --auto-long-anchors --fast-prefill-kernel",
]


def listed(status):
    return {name for name, row in TABLE.items() if row[1] == status}


def test_the_table_and_the_code_agree():
    assert listed("Works") - {*table.by_name(table.ANSWER, table.SERVE)} == {"--help", "--version"}
    assert listed("Ignored") == retired.IGNORED.keys()
    assert listed("Refused") == retired.REFUSED.keys()


def test_the_table_has_every_flag_of_ninfer(third_party):
    interface = third_party.parent / "spec/interface.md"
    section = interface.read_text().partition("## 1. Flags")[2].partition("\n## 2.")[0]
    assert {*re.findall(r"--[a-z][a-z0-9-]+", section)} <= {name.split()[0] for name in TABLE}


def test_an_ignored_flag_gives_a_notice_and_changes_nothing():
    plain = Arguments(["model", "--tp", "2"]).flags
    lines = [[name, *["4"] * flag.takes_value] for name, flag in retired.IGNORED.items()]
    for words in [*lines, ["--host-cache-mib", "auto"]]:
        arguments = Arguments([*words, "model", "--tp", "2"])
        assert arguments.flags == plain
        assert [notice.split()[0] for notice in arguments.notices] == words[:1]


def test_a_refusal_names_flags_of_ours_as_the_manual_does():
    ours = table.by_name().keys()
    assert not ours & {*retired.REFUSED, *retired.IGNORED}
    for name, instead in retired.REFUSED.items():
        with pytest.raises(SettingsError) as refusal:
            Arguments(["model", *name.split()])
        assert str(refusal.value) == f"{name} is not supported; use {instead}"
        assert TABLE[name][2].strip().replace("`", "") == instead
        assert {*re.findall(r"--[a-z-]+", instead)} <= ours


@pytest.mark.parametrize(
    ("line", "ours"),
    [
        ("-m model.gguf", "MODEL"),
        ("model -c 4096", "--max-context"),
        ("model -ngl 99", "--device"),
        ("serve model --tensor-parallel-size 2", "--tp"),
        ("serve model --max_model_len=4096", "--max-context"),
    ],
)
def test_a_line_for_llama_server_or_vllm_is_told_what_to_use(line, ours):
    with pytest.raises(SettingsError, match=f"use .*{ours}"):
        Arguments(line.split())


def test_cors_takes_a_list_of_origins_but_not_the_model():
    listed = Arguments(["--cors", "https://a.example,http://b.example:3000", "model"]).flags
    assert listed["cors_origins"] == ("https://a.example", "http://b.example:3000")
    assert {"cors": True, "model": "model"}.items() <= Arguments(["--cors", "model"]).flags.items()


def test_a_flag_inside_a_value_is_text():
    prompt = "--ctx-size=3 is what?"
    assert Arguments(["--prompt", prompt]).flags["prompt"] == prompt


@pytest.mark.parametrize("line", PUBLISHED, ids=["mtp", "dflash2"])
def test_a_published_line_serves(capy_ninfer, tmp_path, line):
    with real_server(capy_ninfer, tmp_path, *line.split()) as server:
        messages = [{"role": "user", "content": "What is 17*23?"}]
        reply = server.post("/v1/chat/completions", messages=messages, temperature=0).json()
        assert reply["choices"][0]["message"]["content"] == "17*23 = 391."
        assert reply["timings"]["draft_n_accepted"] > 0
        noticed = "--prefill-cublas has no effect" in server.log.read_text()
        assert noticed == ("--prefill-cublas" in line)
