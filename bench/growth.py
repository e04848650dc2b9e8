"""python -m bench.growth MODEL_FOLDER: the frontend's cost at a usual size and at ten times it.

Needs only the model's tokenizer and template. Time is the processor's, the least of three runs.
Memory is the peak of Python's own, which leaves out the tokenizer's and the decoders'.
"""

import argparse
import base64
import gc
import io
import json
import os
import time
import tracemalloc
from collections.abc import Callable
from functools import partial
from typing import Any

from PIL import Image

from capyflash.api import describe
from capyflash.engine.request import FinishReason, Outcome
from capyflash.frontend.options import Policy
from capyflash.frontend.prepare import Frontend
from capyflash.runtime.settings import Settings
from capyflash.server import jobs
from capyflash.server.body import parse_body
from capyflash.server.protocols.base import Context, Protocol
from capyflash.server.protocols.chat import CHAT
from capyflash.server.protocols.messages import MESSAGES
from capyflash.server.protocols.responses import RESPONSES
from capyflash.server.settings import ServerSettings

Json = dict[str, Any]
Work = Callable[[], object]

LINE = 'if (a < b) { print("café"); }  // The quick brown fox jumps.\n'
SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}, "rows": {"type": "array"}}}
TOOL = {"name": "write", "parameters": SCHEMA, "input_schema": SCHEMA}
GO = {"role": "user", "content": "Go"}


def user(content: object) -> Json:
    return {"role": "user", "content": content}


def chat_history(turns: int) -> Json:
    call = {"role": "assistant", "tool_calls": [{"name": "write", "arguments": {"text": LINE}}]}
    return {"messages": [GO, *[call, {"role": "tool", "content": LINE * 5}] * turns]}


def messages_history(turns: int) -> Json:
    call = {"type": "tool_use", "name": "write", "input": {"text": LINE}}
    result = user([{"type": "tool_result", "content": LINE * 5}])
    return {"messages": [GO, *[{"role": "assistant", "content": [call]}, result] * turns]}


def responses_history(turns: int, calls: int = 1) -> Json:
    items = [
        {"type": kind, "call_id": f"{turn}.{call}", "name": "write", "output": LINE}
        for turn in range(turns)
        for kind in ("function_call", "function_call_output")
        for call in range(calls)
    ]
    return {"input": [GO, *items]}


def pictures(count: int) -> Json:
    parts = []
    for shade in range(count):
        Image.new("RGB", (1280, 720), (shade, 0, 0)).save(file := io.BytesIO(), "PNG")
        uri = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
        parts.append({"type": "image_url", "image_url": uri})
    return {"messages": [user(parts)]}


def written_call(key: str, value: str) -> str:
    parameter = f"<parameter={key}>\n{value}\n</parameter>"
    return f"<tool_call>\n<function=write>\n{parameter}\n</function>\n</tool_call>"


REQUESTS: dict[str, tuple[Protocol, int, Callable[[int], Json]]] = {
    "prompt, lines": (CHAT, 1000, lambda n: {"messages": [user(LINE * n)]}),
    "prompt, letters of one word": (CHAT, 60_000, lambda n: {"messages": [user("ab" * (n // 2))]}),
    "prompt, spaces": (CHAT, 60_000, lambda n: {"messages": [user(f"a{' ' * n}a")]}),
    "prompt, tools": (CHAT, 100, lambda n: {"messages": [GO], "tools": [TOOL] * n}),
    "Chat history, turns": (CHAT, 200, chat_history),
    "Messages history, turns": (MESSAGES, 200, messages_history),
    "Responses history, turns": (RESPONSES, 200, responses_history),
    "Responses history, calls in a turn": (RESPONSES, 200, partial(responses_history, 1)),
    "history, kept 720p pictures": (CHAT, 8, pictures),
}
REPLIES: dict[str, tuple[int, Callable[[int], str]]] = {
    "text, lines": (250, lambda n: f"</think>{LINE * n}"),
    "reasoning, lines": (250, lambda n: LINE * n),
    "text, blank lines": (8000, lambda n: "</think>a" + "\n" * n),
    "reasoning, blank lines": (8000, lambda n: "a" + "\n" * n),
    "string argument, lines": (250, lambda n: "</think>" + written_call("text", LINE * n)),
    "array argument, lines": (
        250,
        lambda n: "</think>" + written_call("rows", json.dumps([LINE] * n, ensure_ascii=False)),
    ),
    "call in reasoning, lines": (250, lambda n: written_call("text", LINE * n)),
    "calls": (100, lambda n: "</think>" + written_call("text", LINE) * n),
}


def read_request(frontend: Frontend, protocol: Protocol, body: bytes) -> jobs.Batch:
    fields = parse_body(body, False, ServerSettings(version=""))
    return jobs.prepare(frontend, fields, protocol, Context("model", max_context=2**20))


def stream_reply(frontend: Frontend, protocol: Protocol, tokens: list[int]) -> None:
    body = {"messages": [GO], "input": "Go", "tools": [TOOL], "stream": True, "stop": "STOP"}
    batch = read_request(frontend, protocol, json.dumps(body).encode())
    [task], writer = batch.tasks, batch.writer

    def send(events: Any) -> None:
        for event in events:
            writer.encode(writer.hear(0, event))

    listener = task.request(frontend.tokenizer, send, None).listener
    for token in tokens:
        listener.token(token, None)
    listener.finished(Outcome(FinishReason.STOP_TOKEN, tokens, len(task.prompt), 0, 1.0, 1.0))
    writer.encode(writer.end())


def cost(work: Work) -> tuple[float, float]:
    """Milliseconds and MiB."""
    times = []
    for _ in range(3):
        gc.collect()
        started = time.process_time()
        work()
        times.append(time.process_time() - started)
    tracemalloc.start()
    work()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return 1000 * min(times), peak / 2**20


def compare(name: str, usual: int, work_at: Callable[[int], Work]) -> None:
    (ms, mib), (more_ms, more_mib) = cost(work_at(usual)), cost(work_at(10 * usual))
    times = f"{ms:8.1f} {more_ms:8.1f} ms {more_ms / ms:5.1f}x"
    memory = f"{mib:7.2f} {more_mib:7.2f} MiB {more_mib / mib:5.1f}x"
    print(f"{name:<44}{usual:>7} {times} {memory}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.growth", description=__doc__)
    parser.add_argument("model")
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # As in the server's workers.
    _, files = describe(Settings(model=parser.parse_args().model), None)
    frontend = Frontend(files, Policy(vision=True))
    gc.freeze()  # Or each collection would walk torch's objects, which no worker has.

    def request(protocol: Protocol, body: Callable[[int], Json], size: int) -> Work:
        return partial(read_request, frontend, protocol, json.dumps(body(size)).encode())

    def reply(protocol: Protocol, markup: Callable[[int], str], size: int) -> Work:
        return partial(stream_reply, frontend, protocol, frontend.encode(markup(size)))

    for name, (protocol, usual, body) in REQUESTS.items():
        compare(name, usual, partial(request, protocol, body))
    for name, (usual, markup) in REPLIES.items():
        compare(f"Chat reply, {name}", usual, partial(reply, CHAT, markup))
    usual, markup = REPLIES["text, lines"]
    for name, protocol in (("Messages", MESSAGES), ("Responses", RESPONSES)):
        compare(f"{name} reply, text, lines", usual, partial(reply, protocol, markup))


if __name__ == "__main__":
    main()
