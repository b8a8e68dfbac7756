"""The Prometheus metrics that workers and gateways have in common. It needs either's extra."""

from collections.abc import Callable, Iterable

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tokenspool.schemas.ledger.overview import ModelOverview

SECONDS_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 1800)


class QueueCollector(Collector):
    """The values come from Redis, so everyone who reports a model reports the same ones."""

    def __init__(self, queues: Callable[[], Iterable[ModelOverview]]) -> None:
        self._queues = queues

    def collect(self) -> list[Metric]:
        def gauge(name: str, help: str, *labels: str) -> GaugeMetricFamily:
            return GaugeMetricFamily(f"tokenspool_{name}", help, labels=["model", *labels])

        depth = gauge("queued_jobs", "Jobs that wait for a worker.", "priority")
        age = gauge("queue_age_seconds", "The oldest queued job's wait.")
        leased = gauge("leased_jobs", "Jobs that a worker holds, though it may have died.")
        workers = gauge("ready_workers", "Workers that take jobs.")
        for queue in self._queues():
            for priority, count in [*queue.queued.items(), ("takeover", queue.resuming)]:
                depth.add_metric([queue.model, priority], count)
            age.add_metric([queue.model], queue.oldest or 0)
            leased.add_metric([queue.model], queue.running)
            workers.add_metric([queue.model], sum(worker.ready for worker in queue.workers))
        return [depth, age, leased, workers]
