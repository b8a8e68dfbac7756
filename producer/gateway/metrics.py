"""The gateway's Prometheus metrics: its requests, and the queues, with or without a worker."""

from collections.abc import Iterable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from tokenspool.schemas.ledger.overview import ModelOverview
from tokenspool.schemas.metrics import SECONDS_BUCKETS, QueueCollector

MEDIA_TYPE = "text/plain; version=0.0.4"


class GatewayMetrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        self.requests = Counter(
            "tokenspool_http_requests",
            "Requests that have ended.",
            ["method", "route", "status"],
            registry=registry,
        )
        self.seconds = Histogram(
            "tokenspool_http_request_seconds",
            "From a request's start to the end of its answer.",
            ["method", "route"],
            buckets=SECONDS_BUCKETS,
            registry=registry,
        )
        self.open = Gauge("tokenspool_http_open_requests", "Requests under way.", registry=registry)

    def text(self, queues: Iterable[ModelOverview]) -> bytes:
        return generate_latest(self._registry) + generate_latest(QueueCollector(lambda: queues))
