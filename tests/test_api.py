"""`capyflash.Engine`."""

import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import capyflash
from bench.server import ROOT, importing_from
from capyflash.frontend.options import Options
from tests.capy_tiny import text_cases
from tests.tiny_models import write_qwen

SCRIPT = """\
import pathlib, sys
import capyflash, numpy

print("started", "torch" in sys.modules)
folder = pathlib.Path(sys.argv[1])
settings = {"max_context": numpy.int64(64), "slot_save_path": folder / "slots"}
engine = capyflash.Engine(folder, tp=2, device="cpu", **settings)
stream = engine.stream("Hi", max_new=6, seed=1, thinking=False)
whole = engine.generate("Hi", max_new=6, seed=1, thinking=False)
print("".join(stream) == whole.text != "", len(whole.token_ids))
"""


@pytest.fixture(scope="module")
def engine(capy_tiny):
    model = capy_tiny / "model"
    with capyflash.Engine(model, device="cpu", max_context=1024, max_concurrency=2) as engine:
        yield engine


def test_a_plain_script_with_no_guard_and_no_close(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, tmp_path / "script.py", write_qwen(tmp_path / "qwen")]
    env = importing_from(ROOT)
    result = subprocess.run(command, capture_output=True, text=True, env=env)
    assert (result.returncode, result.stdout, result.stderr) == (0, "started False\nTrue 6\n", "")


def test_text_messages_and_ids_from_several_threads(engine):
    case = text_cases()["arith_mul"]
    prompts = [case["messages"][0]["content"], case["messages"], case["prompt_ids"]]
    with ThreadPoolExecutor() as pool:
        replies = pool.map(lambda p: engine.generate(p, thinking=False, temperature=0), prompts)
    assert [(r.text, r.token_ids) for r in replies] == [("17*23 = 391.", case["greedy_ids"])] * 3


def test_the_example_files(engine):
    def ask(name, **options):
        chat = json.loads((ROOT / "docs" / "examples" / f"{name}.json").read_text())
        messages, tools = (chat, ()) if isinstance(chat, list) else chat.values()
        return engine.generate(messages, tools=tools, temperature=0, max_new=128, **options)

    assert ask("text", thinking=False).text == "The code for Alice is 48213."
    thought = ask("thinking")
    assert thought.reasoning.startswith("I need 17*23.") and thought.text == "17*23 = 391."
    [call] = ask("tools", thinking=False).tool_calls
    assert (call.name, call.arguments) == ("get_weather", {"city": "Paris", "days": 3})


def test_a_schema(engine):
    reply = engine.generate("Hello", json_schema={"enum": [[1], [2]]}, thinking=False)
    assert json.loads(reply.text) in ([1], [2])


@pytest.fixture
def slow_replies(monkeypatch):
    """No reply of 1,000 tokens can end by itself before pytest's timeout."""
    hear = capyflash.Stream._hear

    def hear_slowly(stream, news):
        hear(stream, news)
        time.sleep(0.3)

    monkeypatch.setattr(capyflash.Stream, "_hear", hear_slowly)


@pytest.mark.usefixtures("slow_replies")
def test_leaving_the_loop_cancels_the_reply(engine):
    stream = engine.stream("Tell me a story about a fox.", thinking=False, ignore_eos=True)
    for _ in stream:
        break
    assert stream.result().finish_reason == "cancelled"


def test_refusals_leave_the_engine_working(engine):
    for prompt, options in [("7" * 2000, {}), ([], {}), ([10**6], {}), ("Hi", {"top_p": "high"})]:
        with pytest.raises(capyflash.RequestError):
            engine.generate(prompt, **options)
    assert engine.generate("Hello", max_new=1).finish_reason == "output-limit"


@pytest.mark.usefixtures("slow_replies")
def test_closing_fails_what_is_open(tmp_path):
    with capyflash.Engine(write_qwen(tmp_path), device="cpu") as engine:
        stream = engine.stream([1], ignore_eos=True)
    with pytest.raises(capyflash.EngineError):
        stream.result()
    with pytest.raises(capyflash.EngineError):
        engine.generate([1])


@pytest.mark.parametrize("wrong", [{"max_context": 512.0}, {"spec": "best"}, {"tp": object()}])
def test_settings_of_the_wrong_type_are_refused(wrong):
    with pytest.raises(capyflash.SettingsError, match=f"{next(iter(wrong))}|of type object"):
        capyflash.Engine("unread", **wrong)


@pytest.mark.parametrize("wrong", [{"logit_bias": {"5": 100}}, {"stop_token_ids": 13}])
def test_token_ids_of_the_wrong_type_are_refused(wrong):
    with pytest.raises(capyflash.RequestError, match="must hold token ids"):
        Options(**wrong)
