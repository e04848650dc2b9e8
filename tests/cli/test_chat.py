"""The terminal chat and piped prompts, as real processes."""

import io
import json
import os
import re
import socket
import subprocess
from contextlib import contextmanager

import pytest
from PIL import Image
from rich.console import Console

from capyflash.cli.arguments import Arguments
from capyflash.cli.chat.markdown import MarkdownWriter
from capyflash.engine.request import FinishReason
from capyflash.frontend.markdown import Parser
from tests.cli.terminal import COMMAND, CTRL_A, CTRL_C, CTRL_D, ENVIRONMENT, ROOT, UP, on_terminal
from tests.puppet import TEMPLATE, puppet_server
from tests.tiny_models import write_qwen

# The title, the clipboard and the screen; then the same spelled in ways that a parser decodes.
ATTACK = "\x1b]0;title\x07\x1b]52;c;eA==\x07\x1b[2J\x9b2J &#27;[2J <https://a.test/%1b%5b2J%c2%9b>"


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    folder = write_qwen(tmp_path_factory.mktemp("qwen"))
    (folder / "template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture(scope="module")
def shared_server(qwen):
    with puppet_server(qwen) as server:
        yield server


@pytest.fixture
def server(shared_server):
    shared_server.reset()
    return shared_server


def test_a_model_loaded_here_reuses_the_first_turn_and_stops_at_ctrl_c(qwen):
    flags = ["--device", "cpu", "--chat-template", qwen / "template.jinja", "--no-thinking"]
    flags += ["--max-context", "4096", "--prefill-chunk", "128", "--ignore-eos"]
    with on_terminal("chat", qwen, *flags, "--max-new", "12") as terminal:
        terminal.expect("Loading the weights")
        terminal.enter("Tell me more. " * 30)
        terminal.expect("Reading the prompt")
        first = int(terminal.expect(r"12 tokens at .* prompt (\d+) \(0 cached\)")[1])
        terminal.expect("The reply was cut after 12 tokens; raise --max-new")
        terminal.enter("And then?")
        second, cached = map(int, terminal.expect(r"prompt (\d+) \((\d+) cached\)").groups())
        assert first - len("<|im_start|>assistant\n") <= cached < second

        terminal.enter("x" * 3000)
        terminal.expect("Reading the prompt")
        terminal.type(CTRL_C)
        terminal.expect("Stopped")
        terminal.enter("x" * 1000)
        terminal.expect("error: prompt is too long.*/clear")
        terminal.enter("/clear")
        terminal.enter("Hi")
        assert int(terminal.expect(r"prompt (\d+) ")[1]) < 30
        terminal.expect(">>> ")
        terminal.type(CTRL_D)
        assert terminal.process.wait() == 0


def test_a_reply_streams_as_markdown_and_cannot_command_the_terminal(server):
    with on_terminal("chat", "--url", server.url, "--system", "Be brief.") as terminal:
        terminal.enter("Show me.")
        reply = server.core.next_reply().say(f"Let me see. {ATTACK}")
        terminal.expect("Let me see.*c2%9b>")
        assert re.search(r"\x1b\[2mL", terminal.raw)
        reply.say(
            f"</think>Some **bold** <b>text</b>\u2028\n\n{ATTACK}\n\n```python\ndef f(): ...\n"
        )
        terminal.expect(r"Some bold <b>text</b>[\s\S]*def f\(\): ...")
        assert "\x1b[1mbold" in terminal.raw and re.search(r"\x1b\[\d+mdef", terminal.raw)
        terminal.type(CTRL_C)
        terminal.expect("Stopped")
        assert reply.cancelled.wait(60)
        assert not re.search(r"\x1b\]|\x07|\x9b|\x1b\[2J", terminal.raw) and "␛[2J" in terminal.raw

        terminal.enter(f"{UP}{CTRL_A}Now: ")
        reply = server.core.next_reply().read_prompt(7, cached=7).say("Hm")
        assert reply.turns[:2] == ["system: Be brief.", "user: Show me."]
        assert "def f(): ..." in reply.turns[2] and reply.turns[3] == "user: Now: Show me."
        reply.end(FinishReason.OUTPUT_LIMIT)
        terminal.expect(r"\(7 cached\)[\s\S]*cut after 2 tokens, before its reasoning ended")


def test_commands_and_their_mistakes(server, tmp_path):
    def turn(keys):
        terminal.enter(keys)
        reply = server.core.next_reply().answer("Fine.")
        terminal.expect("tok/s")
        return reply

    Image.new("RGB", (4032, 3024), "teal").save(tmp_path / "photo.jpg")
    (tmp_path / "text.png").write_text("not a picture")
    saved, server.core.max_context = tmp_path / "chat.json", 2048
    with on_terminal("chat", "--url", f"{server.url}/v1/") as terminal:
        for line, error in {
            f"/image {tmp_path}/text.png": "text.png is not a readable image",
            f"/image {tmp_path}/gone.png": "cannot read .*gone.png",
            f"/save {tmp_path}/text.png": "text.png exists",
            f"/save {tmp_path}/nowhere/chat.json": "cannot write",
            f"/load {tmp_path}/text.png": "text.png is not valid JSON",
            "/save": "needs the name of a file",
            "/nope": "no command /nope",
        }.items():
            terminal.enter(line)
            terminal.expect(f"error: .*{error}")
        terminal.enter(f"/im\t{tmp_path}/ph\t")
        terminal.expect("photo.jpg at 832 x 608: 494 tokens")
        terminal.enter("/system Be kind.")
        reply = turn("One \\\rtwo")
        assert len(reply.request.pictures) == 1 and reply.turns[1].endswith("One \ntwo")

        terminal.enter(f"/save {saved}")
        terminal.enter("/clear")
        paste = "\x1b[200~/etc/hosts\rhas two lines\x1b[201~"
        assert turn(paste).turns == ["system: Be kind.", "user: /etc/hosts\nhas two lines"]
        assert json.loads(saved.read_text())["messages"][2]["content"] == "Fine."
        terminal.enter(f"/load {saved}")
        server.stop()
        terminal.enter("Again")
        terminal.expect("error: cannot talk to")
        server.restart()
        assert turn(UP).turns == [*reply.turns, "assistant: Fine.", "user: Again"]
        terminal.enter("/exit")
        assert terminal.process.wait() == 0
    assert (tmp_path / "text.png").read_text() == "not a picture"


def test_a_pipe_is_one_message_and_gets_the_exact_answer(server):
    server.restart(api_key="sk-test")
    command = [*COMMAND, "chat", "--url", server.url, "--temperature", "0.5", "--max-new", "70"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    environment = ENVIRONMENT | {"CAPYFLASH_API_KEY": "sk-test"}
    with subprocess.Popen(command, cwd=ROOT, env=environment, **pipes) as process:
        process.stdin.write("Un\ncafé\n".encode())
        process.stdin.close()
        reply = server.core.next_reply().say("Hm.").answer("**Oui** \x1b[1m")
        assert process.stdout.read() == b"**Oui** \x1b[1m\n"
        assert process.stderr.read().startswith(b"Hm.\n")
    assert process.returncode == 0 and reply.turns == ["user: Un\ncafé"]
    assert (reply.request.sampling.temperature, reply.request.max_new) == (0.5, 70)


def test_mistakes_with_a_server_are_one_line(server, command, monkeypatch):
    def error(*flags, text=b"Hi"):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(text)))
        return command("chat", *flags, fails=True)

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    server.restart(api_key="sk-test")
    url = ["--url", server.url]
    assert "give it with --api-key" in error(*url, "--api-key", "wrong")
    assert "--tp is for a model that is loaded here" in error(*url, "--tp", "2")
    assert "--image gone.png is not a file" in error("qwen", "--image", "gone.png")
    assert "MODEL is for" in error("qwen", *url)
    assert "--api-key is for a running server" in error("qwen", "--api-key", "sk-test")
    assert "--url takes an address" in error("--url", "somewhere")
    assert "standard input is empty" in error(*url, text=b"\n")
    assert "standard input is not UTF-8" in error(*url, text=b"\xff")
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        assert "cannot talk to" in error("--url", f"http://127.0.0.1:{unanswered.getsockname()[1]}")


