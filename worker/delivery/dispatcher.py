"""A worker's main loop: jobs from the intake to the engine, chunks from the engine to the ledger.

One thread owns all state and sleeps until something happens. Whatever piles up during a call to
Redis goes into the next call, so the busier a worker is, the less each job costs it.
"""

import logging
import math
import select
import time
from collections.abc import Iterable

from redis import Redis

from tokenspool.schemas import ledger
from tokenspool.schemas.errors import SetupError
from tokenspool.worker.delivery.admission import Admission
from tokenspool.worker.delivery.connection import OUTAGES, RETRY_DELAY
from tokenspool.worker.delivery.engine_process import EngineDied, EngineProcess
from tokenspool.worker.delivery.inbox import Inbox, drain
from tokenspool.worker.delivery.intake import Intake
from tokenspool.worker.delivery.leases import LEASE, Claim, Leases
from tokenspool.worker.delivery.metrics import Metrics
from tokenspool.worker.handoff import Profile
from tokenspool.worker.settings import WorkerSettings

logger = logging.getLogger(__name__)

TICK = 1.0
_MAX_FAILED_RESTARTS = 3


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
        self._redis, self._model, self._step_timeout = redis, model, settings.step_timeout
        self._engine, self._inbox, self._metrics = engine, inbox, metrics
        self._intake = Intake(redis, settings.redis, model, inbox)
        self._leases = Leases(redis, model, settings, metrics)
        self._profile: Profile | None = None  # Of the last engine that loaded.
        self._failed_restarts = 0
        self._offered: list[str] = []  # Ids of started jobs that wait for our weights.
        self._suspect: Claim | None = None  # Ours, and waiting for the engine to empty.
        self._alone: str | None = None  # The key of the last suspect.
        self._admission = Admission()
        self._tick_at = 0.0
        self._retry_at: float | None = None  # Set during an outage.
        self._renewed_at = self._steady_since = -LEASE

    def run(self) -> int:
        """Serve until told to stop. Returns the exit status."""
        try:
            while self._inbox.exit_status is None:
                self._wait()
                self._hear_engine()
                self._drop(drain(self._inbox.cancelled))
                self._talk_to_redis()
                self._engine.pipe.flush(wait=False)
                load, now = self._engine.load, time.monotonic()
                self._intake.allow(self._admission.to_pop(self._room(), load, now))
        finally:
            self._leave()
        return self._inbox.exit_status

    def _wait(self) -> None:
        pipe, bell = self._engine.pipe, self._inbox.bell
        until = self._retry_at or min(self._admission.wake_at or math.inf, self._tick_at)
        timeout = max(until - time.monotonic(), 0)
        writers = [pipe.socket] if pipe.unsent else []
        if bell in select.select([pipe.socket, bell], writers, [], timeout)[0]:
            bell.recv(4096)

    def _room(self) -> int:
        profile, held = self._engine.profile, self._leases.held
        if not profile or self._retry_at or self._alone in held:
            return 0
        return self._admission.room(profile, self._engine.load, len(held), time.monotonic())

    def _drop(self, keys: Iterable[str]) -> None:
        """Forget jobs that were cancelled, or that another worker has taken over."""
        for key in keys:
            if self._leases.held.pop(key, None):
                self._engine.drop(key)

    # The engine

    def _hear_engine(self) -> None:
        engine, before = self._engine, self._engine.load
        try:
            self._leases.add(engine.receive())
        except EngineDied as death:
            self._restart_engine(str(death))
            return
        after = engine.load
        self._metrics.prompt_tokens.inc(after.prompt_tokens - before.prompt_tokens)
        self._metrics.generated_tokens.inc(after.generated_tokens - before.generated_tokens)
        if engine.profile and engine.profile is not self._profile:
            self._profile = profile = engine.profile
            self._failed_restarts, self._tick_at = 0, 0.0
            logger.info(
                "serving %r on %s (%s, %s back end), %d jobs at a time",
                *(self._model, profile.device, profile.dtype, profile.backend, profile.max_jobs),
            )

    def _restart_engine(self, cause: str) -> None:
        if self._engine.profile is None:
            self._failed_restarts += 1
            if self._profile is None or self._failed_restarts == _MAX_FAILED_RESTARTS:
                raise SetupError(f"the engine {cause} while loading the model")
        logger.error("the engine %s; handing back %d jobs", cause, len(self._leases.held))
        self._leases.hand_back(self._leases.held, crashed=True)
        self._metrics.engine_restarts.inc()
        self._engine.restart()
        self._admission.forget_engine()
        self._tick_at = 0.0

    def _watch_engine(self) -> None:
        # Counted in ticks and not on a clock, which would blame the engine if we had been paused.
        self._engine.silence = self._engine.silence + 1 if self._leases.held else 0
        if self._engine.silence > self._step_timeout:
            self._restart_engine(f"has not finished a step in {self._step_timeout} s")

    # The ledger

    def _talk_to_redis(self) -> None:
        now = time.monotonic()
        if self._retry_at and now < self._retry_at:
            return
        try:
            if self._retry_at:
                ledger.load(self._redis)
            self._drop(self._leases.send())
            if now >= self._tick_at or self._retry_at:
                self._tick(now)
            self._admit()
        except OUTAGES as error:
            if not self._retry_at:
                logger.warning("lost Redis, and will keep trying: %s", error)
            self._redis.connection_pool.disconnect(inuse_connections=False)
            self._retry_at = time.monotonic() + RETRY_DELAY
            self._metrics.healthy_until = 0

    def _admit(self) -> None:
        room, leases = self._room(), self._leases
        ids = self._offered[:room] + self._intake.collect()
        del self._offered[:room]
        leases.decline(ids[room:])
        if ids[:room] and self._engine.profile:
            free_bytes = self._admission.free_bytes(self._engine.load)
            for claim in leases.claim(ids[:room], self._engine.profile, free_bytes):
                if not claim.suspect:
                    self._start(claim)
                elif self._alone in leases.held:
                    leases.hand_back([claim.assignment.key])
                else:
                    self._suspect, self._alone = claim, claim.assignment.key
            self._admission.claimed(leases.share, len(leases.held), time.monotonic())
        if self._suspect and leases.held.keys() == {self._alone}:
            leases.isolate(self._suspect.assignment.key)
            self._start(self._suspect)
            self._suspect = None
        leases.send()  # Only what was declined or handed back just now.

    def _start(self, claim: Claim) -> None:
        self._engine.start(claim.assignment)
        self._admission.sent(len(claim.assignment.payload), len(claim.assignment.token_ids))
        if claim.takeover:
            self._metrics.takeovers.inc()

    def _tick(self, now: float) -> None:
        self._tick_at = now + TICK
        if self._profile is None:
            self._retry_at = None
            return
        ready, kv_use = self._engine.profile is not None, self._engine.load.kv_use
        refused, self._offered = self._leases.renew(
            self._profile, ready=ready, room=self._room(), kv_use=kv_use
        )
        self._drop(refused)
        # If Redis was out of our reach it may have been out of everybody's, so the others get a
        # whole lease to renew theirs.
        if self._retry_at or now - self._renewed_at > 2.5 * TICK:
            self._steady_since = now
        self._renewed_at = now
        self._leases.reap(owners_too=now - self._steady_since >= LEASE)
        if self._retry_at:
            logger.warning("Redis is back")
            self._retry_at = None
        self._pass_on_stalled_jobs(now)
        self._watch_engine()
        self._metrics.healthy_until = now + LEASE if ready else 0
        self._metrics.running.set(len(self._leases.held))
        self._metrics.kv_use.set(kv_use)

    def _pass_on_stalled_jobs(self, now: float) -> None:
        profile, load, leases = self._engine.profile, self._engine.load, self._leases
        if profile and load.stalled:
            keys = self._admission.pass_on(profile, load, leases.others(), now)
            for key in filter(leases.held.__contains__, keys):
                leases.hand_back([key])
                self._engine.drop(key)

    def _leave(self) -> None:
        self._intake.stop()
        count = len(self._leases.held)
        self._leases.hand_back(self._leases.held)
        self._leases.decline(self._intake.collect())
        try:
            self._leases.send()
            self._leases.leave()
        except OUTAGES as error:
            logger.warning("%d jobs will go on when their leases end: %s", count, error)
        else:
            if self._profile:
                logger.info("stopped, and handed back %d jobs", count)
