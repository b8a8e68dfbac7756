"""Prometheus metrics, and the health check."""

import contextlib
import threading
import time
from collections.abc import Iterator
from http.server import ThreadingHTTPServer

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, MetricsHandler
from redis import Redis

from tokenspool.schemas import ledger
from tokenspool.schemas.errors import SetupError
from tokenspool.schemas.ledger.failures import CALL_ERRORS
from tokenspool.schemas.ledger.overview import OVERVIEW, ModelOverview, read_overview
from tokenspool.schemas.metrics import SECONDS_BUCKETS, QueueCollector

_ENGINE_COUNTS = {  # Each is a field of the engine's `Load`.
    "prompt_tokens": "Prompt tokens processed.",
    "generated_tokens": "Tokens generated.",
    "drafted_tokens": "Draft tokens that a step checked.",
    "accepted_tokens": "Drafted tokens that were right.",
    "cache_queried_tokens": "Prompt tokens that were looked up in the prefix cache.",
    "cached_tokens": "Prompt tokens that came from the prefix cache.",
    "preemptions": "Sequences that were preempted, for a higher priority or for lack of pages.",
}


class Metrics:
    def __init__(self, redis: Redis, model: str) -> None:
        self.healthy_until = 0.0  # On the monotonic clock, so a stuck worker turns unhealthy.
        self._registry = registry = CollectorRegistry()
        registry.register(QueueCollector(lambda: _own_queue(redis, model)))

        def counter(name: str, help: str, *labels: str) -> Counter:
            return Counter(f"tokenspool_{name}", help, labels, registry=registry)

        def gauge(name: str, help: str) -> Gauge:
            return Gauge(f"tokenspool_{name}", help, registry=registry)

        self.finished = counter("finished_jobs", "Jobs that ended here.", "finish_reason")
        self.engine = {name: counter(name, help) for name, help in _ENGINE_COUNTS.items()}
        self.takeovers = counter("takeovers", "Started jobs that this worker went on with.")
        self.engine_restarts = counter("engine_restarts", "Engine processes that died or hung.")
        self.running = gauge("running_jobs", "Jobs that this worker holds.")
        self.kv_use = gauge("kv_use_ratio", "The share of KV pages that running jobs hold.")
        self.first_token = Histogram(
            "tokenspool_first_token_seconds",
            "From submission to the first chunk.",
            buckets=SECONDS_BUCKETS,
            registry=registry,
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
