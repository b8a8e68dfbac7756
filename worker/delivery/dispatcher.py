"""A worker's main loop: jobs from the intake to the engine, chunks from the engine to the ledger.

One thread owns all state and sleeps until something happens. Whatever piles up during a call to
Redis goes into the next call, so the busier a worker is, the less each job costs it.

The loop only connects its parts. `Admission` says how many jobs to take, and `Bisection` when each
may start. `Leases` holds them, and `Outbox` publishes. `Supervisor` keeps an engine running, and
`Outages` says when to try Redis again. `Offers` holds the jobs that are on their way between
workers, and `Drain` says when to stop.
"""

import logging
import math
import select
import threading
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING

from redis import Redis

from tokenspool.schemas import ledger
from tokenspool.schemas.errors import LedgerError
from tokenspool.schemas.ledger import failures
from tokenspool.schemas.ledger.failures import CALL_ERRORS
from tokenspool.schemas.tracing import start_tracing
from tokenspool.worker.delivery.admission import Admission
from tokenspool.worker.delivery.control import Control
from tokenspool.worker.delivery.drain import Drain
from tokenspool.worker.delivery.inbox import Inbox, take_all
from tokenspool.worker.delivery.intake import Intake
from tokenspool.worker.delivery.leases import Leases
from tokenspool.worker.delivery.notices import listen_for_notices
from tokenspool.worker.delivery.offers import Offers
from tokenspool.worker.delivery.outages import Outages
from tokenspool.worker.delivery.outbox import Outbox
from tokenspool.worker.delivery.poison_jobs import Bisection
from tokenspool.worker.handoff import HIGH, LOW, NORMAL, PRIORITIES, Profile
from tokenspool.worker.metrics import Metrics
from tokenspool.worker.process.handle import EngineDied, EngineProcess
from tokenspool.worker.process.supervisor import Supervisor
from tokenspool.worker.settings import WorkerSettings

