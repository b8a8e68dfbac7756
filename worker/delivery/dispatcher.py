"""A worker's main loop: jobs from the intake to the engine, chunks from the engine to the ledger.

One thread owns all state and sleeps until something happens. Whatever piles up during a call to
Redis goes into the next call, so the busier a worker is, the less each job costs it.

The loop only connects its parts. `Admission` says how many jobs to take, and `Suspects` when each
may start. `Leases` owns them, and `Outbox` publishes. `Supervisor` keeps an engine running, and
`Outages` says when to try Redis again.
"""

import logging
import math
import select
import time
from collections.abc import Iterable

from redis import Redis

from tokenspool.schemas import failures, ledger
from tokenspool.schemas.errors import LedgerError
from tokenspool.worker.delivery.admission import Admission
from tokenspool.worker.delivery.connection import CALL_ERRORS
from tokenspool.worker.delivery.engine_process import EngineDied, EngineProcess
from tokenspool.worker.delivery.inbox import Inbox, drain
from tokenspool.worker.delivery.intake import Intake
from tokenspool.worker.delivery.leases import LEASE, TICK, Leases
from tokenspool.worker.delivery.metrics import Metrics
from tokenspool.worker.delivery.outages import Outages
from tokenspool.worker.delivery.outbox import Outbox
from tokenspool.worker.delivery.supervisor import Supervisor
from tokenspool.worker.delivery.suspects import Suspects
from tokenspool.worker.settings import WorkerSettings

logger = logging.getLogger(__name__)

_LAST_CHUNKS_SECONDS = 2  # How long a worker that is stopping goes on publishing.


