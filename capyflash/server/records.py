"""What is kept about requests: log lines, the request log and metrics. None holds a user's text."""

import asyncio
import json
import logging
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from capyflash.engine.request import Outcome
from capyflash.runtime.streams import BackgroundStream
from capyflash.server.model_manager import ModelManager
from capyflash.server.protocols.base import new_id

if TYPE_CHECKING:
    from capyflash.engine.core import Load
    from capyflash.server.workers import Workers

log = logging.getLogger(__name__)

# The names are those that dashboards for llama.cpp and NInfer already read.
_COUNTERS = {
    "computed_tokens": ("llamacpp:prompt_tokens", "Prompt tokens computed, not reused"),
    "prefill_seconds": ("llamacpp:prompt_seconds", "Time spent on prompts"),
    "output_tokens": ("llamacpp:tokens_predicted", "Output tokens"),
    "decode_seconds": ("llamacpp:tokens_predicted_seconds", "Time spent on output"),
    "requests": ("ninfer:requests", "Requests to generate"),
    "failures": ("ninfer:requests_failed", "Requests to generate that ended in an error"),
    "cached_tokens": ("ninfer:prefix_cache_hit_tokens", "Prompt tokens reused"),
    "drafted": ("ninfer:draft_tokens", "Tokens drafted"),
    "accepted": ("ninfer:draft_accepted_tokens", "Drafted tokens accepted"),
}


@dataclass
class Record:
    """One HTTP request, filled in as it goes."""

    id: str = field(default_factory=lambda: new_id("req_"))
    arrived: float = field(default_factory=time.monotonic)
    route: str | None = None
    """The route's pattern. The path itself is the client's text, so it is never logged."""
    status: int = 0
    error: str | None = None
    generates: bool = False
    outcomes: list[Outcome] = field(default_factory=list)

    def figures(self) -> dict[str, float]:
        total = Counter[str]()
        for outcome in self.outcomes:
            total.update(
                computed_tokens=outcome.prompt_tokens - outcome.cached_tokens,
                cached_tokens=outcome.cached_tokens,
                output_tokens=len(outcome.token_ids),
                drafted=outcome.drafted,
                accepted=outcome.accepted,
            )
        return {
            **total,
            "prefill_seconds": sum(outcome.prefill_seconds for outcome in self.outcomes),
            "decode_seconds": sum(outcome.decode_seconds for outcome in self.outcomes),
        }


class Ledger(Collector):
    def __init__(self, request_log: BackgroundStream | None) -> None:
        self._request_log = request_log
        self._totals = dict.fromkeys(_COUNTERS, 0.0)
        self.manager: ModelManager | None = None
        self.workers: Workers | None = None
        self.tokens_sent = 0
        self.internal_errors = 0

    def close(self, record: Record) -> None:
        self.internal_errors += record.error == "internal_error"
        if record.error is not None:
            log.warning("%s  %s  %d %s", record.id, record.route, record.status, record.error)
        for outcome in record.outcomes:
            log.info("%s  %s  %s", record.id, record.route, _summary(outcome))
        if record.generates:
            counts = {"requests": 1, "failures": record.error is not None}
            for name, value in (record.figures() | counts).items():
                self._totals[name] += value
        if self._request_log is not None and (record.generates or record.error):
            self._append(self._request_log, record)

    def collect(self) -> Iterator[Metric]:
        for key, (name, meaning) in _COUNTERS.items():
            yield CounterMetricFamily(name, meaning, self._totals[key])
        loaded = self.manager is not None and self.manager.loaded
        yield GaugeMetricFamily("capyflash:model_loaded", "1 if the model is loaded", loaded)
        if self.manager is not None:
            load = self.manager.core.load()
            yield GaugeMetricFamily("llamacpp:kv_cache_usage_ratio", "KV in use", load.kv_usage)
            yield GaugeMetricFamily("llamacpp:requests_processing", "Running", load.running)
            yield GaugeMetricFamily("llamacpp:requests_deferred", "Waiting", self._waiting(load))

    async def log_throughput(self, seconds: float) -> None:
        while True:
            before = self.tokens_sent
            await asyncio.sleep(seconds)
            if self.manager is not None and (load := self.manager.core.load()).running:
                rate = (self.tokens_sent - before) / seconds
                queue = f"{load.running} running, {self._waiting(load)} waiting"
                log.info(
                    "%s; %s; KV %.0f%% full", _progress(load, rate), queue, 100 * load.kv_usage
                )

    def _waiting(self, load: "Load") -> int:
        return load.waiting + (self.workers.waiting if self.workers else 0)

    def _append(self, file: BackgroundStream, record: Record) -> None:
        entry = {
            "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
            "id": record.id,
            "route": record.route,
            "status": record.status,
            "error": record.error,
            "seconds": time.monotonic() - record.arrived,
            "finish_reasons": [outcome.finish_reason for outcome in record.outcomes],
        }
        file.write(f"{json.dumps(entry | record.figures())}\n".encode())


def _progress(load: "Load", output_tok_s: float) -> str:
    output = f"{output_tok_s:.1f} tok/s"
    if (prefill := load.prefill) is None:
        return output
    percent = 100 * prefill.done // prefill.total
    prompt = f"reading a prompt, {prefill.done} of {prefill.total} tokens ({percent}%)"
    if prefill.tok_s:
        prompt += f" at {prefill.tok_s:.0f} tok/s"
    return f"{output}; {prompt}" if output_tok_s else prompt


def _summary(outcome: Outcome) -> str:
    return (
        f"{outcome.prompt_tokens} prompt tokens ({outcome.cached_tokens} cached)"
        f" at {outcome.prefill_tok_s:.0f} tok/s, {len(outcome.token_ids)} output tokens"
        f" at {outcome.decode_tok_s:.1f} tok/s, {outcome.finish_reason}"
    )
