"""Prometheus metrics, and the health check."""

import bisect
import contextlib
import itertools
import math
import threading
import time
from collections.abc import Iterator, Sequence
from http.server import ThreadingHTTPServer

from prometheus_client import CollectorRegistry, Counter, Gauge, MetricsHandler
from prometheus_client.core import HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString
from redis import Redis

from tokenspool.schemas import ledger
from tokenspool.schemas.errors import SetupError
from tokenspool.schemas.ledger.failures import CALL_ERRORS
from tokenspool.schemas.ledger.overview import OVERVIEW, ModelOverview, read_overview
from tokenspool.schemas.metrics import SECONDS_BUCKETS, QueueCollector
from tokenspool.worker.handoff import PRIORITY_NAMES

_TOKEN_BUCKETS = (0.0025, 0.005, 0.01, 0.015, 0.025, 0.04, 0.06, 0.1, 0.15, 0.25, 0.5, 1, 2.5, 10)
_ENGINE_COUNTS = {  # Each is a field of the engine's `Load`.
    "prompt_tokens": "Prompt tokens processed.",
    "generated_tokens": "Tokens generated.",
    "drafted_tokens": "Draft tokens that a step checked.",
    "accepted_tokens": "Drafted tokens that were right.",
    "cache_queried_tokens": "Prompt tokens that were looked up in the prefix cache.",
    "cached_tokens": "Prompt tokens that came from the prefix cache.",
    "preemptions": "Sequences that were preempted, for a higher priority or for lack of pages.",
}


class SecondsByPriority(Collector):
    """A histogram. prometheus_client's takes one value a call, and is too slow for every token."""

    def __init__(self, name: str, help: str, model: str, buckets: Sequence[float]) -> None:
        self._name, self._help, self._model = name, help, model
        self._bounds = [*buckets, math.inf]
        self._counts = [[0] * len(self._bounds) for _ in PRIORITY_NAMES]
        self._sums = [0.0 for _ in PRIORITY_NAMES]

    def observe(self, priority: int, seconds: float, times: int) -> None:
        self._counts[priority][bisect.bisect_left(self._bounds, seconds)] += times
        self._sums[priority] += seconds * times

    def collect(self) -> list[Metric]:
        family = HistogramMetricFamily(self._name, self._help, labels=["model", "priority"])
        bounds = [*map(floatToGoString, self._bounds)]
        for priority, counts, total in zip(PRIORITY_NAMES, self._counts, self._sums, strict=True):
            buckets = [*zip(bounds, itertools.accumulate(counts), strict=True)]
            family.add_metric([self._model, priority], buckets, total)
        return [family]


class Metrics:
    def __init__(self, redis: Redis, model: str) -> None:
        self.healthy_until = 0.0  # On the monotonic clock, so a stuck worker turns unhealthy.
        self._registry = registry = CollectorRegistry()
        registry.register(QueueCollector(lambda: _own_queue(redis, model)))

        def counter(name: str, help: str) -> Counter:
            return Counter(f"tokenspool_{name}", help, ["model"], registry=registry).labels(model)

        def gauge(name: str, help: str) -> Gauge:
            return Gauge(f"tokenspool_{name}", help, ["model"], registry=registry).labels(model)

        def histogram(name: str, help: str, buckets: Sequence[float]) -> SecondsByPriority:
            registry.register(made := SecondsByPriority(f"tokenspool_{name}", help, model, buckets))
            return made

        self.finished = Counter(
            "tokenspool_finished_jobs",
            "Jobs that ended here, and failures in Redis that this worker was told of.",
            ["model", "finish_reason", "priority", "code"],
            registry=registry,
        )
        self.engine = {name: counter(name, help) for name, help in _ENGINE_COUNTS.items()}
        self.takeovers = counter("takeovers", "Started jobs that this worker went on with.")
        self.engine_restarts = counter("engine_restarts", "Engine processes that died or hung.")
        self.running = gauge("running_jobs", "Jobs that this worker holds.")
        self.kv_use = gauge("kv_use_ratio", "The share of KV pages that running jobs hold.")
        self.since_step = gauge("seconds_since_last_step", "It also grows while there is no job.")
        self.first_token = histogram(
            "first_token_seconds", "From submission to the first chunk.", SECONDS_BUCKETS
        )
        self.between_tokens = histogram(
            "time_between_tokens_seconds", "A chunk's wait, shared by its tokens.", _TOKEN_BUCKETS
        )

    def serve(self, host: str, port: int) -> None:
        metrics = self

        class Handler(MetricsHandler):
            registry = self._registry
            timeout = 10

            def do_GET(self) -> None:
                if self.path.partition("?")[0] == "/metrics":
                    super().do_GET()
                elif self.path == "/health":
                    self.send_response(200 if time.monotonic() < metrics.healthy_until else 503)
                    self.end_headers()
                else:
                    self.send_error(404)

        try:
            server = ThreadingHTTPServer((host, port), Handler)
        except OSError as error:
            raise SetupError(f"cannot serve metrics on {host}:{port}: {error.strerror}") from None
        threading.Thread(target=server.serve_forever, args=(3600,), daemon=True).start()


def _own_queue(redis: Redis, model: str) -> Iterator[ModelOverview]:
    with contextlib.suppress(*CALL_ERRORS):  # No value is better than a zero, to an autoscaler.
        models = read_overview(ledger.accepted(*ledger.execute(redis, [OVERVIEW])))
        yield models.get(model) or ModelOverview(model)
