"""What is kept about requests: log lines, the request log and metrics. None holds a user's text."""

import asyncio
import json
import logging
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import TextIO

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from capyflash.engine.request import Outcome
from capyflash.server.model_manager import ModelManager
from capyflash.server.protocols.base import new_id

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
    """The route's own pattern; the path is the client's text."""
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
    def __init__(self, request_log: TextIO | None) -> None:
        self._request_log = request_log
        self._totals = dict.fromkeys(_COUNTERS, 0.0)
        self.manager: ModelManager | None = None
        self.tokens_sent = 0

    def close(self, record: Record) -> None:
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
            yield GaugeMetricFamily("llamacpp:requests_deferred", "Waiting", load.waiting)

    async def log_throughput(self, seconds: float) -> None:
        while True:
            before = self.tokens_sent
            await asyncio.sleep(seconds)
            if self.manager is not None and (load := self.manager.core.load()).running:
                rate = (self.tokens_sent - before) / seconds
                figures = (rate, load.running, load.waiting, 100 * load.kv_usage)
                log.info("%.1f tok/s; %d running, %d waiting; KV %.0f%% full", *figures)

    def _append(self, file: TextIO, record: Record) -> None:
        entry = {
            "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
            "id": record.id,
            "route": record.route,
            "status": record.status,
            "error": record.error,
            "seconds": time.monotonic() - record.arrived,
            "finish_reasons": [outcome.finish_reason for outcome in record.outcomes],
        }
        try:
            print(json.dumps(entry | record.figures()), file=file, flush=True)
        except OSError as error:
            log.error("cannot write the request log: %s", error.strerror)


def _summary(outcome: Outcome) -> str:
    return (
        f"{outcome.prompt_tokens} prompt tokens ({outcome.cached_tokens} cached)"
        f" at {outcome.prefill_tok_s:.0f} tok/s, {len(outcome.token_ids)} output tokens"
        f" at {outcome.decode_tok_s:.1f} tok/s, {outcome.finish_reason}"
    )