class Dispatcher:
    def __init__(
        self,
        redis: Redis,
        model: str,
        settings: WorkerSettings,
        engine: EngineProcess,
        inbox: Inbox,
        metrics: Metrics,
    ) -> None:
        self._redis, self._engine, self._inbox, self._metrics = redis, engine, inbox, metrics
        self._intake = Intake(redis, settings.redis, model, inbox)
        self._admission = Admission()
        self._suspects = Suspects()
        self._outbox = Outbox(redis)
        self._leases = Leases(redis, self._outbox, model, settings, metrics)
        self._supervisor = Supervisor(engine, model, settings.step_timeout, metrics)
        self._outages = Outages()
        self._offered: list[str] = []  # Ids of started jobs that wait for our weights.
        self._tick_at = 0.0

    def run(self) -> int:
        """Serve until told to stop. Returns the exit status."""
        try:
            while self._inbox.exit_status is None:
                self._wait()
                try:
                    self._hear_engine()
                    self._drop(drain(self._inbox.cancelled))
                    self._talk_to_redis()
                except EngineDied as death:
                    self._restart_engine(death)
                self._engine.pipe.flush(wait=False)
                load, now = self._engine.load, time.monotonic()
                self._intake.allow(self._admission.to_pop(self._room(), load, now))
        except LedgerError as error:
            logger.error("%s; stopping, since trying again would fail again", error)
            return 1
        finally:
            self._leave()
        return self._inbox.exit_status

    def _wait(self) -> None:
        pipe, bell = self._engine.pipe, self._inbox.bell
        if self._outages.retry_at:
            until = self._outages.retry_at
        elif self._outbox.has_chunks or self._outbox.returns or self._leases.incomplete:
            until = 0
        else:
            until = min(self._admission.wake_at or math.inf, self._tick_at)
        timeout = max(until - time.monotonic(), 0)
        writers = [pipe.socket] if pipe.unsent else []
        if bell in select.select([pipe.socket, bell], writers, [], timeout)[0]:
            bell.recv(4096)

    def _room(self) -> int:
        """A worker whose link to Redis cannot keep up leaves new jobs to others."""
        profile, leases = self._supervisor.profile, self._leases
        lagging = self._outages.retry_at or self._outbox.behind or leases.incomplete
        if lagging or not (profile and self._supervisor.ready):
            return 0
        room = self._admission.room(profile, self._engine.load, len(leases.held), time.monotonic())
        return self._suspects.limit(room)

    def _running(self) -> int:
        """How many of our jobs the engine has."""
        return len(self._leases.held) - len(self._leases.incomplete) - len(self._suspects.waiting)

    def _drop(self, keys: Iterable[str]) -> None:
        """Forget jobs that were cancelled, or that another worker has taken over."""
        for key in keys:
            if self._leases.drop(key):
                self._suspects.forget(key)
                self._engine.drop(key)

    # The engine

    def _hear_engine(self) -> None:
        was_ready = self._supervisor.ready
        chunks = self._supervisor.receive()
        self._leases.add(chunks)
        self._suspects.saw(chunks)
        if self._supervisor.ready and not was_ready:
            self._admission.new_engine(self._engine.load)
            self._tick_at = 0.0

    def _restart_engine(self, death: EngineDied) -> None:
        leases, count = self._leases, len(self._leases.held)
        self._supervisor.restart(death)
        logger.error("the engine %s; handing back %d jobs", death, count)
        # Jobs that the engine never saw are under no suspicion for its death.
        leases.hand_back(leases.incomplete)
        leases.hand_back(claim.assignment.key for claim in self._suspects.waiting)
        leases.hand_back(leases.held, crashed=True)
        self._suspects = Suspects()
        self._tick_at = 0.0

    # The ledger

    def _talk_to_redis(self) -> None:
        retry_at = self._outages.retry_at
        if retry_at and time.monotonic() < retry_at:
            return
        try:
            if retry_at:
                self._tick_at = 0.0
            # Any of these calls may take seconds on a slow link, so a renewal can follow each.
            for call in (self._outbox.publish, self._outbox.publish_part):
                self._tick_if_due()
                self._drop(call())
            self._outbox.hand_back()
            self._outages.ended()
            self._tick_if_due()
            self._claim()
            self._start_jobs()
            self._outbox.hand_back()
        except LedgerError:
            raise
        except CALL_ERRORS as error:
            self._outages.failed(error, time.monotonic())
            self._redis.connection_pool.disconnect(inuse_connections=False)
            self._metrics.healthy_until = 0

    def _claim(self) -> None:
        room, leases, profile = self._room(), self._leases, self._supervisor.profile
        ids = self._offered[:room] + self._intake.collect()
        del self._offered[:room]
        leases.decline(ids[room:])
        if ids[:room] and profile:
            free_bytes = self._admission.free_bytes(self._engine.load)
            self._suspects.waiting += leases.claim(ids[:room], profile, free_bytes)
            self._admission.claimed(leases.share, len(leases.held), time.monotonic())
        elif leases.incomplete:
            self._suspects.waiting += leases.read_on()

    def _start_jobs(self) -> None:
        running = self._running()
        while claim := self._suspects.due(running):
            assignment, takeover, suspicion = claim
            if suspicion and suspicion.crowd == 0:
                self._leases.isolate(assignment.key)
            self._suspects.started()
            self._engine.start(assignment)
            self._admission.sent(len(assignment.payload), len(assignment.token_ids))
            if takeover:
                self._metrics.takeovers.inc()
            running += 1

    def _tick_if_due(self) -> None:
        if (now := time.monotonic()) < self._tick_at:
            return
        self._tick_at = now + TICK
        # Redis may have come back with an older ledger, which it keeps while it is full.
        self._outbox.in_parts = ledger.load(self._redis)
        if (profile := self._supervisor.profile) is None:
            return
        ready, load, leases = self._supervisor.ready, self._engine.load, self._leases
        refused, self._offered = leases.renew(
            profile, ready=ready, room=self._room(), kv_use=load.kv_use
        )
        self._drop(refused)
        self._outages.renewed(now)
        leases.reap(owners_too=self._outages.is_steady(now))
        if load.stalled:
            keys = self._admission.pass_on(profile, load, leases.others(), now)
            leases.hand_back(keys)
            for key in keys:
                self._suspects.forget(key)
                self._engine.drop(key)
        self._metrics.healthy_until = now + LEASE if ready else 0
        self._metrics.running.set(len(leases.held))
        self._metrics.kv_use.set(load.kv_use)
        if not self._outages.retry_at:  # Retries come more often than once a second.
            self._supervisor.tick(has_jobs=self._running() > 0)

    def _leave(self) -> None:
        self._intake.stop()
        count, deadline = len(self._leases.held), time.monotonic() + _LAST_CHUNKS_SECONDS
        try:
            while self._outbox.has_chunks and time.monotonic() < deadline:
                self._outbox.publish()
                self._outbox.publish_part()
            self._leases.hand_back(self._leases.held)
            self._outbox.give_up_chunks()
            self._leases.decline(self._intake.collect())
            self._outbox.hand_back()
            self._leases.leave()
        except CALL_ERRORS as error:
            cause = failures.describe(error)
            logger.warning("%d jobs will go on when their leases end: %s", count, cause)
        else:
            if self._supervisor.profile:
                logger.info("stopped, and handed back %d jobs", count)
