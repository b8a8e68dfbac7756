"""The queues and the live workers on one Redis, as the ledger reports them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields

import msgpack

from tokenspool.schemas.ledger import call
from tokenspool.schemas.submission import Priority

OVERVIEW = call("overview")
_PRIORITIES: tuple[Priority, ...] = ("high", "normal", "low")


@dataclass(frozen=True, slots=True)
class WorkerOverview:
    """What a worker said of itself, at most a lease ago."""

    name: str  # host:pid:random
    ready: bool  # False while its engine restarts or its server is away, and while it drains.
    running: int
    max_jobs: int
    kv_use: float
    fingerprint: str
    dtype: str
    device: str
    backend: str
    context: int
    kv_tokens: int
    chat_template: bool  # Whether its model has one.
    revision: str | None = None  # Its `--revision`, if it has one.
    quantize: str | None = None  # Its `--quantize`, likewise.
    kind: str = "generate"  # Of the jobs that its model runs.
    images: bool = False  # Whether it takes them.
    adapters: Sequence[str] = ()  # The names of its LoRA adapters, up to a thousand.
    tokens_per_second: float = 0  # Generated or embedded, over the last ten seconds or so.
    wait: float | None = None  # Mean seconds in the queue, of the jobs that it started meanwhile.


@dataclass(frozen=True, slots=True)
class LoadingWorker:
    """One that has yet to load its model. It takes no jobs, and may still fail."""

    name: str
    seconds: float  # Since it started.


@dataclass(slots=True)
class ModelOverview:
    model: str
    queued: dict[Priority, int] = field(default_factory=lambda: dict.fromkeys(_PRIORITIES, 0))
    oldest: float | None = None  # Seconds that the oldest queued job has waited.
    running: int = 0  # Jobs that a worker holds.
    resuming: int = 0  # Started jobs that wait to be taken over.
    workers: list[WorkerOverview] = field(default_factory=list)
    loading: list[LoadingWorker] = field(default_factory=list)


def read_overview(reply: bytes) -> dict[str, ModelOverview]:
    """Decode the reply to `OVERVIEW`: each model that has a worker or an unfinished job."""
    report = msgpack.unpackb(reply)
    models = {
        queue["model"]: ModelOverview(
            model=queue["model"],
            queued={priority: queue["waiting"][priority] for priority in _PRIORITIES},
            oldest=queue["oldest"] / 1000 if "oldest" in queue else None,
            running=queue["running"],
            resuming=queue["waiting"]["takeover"],
        )
        for queue in report["queues"]
    }
    for worker in sorted(report["workers"], key=lambda worker: worker["name"]):
        known = {
            each.name: worker[each.name] for each in fields(WorkerOverview) if each.name in worker
        }
        model = models.setdefault(worker["model"], ModelOverview(worker["model"]))
        model.workers.append(WorkerOverview(**known))
    for worker in report.get("loading", ()):
        model = models.setdefault(worker["model"], ModelOverview(worker["model"]))
        model.loading.append(LoadingWorker(worker["name"], worker["loading"]))
    return dict(sorted(models.items()))