@contextmanager
def pipe_as_standard_input(text):
    (reader, writer), before = os.pipe(), os.dup(0)
    os.write(writer, text)
    os.dup2(reader, 0)
    try:
        yield
    finally:
        os.dup2(before, 0)
        for descriptor in (reader, writer, before):
            os.close(descriptor)


@pytest.mark.parametrize(
    ("line", "text", "command"),
    [
        ("m", b"Hi", "answer"),
        ("m --tp 2", b"", "serve"),
        ("m --max-new 5", b"", "answer"),
        ("m --port 0", b"Hi", "serve"),
        ("serve m", b"Hi", "serve"),
    ],
)
def test_a_pipe_is_a_prompt_but_a_program_can_still_start_a_server(line, text, command):
    with pipe_as_standard_input(text):
        assert Arguments(line.split()).command == command


def test_on_a_terminal_one_answer_runs_to_the_end_of_the_context(qwen):
    flags = ["--device", "cpu", "--prompt-ids", "1,2", "--ignore-eos", "--max-context", "140"]
    with on_terminal(qwen, *flags) as terminal:
        terminal.expect("The reply was cut after 138 tokens; the context is full")


@pytest.mark.parametrize(("head", "end"), [("", "\n\n"), ("```\n", "\n"), ("a|b\n-|-\n", "|x\n")])
def test_a_long_reply_is_drawn_whole_at_a_cost_in_proportion(head, end, monkeypatch):
    def counting(parser, text, parse=Parser.parse):
        parsed.append(len(text))
        return parse(parser, text)

    parsed, lines = [], [f"word{n}" + "y" * 50 + end for n in range(200)]
    monkeypatch.setattr(Parser, "parse", counting)
    writer = MarkdownWriter(Console(file=(screen := io.StringIO()), width=40))
    for piece in (head, *lines):
        writer.write(piece)
    writer.finish()
    assert re.findall(r"word(\d+)", screen.getvalue()) == [str(n) for n in range(200)]
    assert screen.getvalue().count("y") == 50 * 200
    # Parsing everything each time would be 100 times the text's length.
    assert sum(parsed) < 25 * len("".join(lines))
