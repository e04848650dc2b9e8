"""The manual's table of ninfer's flags against the code, and published command lines."""

import re
from pathlib import Path

import pytest

from capyflash.cli.arguments import Arguments
from capyflash.errors import SettingsError
from capyflash.flags import retired, table
from tests.server.harness import real_server

MANUAL = (Path(__file__).parents[2] / "docs/cli.md").read_text()
ROWS = re.findall(r"^\| (.+) \| (Works|Ignored|Refused) \|(.*)\|$", MANUAL, re.M)
TABLE = {name: row for row in ROWS for name in re.findall("`(.+?)`", row[0])}
PUBLISHED = [
    "--model-id underdog-saluki --max-context 65536 --kv-capacity 65536 --kv-dtype rk8v4 "
    "--gdn-state-fp16 --spec mtp --draft-tokens 3 --lm-head-draft --vision",
    "--max-context 262144 --kv-capacity 262144 --max-concurrency 1 --kv-dtype rk4v4 --spec dflash2 "
    "--draft-tokens 7 --lm-head-draft --embedding-q4 --gdn-state-fp16 --prefill-cublas "
    "--prefill-chunk 512 --ngram-draft-tokens 0",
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
    assert {*re.findall(r"--[a-z][a-z0-9-]+", section)} == {name.split()[0] for name in TABLE}


@pytest.mark.parametrize("name", retired.IGNORED)
def test_an_ignored_flag_gives_a_notice_and_changes_nothing(name):
    value = ["4"] * retired.IGNORED[name].takes_value
    arguments = Arguments([name, *value, "model", "--tp", "2"])
    assert arguments.flags == Arguments(["model", "--tp", "2"]).flags
    assert [notice.split()[0] for notice in arguments.notices] == [name]


@pytest.mark.parametrize("name", retired.REFUSED)
def test_a_refusal_names_what_the_manual_says_to_use(name):
    with pytest.raises(SettingsError) as refusal:
        Arguments(["model", *name.split()])
    instead = TABLE[name][2].strip().replace("`", "")
    assert str(refusal.value) == f"{name} is not supported; use {instead}"


def test_a_flag_inside_a_value_is_text():
    prompt = "--host-cache-mib=3 is what?"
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
