"""Command lines into settings, and mistakes into one line."""

import dataclasses
import logging
import re
import shlex
from pathlib import Path

import pytest

from capyflash.cli.arguments import Arguments
from capyflash.cli.main import main
from capyflash.flags.table import GROUPS
from capyflash.frontend.options import Options, Policy
from capyflash.runtime.settings import Settings
from capyflash.server.settings import ServerSettings
from tests.tiny_models import write_qwen

DOCS = Path(__file__).parents[2] / "docs"
FLAGS = [flag for group in GROUPS for flag in group.flags]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    write_qwen(folder / "qwen")
    (folder / "empty").write_text("\n")
    (folder / "cut.json").write_text('[{"role": "user"')
    (folder / "latin.json").write_text('[{"role": "user", "content": "café"}]', "latin-1")
    (folder / "roleless.json").write_text('[{"content": "Hi"}]')
    (folder / "picture.json").write_text('[{"role": "user", "content": [{"type": "image"}]}]')
    (folder / "broken.jinja").write_text("{% for %}")
    return folder


@pytest.fixture(autouse=True)
def own_logger(monkeypatch):
    """`main` sets up logging for its whole process."""
    logger = logging.getLogger("capyflash")
    for name in ("handlers", "propagate", "level"):
        monkeypatch.setattr(logger, name, getattr(logger, name))


def settings(line):
    return Arguments(shlex.split(line)).settings()


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("qwen --prompt a --nope", "--nope"),
        ("qwen --prompt a --max-ne 3", "--max-ne"),
        ("qwen --prompt a --prompt-ids 1", "--prompt and --prompt-ids"),
        ("qwen --prompt ' '", "--prompt is empty"),
        ("qwen --prompt-ids 1,x", "--prompt-ids"),
        ("qwen --prompt-ids 1,9999", "--prompt-ids must hold token ids from 0 to 268"),
        ("qwen --prompt a --stop-token-id 9999", "--stop-token-id must hold"),
        ("qwen --prompt a --stop ''", "--stop"),
        ("qwen --prompt a --max-new 0", "--max-new"),
        ("qwen --prompt a --temperature nan", "--temperature must be a number from 0 to 2"),
        ("qwen --prompt a --no-thinking --reasoning-effort low", "--no-thinking conflicts"),
        (
            "qwen --prompt a --reasoning-effort none --thinking-budget 9",
            "--thinking-budget conflicts",
        ),
        ("qwen --prompt a --draft-tokens 3", "--draft-tokens needs --spec"),
        ("qwen --prompt a --spec mtp --draft-tree 16", "--draft-tree must be 0 to 15"),
        ("qwen --prompt a --image nowhere.png", "--image nowhere.png"),
        ("qwen --prompt a --image a.png --no-vision", "--image conflicts with --no-vision"),
        ("qwen --prompt-ids 1 --system a", "--system conflicts with --prompt-ids"),
        ("qwen --prompt a --port 1", "--port is for the server"),
        ("qwen --max-new 5", "--max-new is for one answer"),
        ("qwen --prompt a --report-json nowhere/r.json", "--report-json"),
        ("qwen --prompt a --chat-template nowhere", "--chat-template nowhere"),
        ("qwen --prompt a --chat-template broken.jinja", "line 1 of the chat template"),
        ("qwen --prompt a --chat-template empty", "chat template"),
        ("qwen --messages cut.json", "cut.json is not valid JSON"),
        ("qwen --messages latin.json", "save it as UTF-8"),
        ("qwen --messages roleless.json", "messages[0].role"),
        ("qwen --messages picture.json", "messages[0].content[0] is image"),
        ("nowhere.ninfer --prompt a", "nowhere.ninfer"),
        ("serve qwen --prompt a", "--prompt"),
        ("serve qwen --api-key a --api-key-file empty", "--api-key conflicts"),
        ("serve qwen --api-key-file empty", "key is empty"),
        ("serve qwen --max-concurrency 17", "--max-concurrency must be 1 to 16"),
        ("serve qwen --reasoning-effort-map high", "--reasoning-effort-map"),
        ("qwen --prompt a --disk-cache-dir d", "--disk-cache-dir is for the server"),
        ("serve qwen --no-prefix-reuse --host-kv-mib 1", "--no-prefix-reuse conflicts"),
        ("plan qwen --vram-mib 16000,0", "--vram-mib"),
        ("bench qwen --temperature 1", "--temperature"),
    ],
)
def test_a_mistake_is_one_line_that_names_it(folder, monkeypatch, command, line, named):
    monkeypatch.chdir(folder)
    assert named in command(*shlex.split(line), fails=True)


