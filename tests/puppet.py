"""The real HTTP layer on an engine whose every token a test supplies, at the moment it chooses."""

import dataclasses
import socket
import threading
from contextlib import contextmanager, suppress
from queue import SimpleQueue
from types import SimpleNamespace

import uvicorn

from capyflash.engine.monitor import CacheUse, CardMemory
from capyflash.engine.request import FinishReason, Outcome
from capyflash.errors import RequestError
from capyflash.runtime.settings import Settings
from capyflash.server.app import create_app
from tests.frontend.loading import load_frontend
from tests.server.harness import MODEL, scripted_server

# It shows the whole of every message, so that a test can read what was sent.
TEMPLATE = """\
{%- for message in messages %}
    {{- '<|im_start|>' ~ message.role ~ '\\n' }}
    {%- if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}
    {%- set content = message.content %}
    {%- for part in ([{'text': content}] if content is string else content) %}
        {{- part.text if 'text' in part else '<|vision_start|><|image_pad|><|vision_end|>' }}
    {%- endfor %}
    {{- '<|im_end|>' }}
{%- endfor %}
{{- '<|im_start|>assistant\\n' ~ ('' if enable_thinking is false else '<think>\\n') }}"""
_PATIENCE_SECONDS = 120


class Reply:
    """One request. Its reply starts inside the reasoning, unless thinking was turned off."""

    def __init__(self, request, tokenizer):
        self.request, self._tokenizer = request, tokenizer
        self.prompt = tokenizer.decode(request.prompt)
        self.cancelled = threading.Event()
        self._outcome = Outcome(FinishReason.CANCELLED, [], len(request.prompt), 0, 0.5, 0.25)
        self._ended = False

    @property
    def turns(self):
        """Each message of the prompt, as "role: text"."""
        turns = self.prompt.replace("<|im_start|>", "").split("<|im_end|>")[:-1]
        return [turn.replace("\n", ": ", 1) for turn in turns]

    def read_prompt(self, done, cached=0):
        self._outcome.cached_tokens = cached
        self.request.listener.prefilled(done, cached)
        return self

    def say(self, markup):
        for token in self._tokenizer.encode_markup(markup):
            self._outcome.token_ids.append(token)
            self.request.listener.token(token, None)
        return self

    def end(self, reason=FinishReason.STOP_TOKEN):
        if not self._ended:
            self._ended, self._outcome.finish_reason = True, reason
            self.request.listener.finished(self._outcome)
        return self

    def answer(self, text):
        return self.say(f"</think>{text}").end()


class PuppetCore:
    def __init__(self, tokenizer):
        self.max_context, self.settings = 100_000, Settings(model=MODEL)
        self.replies = []
        self.totals = {"output_tokens": 0, "drafted": 0, "accepted": 0}
        self.running = self.waiting = 0
        self.monitor = SimpleNamespace(
            cards=[CardMemory(f"card {n}", 8 * 2**30, 4 * 2**30, 2**29, 15 * 2**30) for n in "AB"],
            cache_use=lambda: CacheUse(capacity=4096, running=1024, kept=512),
            totals=lambda: self.totals,
        )
        self._tokenizer, self._arrivals = tokenizer, SimpleQueue()

    def next_reply(self):
        return self._arrivals.get(timeout=_PATIENCE_SECONDS)

    def submit(self, request):
        if len(request.prompt) >= self.max_context:
            raise RequestError("prompt is too long", "context_length_exceeded")
        self.replies.append(reply := Reply(request, self._tokenizer))
        self._arrivals.put(reply)

    def cancel(self, request):
        for reply in self.replies:
            if reply.request is request:
                reply.end(FinishReason.CANCELLED).cancelled.set()

    def load(self):
        return SimpleNamespace(running=self.running, waiting=self.waiting, kv_usage=0.0)


class PuppetServer:
    """It can go down and come back on its port, and it keeps its workers meanwhile."""

    def __init__(self, service):
        self.service, self.port, self._http = service, 0, None
        self.reset()

    def reset(self):
        self.stop()
        self.core = self.service.manager.core = PuppetCore(self.service.frontend.tokenizer)
        self.restart()

    def restart(self, api_key=None, loading=False, model_id=MODEL):
        self.stop()
        settings = dataclasses.replace(self.service.settings, api_key=api_key)
        self.app = create_app(settings, self.service.ledger, on_loopback=True)
        if not loading:
            self.app.state.service = dataclasses.replace(self.service, model_id=model_id)
        listener = socket.create_server(("127.0.0.1", self.port))
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.port = listener.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        config = uvicorn.Config(self.app, log_config=None, lifespan="off", ws="none")
        self._http = uvicorn.Server(config)
        self._thread = threading.Thread(target=self._http.run, args=([listener],), daemon=True)
        self._thread.start()

    def stop(self):
        """Drops open connections, as a crash would."""
        while self._http and self._thread.is_alive():  # A browser reconnects meanwhile.
            self._http.should_exit = True
            for connection in [*self._http.server_state.connections]:
                with suppress(RuntimeError):  # The loop has closed.
                    connection.loop.call_soon_threadsafe(connection.transport.abort)
            self._thread.join(0.02)


@contextmanager
def puppet_server(byte_model):
    """`byte_model` is a folder from `write_qwen`, whose tokens are bytes."""
    with scripted_server(load_frontend(byte_model, TEMPLATE, vision=True)) as scripted:
        server = PuppetServer(scripted.app.state.service)
        try:
            yield server
        finally:
            server.stop()
