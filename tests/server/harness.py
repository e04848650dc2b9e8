"""Loopback servers for tests: the real command, and the HTTP layer on a scripted engine."""

import json
import re
import socket
import textwrap
import threading
from collections import deque
from contextlib import closing, contextmanager
from types import SimpleNamespace

import anthropic
import httpx
import openai

from bench.server import importing_from, launched
from bench.server import wait_for as wait_for
from capyflash.engine.request import FinishReason, Outcome
from capyflash.server.app import create_app
from capyflash.server.body import Receiver
from capyflash.server.connections import HttpServer
from capyflash.server.model_manager import ModelManager
from capyflash.server.records import Ledger
from capyflash.server.service import Service
from capyflash.server.settings import ServerSettings
from capyflash.server.store import ResponseStore
from capyflash.server.workers import Workers

MODEL = "test/model"


class Clients:
    def __init__(self, port, key=None):
        self.port, self.url = port, f"http://127.0.0.1:{port}"
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=240, trust_env=False)
        common = {"api_key": key or "unused", "max_retries": 0, "timeout": 240}
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", **common)
        self.anthropic = anthropic.Anthropic(base_url=self.url, **common)

    def post(self, path, **body):
        return self.http.post(path, content=json.dumps(body))

    def events(self, path, **body):
        """The JSON of each server-sent event."""
        response = self.post(path, stream=True, **body)
        assert response.status_code == 200, response.text
        return [json.loads(data) for data in re.findall("^data: ({.*)$", response.text, re.M)]

    def metrics(self):
        lines = re.findall(r"^\w+:(\w+) (\S+)$", self.http.get("/metrics").text, re.M)
        return {name: float(value) for name, value in lines}

    def wait_for_load(self, running, waiting):
        def load(metrics):
            return metrics["requests_processing"], metrics["requests_deferred"]

        wait_for(lambda: load(self.metrics()) == (running, waiting))

    def open_request(self, path, tiny_window=False, **body):
        """A socket with a request on it, to be read slowly or dropped."""
        data, connection = json.dumps(body).encode(), socket.socket()
        if tiny_window:  # Otherwise the kernel would hold megabytes for a client that never reads.
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 256)
        connection.connect(("127.0.0.1", self.port))
        key = self.http.headers.get("Authorization", "none")
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nAuthorization: {key}\r\n"
        connection.sendall(f"{head}Content-Length: {len(data)}\r\n\r\n".encode() + data)
        return connection


@contextmanager
def real_server(model, folder, *flags, key=None, ready="Serving", **options):
    with launched(model, folder, "--device", "cpu", "--model-id", MODEL, *flags, **options) as real:
        real.wait_for_log(ready)
        server = Clients(real.port, key)
        server.real, server.folder = real, folder
        server.process, server.log = real.process, real.log
        yield server


def running_first(code, folder):
    """An environment in which every Python process starts by running `code`."""
    (folder / "sitecustomize.py").write_text(textwrap.dedent(code))
    return importing_from(folder)


class ScriptedCore:
    """Says what a test has told it to, so that replies can be ones that no small model gives."""

    max_context = 100_000
    settings = SimpleNamespace(max_concurrency=4)

    def __init__(self, tokenizer):
        self._tokenizer = tokenizer
        self._scripts = deque()
        self.requests = []

    def say(self, markup, cached=0):
        self._scripts.append((self._tokenizer.encode_markup(markup), cached))

    @property
    def prompt(self):
        return self._tokenizer.decode(self.requests[-1].prompt)

    def submit(self, request):
        self.requests.append(request)
        tokens, cached = self._scripts.popleft() if self._scripts else ([], 0)
        outcome = Outcome(FinishReason.OUTPUT_LIMIT, [], len(request.prompt), cached, 0.5, 0.25)
        request.listener.prefilled(cached, cached)
        for token in tokens[: request.max_new]:
            outcome.token_ids.append(token)
            if request.listener.token(token, None) and request.listener_stops:
                outcome.finish_reason = FinishReason.STOP_STRING
                break
            if token in request.stop_tokens:
                outcome.finish_reason = FinishReason.STOP_TOKEN
        request.listener.finished(outcome)

    def cancel(self, request):
        pass

    def load(self):
        return SimpleNamespace(running=0, waiting=0, kv_usage=0.0)


@contextmanager
def scripted_server(frontend, port=0, **settings):
    settings, ledger = ServerSettings(version="test", **settings), Ledger(None)
    core, app = ScriptedCore(frontend.tokenizer), create_app(settings, ledger, on_loopback=True)
    store = ResponseStore(settings.response_store_max_records, 2**20)
    with (
        socket.create_server(("127.0.0.1", port)) as listener,
        closing(Workers(frontend.files, frontend.policy, settings)) as workers,
    ):
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        manager = ModelManager(lambda _: core, None, lambda: None)
        parts = (manager, frontend, Receiver(settings), workers, store, ledger)
        app.state.service = Service(settings, MODEL, 0, *parts)
        ledger.workers = workers
        http = HttpServer(app, listener)
        thread = threading.Thread(target=http.run, daemon=True)
        thread.start()
        server = Clients(listener.getsockname()[1])
        server.core, server.app, server.workers = core, app, workers
        try:
            yield server
        finally:
            http.should_exit = True
            thread.join()
