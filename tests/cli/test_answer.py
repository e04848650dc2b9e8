"""The command that answers once, as a real process."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from capyflash.cli.arguments import has_unread_input
from capyflash.frontend.options import Options
from tests.capy_tiny import text_cases
from tests.frontend.loading import chat, load_frontend
from tests.tiny_models import write_qwen

ROOT = Path(__file__).parents[2]
COMMAND = [sys.executable, "-m", "capyflash"]


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return write_qwen(tmp_path_factory.mktemp("qwen"))


def run(*arguments, stdin=b"", **env):
    result = subprocess.run(
        [*COMMAND, *arguments, "--device", "cpu"],
        input=stdin,
        capture_output=True,
        cwd=ROOT,
        env=os.environ | env,
    )
    assert result.returncode == 0, result.stderr.decode()
    assert b"\r" not in result.stderr and b"\x1b" not in result.stderr
    return result.stdout.decode(), result.stderr.decode()


def test_the_answer_goes_to_stdout_and_the_rest_to_stderr(capy_tiny, tmp_path):
    case, report = text_cases()["arith_budget"], tmp_path / "report.json"
    flags = ["--greedy", "--thinking-budget", "8", "--print-token-ids", "--report-json", report]
    model = str(capy_tiny / "model")
    flags += ["--tp", "2", "--spec", "mtp"]
    out, err = run("--prompt", "What is 17*23?", *flags, stdin=b"Unused", CAPYFLASH_MODEL=model)
    assert "Piped input is not used" in err
    assert out == "17*23 = 391.\n"
    assert f"\n{case['greedy_text'].partition('</think>')[0]}" in err
    assert f"$CAPYFLASH_MODEL: {model}" in err
    assert ",".join(map(str, case["greedy_ids"])) in err
    record = json.loads(report.read_text())
    assert (record["token_ids"], record["prompt_tokens"]) == (
        case["greedy_ids"],
        len(case["prompt_ids"]),
    )
    assert (record["finish_reason"], record["transport"]) == ("stop-token", "gloo")
    assert len(record["peak_mib"]) == 2 and min(record["prefill_tok_s"], record["decode_tok_s"]) > 0
    assert record["rounds"] > 0 and 0 < record["accepted"] <= record["drafted"]


def test_a_messages_file_as_windows_saves_it_with_raw_output(capy_ninfer, tmp_path):
    case, file = text_cases()["tool_two_calls_think"], tmp_path / "chat.json"
    content = {"messages": case["messages"], "tools": case["tools"]}
    file.write_text(json.dumps(content, ensure_ascii=False, indent=1), "utf-16", newline="\r\n")
    out, err = run(
        capy_ninfer, "--messages", file, "--greedy", "--raw-output", "--log-level", "off"
    )
    assert out == case["greedy_text"] + "\n"
    assert err.lstrip().startswith("model ")


def test_the_default_model_answers(smollm2):
    flags = ["--greedy", "--stop", "."]
    out, err = run("--prompt", "What is the capital of France?", *flags, CAPYFLASH_MODEL="")
    assert out == "The capital of France is Paris\n"
    assert "SmolLM2-135M-Instruct" in err.splitlines()[0] and "stop-string" in err


def test_a_piped_question_about_a_picture_is_cut_and_says_so(capy_tiny, tmp_path):
    Image.new("RGB", (256, 256), "red").save(picture := tmp_path / "red.png")
    report = tmp_path / "report.json"
    flags = ["--system", "Be brief.", "--image", picture, "--max-new", "2", "--report-json", report]
    out, err = run(capy_tiny / "model", *flags, stdin=b"What is this?\n")
    assert out == "\n"
    assert "cut after 2 tokens, before its reasoning ended; raise --max-new" in err
    question = {"role": "user", "content": [{"image": picture, "type": "image"}, "What is this?"]}
    frontend = load_frontend(capy_tiny / "model", vision=True, allow_media_files=True)
    task = frontend.prepare(chat({"role": "system", "content": "Be brief."}, question), Options())
    assert json.loads(report.read_text())["prompt_tokens"] == len(task.prompt) > 64


def test_a_config_alone_runs_on_random_weights(qwen, tmp_path):
    (tmp_path / "config.json").write_bytes((qwen / "config.json").read_bytes())
    flags = ["--prompt-ids", "1,2,3", "--max-new", "5", "--ignore-eos"]
    out, err = run(tmp_path, "--random-weights", "nvfp4", *flags)
    assert re.fullmatch(r"(\d+ ){5}\n", out) and "output-limit" in err


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGPIPE])
def test_ctrl_c_and_a_closed_pipe_end_it_quietly(qwen, ending):
    # The answer is longer than the pipe, so the command cannot finish before it is ended.
    flags = ["--prompt-ids", "1", "--max-new", "16000", "--rope-yarn-factor", "4", "--ignore-eos"]
    command = [*COMMAND, qwen, *flags, "--device", "cpu", "--tp", "2"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "pipesize": 4096, "bufsize": 0}
    with subprocess.Popen(command, cwd=ROOT, process_group=0, **pipes) as process:
        process.stdout.read(1)
        if ending == signal.SIGINT:
            os.killpg(process.pid, signal.SIGINT)
        else:
            process.stdout.close()
        err = process.communicate()[1].decode()  # Ends only once the other rank has gone too.
    assert process.returncode == 128 + ending
    assert "Traceback" not in err and "rror" not in err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--max-context", "8"], r"prompt is too long: \d+ tokens > 8 maximum; .*--max-context.*"),
        (["--spec", "dflash2", "--tp", "2"], r".*dflash2.*"),
    ],
)
def test_what_the_model_cannot_do_is_one_line(qwen, flags, message):
    command = [*COMMAND, qwen, "--prompt", "Hello", "--device", "cpu", "--log-level", "error"]
    result = subprocess.run([*command, *flags], capture_output=True, text=True, cwd=ROOT)
    assert (result.returncode, result.stdout) == (1, "")
    assert re.fullmatch(f"error: {message}\n", result.stderr)


def test_help_loads_nothing_heavy():
    command = [sys.executable, "-X", "importtime", *COMMAND[1:], "--help"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, check=True)
    imported = set(re.findall(r"\| +(\w+)$", result.stderr, re.M))
    assert "--thinking-budget" in result.stdout and "argparse" in imported
    assert not imported & {"torch", "numpy", "fastapi", "llguidance", "tokenizers", "jinja2"}


def test_unread_input_is_noticed_without_waiting_or_taking_it():
    saved, (reader, writer) = os.dup(0), os.pipe()
    try:
        os.dup2(reader, 0)
        assert not has_unread_input()
        os.write(writer, b"text")
        assert has_unread_input() and os.read(0, 9) == b"text"
    finally:
        os.dup2(saved, 0)
        for descriptor in (saved, reader, writer):
            os.close(descriptor)