def test_plan_takes_the_servers_flags(folder, command):
    flags = ["--tp", "2", "--vram-mib", "4000,3000", "--max-context", "1000", "--host-kv-mib", "1"]
    assert "context: 1000 tokens" in command(
        "plan", folder / "qwen", *flags, "--max-concurrency", "2"
    )


def test_draft_flags():
    def drafting(flags):
        chosen = settings(f"m --prompt a {flags}")
        return chosen.spec, chosen.draft_tokens, chosen.lm_head_draft, chosen.ngram_draft_tokens

    assert drafting("--spec dflash --spec mtp") == ("mtp", None, False, 0)
    assert (
        drafting("--spec auto")
        == drafting("--spec auto --prompt-lookup")
        == ("auto", None, False, 15)
    )
    assert drafting("--ngram-draft-tokens 0 --spec auto") == ("auto", None, False, 0)
    earlier = "--spec dflash --drafter d --draft-tokens 5 --lm-head-draft --prompt-lookup"
    assert drafting(earlier) == ("dflash", 5, True, 15)
    assert drafting(f"{earlier} --spec none") == ("off", None, False, 0)


def test_defaults_that_depend_on_the_command():
    assert settings("m").max_concurrency == settings("serve m").max_concurrency == 4
    assert settings("--prompt a m").max_concurrency == 1
    assert settings("m").prefix_reuse and not settings("--prompt a m").prefix_reuse
    chosen = settings("m --tp 2 --devices 1,0 --tp-split 3,2 --no-tp-mailbox --no-cuda-graph")
    assert (chosen.devices, chosen.tp_split) == ((1, 0), (3, 2))
    assert not (chosen.tp_mailbox or chosen.cuda_graph)


def test_a_value_may_start_with_a_dash():
    flags = Arguments(["--prompt", "-v", "--stop", "---", "--presence-penalty", "-1e-1"]).flags
    assert (flags["prompt"], flags["stop"], flags["presence_penalty"]) == ("-v", ["---"], -0.1)


def test_cuda_sync_comes_from_the_environment(monkeypatch, capsys):
    monkeypatch.setenv("NINFER_CUDA_SYNC", "yield")
    assert settings("m").cuda_sync == "yield"
    monkeypatch.setenv("CAPYFLASH_CUDA_SYNC", "")
    assert main(["m", "--prompt", "a"]) == 1
    assert "CAPYFLASH_CUDA_SYNC is ''" in capsys.readouterr().err


def test_help_states_the_real_defaults():
    kinds = (Options, Policy, ServerSettings)
    defaults = {field.name: field.default for kind in kinds for field in dataclasses.fields(kind)}
    server = settings("serve m")
    defaults |= {name: getattr(server, name) for name in Settings.__struct_fields__}
    stated = {f.field: re.search(r"\(default ([\w.]+)\)", f.keywords["help"]) for f in FLAGS}
    compared = {name: m[1] for name, m in stated.items() if m and defaults.get(name) is not None}
    assert len(compared) > 12
    for name, text in compared.items():
        assert type(defaults[name])(text) == defaults[name], name


def test_every_flag_is_in_the_manual():
    manual = "".join(page.read_text() for page in DOCS.glob("*.md"))
    manual = re.sub(r"(?m)^.*\| Works \|.*$", "", manual)  # those rows explain nothing
    mentioned = set(re.findall(r"--[a-z0-9-]+", manual))
    assert not {name for flag in FLAGS for name in flag.names} - mentioned