if TYPE_CHECKING:
    from tokenspool.worker.delivery.traces import Traces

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
        self._bisection = Bisection()
        self._outbox = Outbox(redis)
        self._leases = Leases(redis, self._outbox, model, settings, metrics)
        self._supervisor = Supervisor(engine, model, settings.step_timeout, metrics)
        self._outages = Outages(settings.lease)
        self._traces = _traces(model, self._leases.name)
        self._offers = Offers()
        self._drain = Drain(settings.drain_seconds)
        self._settings, self._tick_at = settings, 0.0
        control = Control(redis, model, settings, self._leases)
        notices = redis, model, self._leases.name, inbox, control
        threading.Thread(target=listen_for_notices, args=notices, daemon=True).start()

    def run(self) -> int:
        """Serve until told to stop. Returns the exit status."""
        try:
            while not (self._inbox.failed or self._must_stop()):
                self._wait()
                try:
                    self._hear_engine()
                    self._drop(take_all(self._inbox.cancelled))
                    self._talk_to_redis()
                except EngineDied as death:
                    self._restart_engine(death)
                self._engine.pipe.flush(wait=False)
                self._pace_intake()
                if self._traces:
                    self._traces.keep_only(self._leases.held)
            return int(self._inbox.failed)
        except LedgerError as error:
            logger.error("%s; stopping, since trying again would fail again", error)
            return 1
        finally:
            self._leave()

    def _must_stop(self) -> bool:
        was_draining, serving = self._draining, self._supervisor.profile is not None
        over = self._drain.is_over(self._inbox.signals, serving, time.monotonic())
        if self._draining and (not was_draining or self._drain.needs_review(self._busy)):
            self._tick_at = 0.0
        return over

    @property
    def _draining(self) -> bool:
        return self._drain.deadline is not None

    @property
    def _busy(self) -> bool:
        return bool(self._leases.held or self._outbox.has_chunks or self._outbox.returns)

    def _wait(self) -> None:
        pipe, wake_ups = self._engine.pipe, self._inbox.wake_ups
        if self._outages.retry_at:
            until = self._outages.retry_at
        elif self._outbox.has_chunks or self._outbox.returns or self._leases.incomplete:
            until = 0
        else:
            until = min(self._admission.wake_at or math.inf, self._offers.next_lapse, self._tick_at)
            until = min(until, self._drain.deadline or math.inf)
        timeout = max(until - time.monotonic(), 0)
        writers = [pipe.socket] if pipe.unsent else []
        if wake_ups in select.select([pipe.socket, wake_ups], writers, [], timeout)[0]:
            wake_ups.recv(4096)

    def _room(self, priority: int = LOW) -> int:
        """A worker whose link to Redis cannot keep up leaves new jobs to others."""
        profile, leases = self._supervisor.profile, self._leases
        lagging = self._outages.retry_at or self._outbox.behind or leases.incomplete
        if lagging or not (profile and self._supervisor.ready):
            return 0
        held, now = sum(leases.held_at[priority:]), time.monotonic()
        room = self._admission.room(profile, self._engine.load, held, now, priority)
        return self._bisection.limit(room)

    def _pace_intake(self) -> None:
        room = 0 if self._draining else self._room()
        count = self._admission.to_pop(room, self._engine.load, time.monotonic())
        self._intake.allow(count)
        for priority in (NORMAL, HIGH):
            could_preempt = not (count or self._draining) and any(self._leases.held_at[:priority])
            self._intake.allow_urgent(priority, self._room(priority) if could_preempt else 0)

    def _running(self) -> int:
        """How many of our jobs the engine has."""
        return len(self._leases.held) - len(self._leases.incomplete) - len(self._bisection.waiting)

    def _drop(self, lease_ids: Iterable[str]) -> None:
        """Forget jobs that were cancelled, or that another worker has taken over."""
        for lease_id in lease_ids:
            if self._leases.drop(lease_id):
                self._bisection.forget(lease_id)
                self._engine.drop(lease_id)
                if self._traces and self._outages.leases_hold(time.monotonic()):
                    self._traces.cancelled(lease_id)

    # The engine

    def _hear_engine(self) -> None:
        had_started, was_ready = self._supervisor.started, self._supervisor.ready
        chunks, returned = self._supervisor.receive()
        self._leases.add(chunks)
        self._bisection.saw(chunks)
        if self._traces:
            self._traces.saw(chunks)
        for lease_id, crashed, refusal in reversed(returned):
            self._leases.hand_back([lease_id], crashed=crashed, refusal=refusal)
            self._bisection.forget(lease_id)
        if self._supervisor.ready != was_ready:
            self._tick_at = 0.0  # Other workers and the health check go by what a renewal says.
        if self._supervisor.started and not had_started:
            self._admission.new_engine(self._engine.load)

    def _restart_engine(self, death: EngineDied) -> None:
        leases, count = self._leases, len(self._leases.held)
        self._supervisor.restart(death)
        logger.error("the engine %s; handing back %d jobs", death, count)
        # Jobs that the engine never saw cannot have caused its death.
        leases.hand_back(leases.incomplete)
        leases.hand_back(claim.assignment.lease_id for claim in self._bisection.waiting)
        leases.hand_back(leases.held, crashed=True)
        self._bisection = Bisection()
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
            self._outbox.hand_back(self._outages.others_may_return(time.monotonic()))
            self._outages.ended()
            self._tick_if_due()
            self._take_jobs()
            self._outbox.hand_back()
        except LedgerError:
            raise
        except CALL_ERRORS as error:
            self._outages.failed(error, time.monotonic())
            self._redis.connection_pool.disconnect(inuse_connections=False)
            self._metrics.healthy_until = 0

    def _take_jobs(self) -> None:
        leases, offers, now = self._leases, self._offers, time.monotonic()
        if leases.incomplete:
            self._bisection.waiting += leases.read_on()
        self._start_jobs()
        leases.decline(offers.lapsed(now))
        received = [*take_all(self._inbox.offers)]
        offers.receive([] if self._draining else received, now)
        for priority in reversed(PRIORITIES):
            if offers.are_open(priority):
                self._claim(offers.accept(priority, self._room(priority)), priority, popped=False)
            if ids := self._intake.collect(priority):
                room = 0 if self._draining else self._room(priority)
                leases.decline(ids[room:])
                self._claim(ids[:room], priority, popped=True)

    def _claim(self, ids: list[str], priority: int, *, popped: bool) -> None:
        leases, profile = self._leases, self._supervisor.profile
        if not (ids and profile):
            return
        claims, offered = leases.claim(
            ids,
            profile,
            self._admission.free_bytes(self._engine.load, priority),
            popped_from=priority if popped else None,
            preempting=self._room() == 0,
        )
        now = time.monotonic()
        self._offers.made(offered, now)
        self._admission.claimed(leases.share, len(leases.held), now)
        self._bisection.waiting += claims
        self._start_jobs()

    def _start_jobs(self) -> None:
        running = self._running()
        while claim := self._bisection.due(running):
            assignment, takeover, trial = claim
            if trial and trial.size == 0:
                self._leases.isolate(assignment.lease_id)
            self._bisection.started()
            self._engine.start(assignment)
            self._admission.sent(
                len(assignment.payload), len(assignment.token_ids), assignment.priority
            )
            if takeover:
                self._metrics.takeovers.inc()
            if self._traces:
                lease = self._leases.held[assignment.lease_id]
                self._traces.started(lease, assignment, takeover=takeover)
            running += 1

    def _tick_if_due(self) -> None:
        if (now := time.monotonic()) < self._tick_at:
            return
        self._tick_at = now + self._settings.renewal_interval
        ledger.load(self._redis)  # Redis may have come back from a dump with an older one.
        if (profile := self._supervisor.profile) is None:
            self._leases.announce_loading()
            return
        load, leases = self._engine.load, self._leases
        ready = self._supervisor.ready and not self._draining
        refused, self._offers.started = leases.renew(
            profile, ready=ready, room=self._room() if ready else 0, kv_use=load.kv_use
        )
        self._drop(refused)
        if self._draining:
            self._review_drain(profile)
        self._outages.renewed(now)
        leases.reap(**self._outages.reapable(now))
        if load.stalled:
            self._give_away(self._admission.pass_on(profile, load, leases.others(), now))
        self._metrics.healthy_until = now + self._settings.lease if ready else 0
        self._metrics.running.set(len(leases.held))
        self._metrics.kv_use.set(load.kv_use)
        if not self._outages.retry_at:  # Retries come more often than renewals.
            self._supervisor.tick(self._settings.renewal_interval, has_jobs=self._running() > 0)

    def _review_drain(self, profile: Profile) -> None:
        has_successor, orphans = self._leases.look_for_successor(profile)
        # Nobody can tell whether it has the same versions of adapters, short of handing jobs over.
        has_successor &= not any(each.adapter for each in self._leases.held.values())
        self._drain.review(busy=self._busy, has_successor=has_successor, orphans=bool(orphans))
        self._offers.started = [] if has_successor else orphans
        if has_successor:
            self._give_away([*self._leases.held])

    def _give_away(self, lease_ids: list[str]) -> None:
        self._leases.hand_back(lease_ids)
        for lease_id in lease_ids:
            self._bisection.forget(lease_id)
            self._engine.drop(lease_id)

    def _leave(self) -> None:
        self._intake.stop()
        if self._traces:
            self._traces.keep_only(())
        count, deadline = len(self._leases.held), time.monotonic() + _LAST_CHUNKS_SECONDS
        try:
            while self._outbox.has_chunks and time.monotonic() < deadline:
                self._outbox.publish()
                self._outbox.publish_part()
            self._leases.hand_back(self._leases.held)
            self._outbox.give_up_chunks()
            self._leases.decline(self._offers.lapsed(math.inf))
            for priority in PRIORITIES:
                self._leases.decline(self._intake.collect(priority))
            self._outbox.hand_back()
            self._leases.leave()
        except CALL_ERRORS as error:
            cause = failures.describe(error)
            logger.warning("%d jobs will go on when their leases end: %s", count, cause)
        else:
            if self._supervisor.profile:
                logger.info("stopped, and handed back %d jobs", count)


def _traces(model: str, worker: str) -> "Traces | None":
    if (tracer := start_tracing("tokenspool-worker")) is None:
        return None
    from tokenspool.worker.delivery.traces import Traces

    return Traces(tracer, model, worker)
