"""What a worker has done, for its log, its metrics and what it says of itself."""

import logging
import time
from collections import Counter, deque
from typing import NamedTuple

import msgpack

from tokenspool.worker.handoff import PRIORITY_NAMES
from tokenspool.worker.metrics import Metrics

logger = logging.getLogger(__name__)

_RECENT_SECONDS = 10


class _Totals(NamedTuple):
    at: float
    tokens: int
    first_starts: int
    waited: float


class Activity:
    def __init__(self, model: str, metrics: Metrics) -> None:
        self.started = self.finished = self.tokens = 0  # Takeovers count as started.
        self._model, self._metrics = model, metrics
        self._first_starts, self._waited = 0, 0.0
        self._began = time.monotonic()
        self._history = deque([self._totals()])

    @property
    def uptime(self) -> float:
        return time.monotonic() - self._began

    def claimed(self, queued: float, *, takeover: bool) -> None:
        self.started += 1
        if not takeover:
            self._first_starts, self._waited = self._first_starts + 1, self._waited + queued

    def ended(self, endings: Counter[tuple[str, int, str]]) -> None:
        """By finish reason, priority and error code."""
        for (reason, priority, code), count in endings.items():
            self.finished += count
            labels = self._model, reason, PRIORITY_NAMES[priority], code
            self._metrics.finished.labels(*labels).inc(count)

    def failed(self, id: str, tenant: str | None, code: str) -> None:
        _log_failure(id, self._model, tenant, code)

    def failed_in_redis(self, notes: list[bytes]) -> None:
        """Jobs of any model that the ledger has failed. It tells only one worker of each."""
        for note in map(msgpack.unpackb, notes):
            _log_failure(note["id"], note["model"], note.get("tenant"), note["code"])
            labels = note["model"], "error", note["priority"], note["code"]
            self._metrics.finished.labels(*labels).inc()

    def recent(self) -> dict[str, float | None]:
        """For `WorkerOverview`. Call it at each renewal."""
        self._history.append(now := self._totals())
        while len(self._history) > 2 and self._history[1].at < now.at - _RECENT_SECONDS:
            self._history.popleft()
        then = self._history[0]
        starts = now.first_starts - then.first_starts
        return {
            "tokens_per_second": round((now.tokens - then.tokens) / max(now.at - then.at, 1), 1),
            "wait": round((now.waited - then.waited) / starts, 3) if starts else None,
        }

    def _totals(self) -> _Totals:
        return _Totals(time.monotonic(), self.tokens, self._first_starts, self._waited)


def _log_failure(id: str, model: str, tenant: str | None, code: str) -> None:
    """Never the error's message, which may quote the job."""
    logger.info("job %r failed: code=%s model=%r tenant=%s", id, code, model, tenant or "-")
