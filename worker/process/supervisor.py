"""Restarting an engine that dies or hangs, and giving up on one that cannot run.

When an engine dies, either a job or the engine itself is at fault. So the next engine must first
finish a job of our own, the canary. If engines keep dying of that, no user's job is to blame.
"""

import logging
import time

import msgpack

from tokenspool.schemas.errors import SetupError
from tokenspool.worker.handoff import Assignment, EncodedChunk, Profile, Returned
from tokenspool.worker.metrics import Metrics
from tokenspool.worker.process.handle import EngineDied, EngineProcess

logger = logging.getLogger(__name__)

_MAX_FAILED_RESTARTS = 3
_CANARIES = {
    "generate": {"prompt_token_ids": [0, 0], "max_tokens": 2, "ignore_eos": True},
    "embed": {"kind": "embed", "input": "a"},
    "rerank": {"kind": "rerank", "query": "a", "documents": ["a"]},
}


class Supervisor:
    def __init__(
        self, engine: EngineProcess, model: str, step_timeout: int, metrics: Metrics
    ) -> None:
        self.profile: Profile | None = None  # Of the last engine that was ready.
        self.started = False  # Whether the present one has been.
        self._engine, self._model, self._metrics = engine, model, metrics
        self._step_timeout = step_timeout
        self._testing = False  # The canary is running.
        self._failed_restarts = 0
        metrics.since_step.set_function(lambda: time.monotonic() - engine.stepped)

    @property
    def ready(self) -> bool:
        """Whether the engine can take a job now."""
        return self.started and not self._engine.load.outage

    def receive(self) -> tuple[list[EncodedChunk], list[Returned]]:
        """The chunks that the engine has made, and the jobs that it gave up. Raises EngineDied."""
        engine, before = self._engine, self._engine.load
        chunks, returned = engine.receive()
        if not self.started:
            self._testing &= not returned
            self._follow_start(chunks)
            return [], []
        for name, counter in self._metrics.engine.items():
            counter.inc(getattr(engine.load, name) - getattr(before, name))
        if self.profile and engine.load.max_jobs not in (0, self.profile.max_jobs):
            self.profile = self.profile._replace(max_jobs=engine.load.max_jobs)
        if self.profile and engine.profile and engine.profile.adapters is not self.profile.adapters:
            self.profile = self.profile._replace(adapters=engine.profile.adapters)
        return chunks, returned

    def _follow_start(self, chunks: list[EncodedChunk]) -> None:
        if (profile := self._engine.profile) is None or self._engine.load.outage:
            return
        if self.profile is None or any(chunk.finish_reason for chunk in chunks):
            self.profile, self.started = profile, True
            self._testing, self._failed_restarts = False, 0
            logger.info(
                "serving %r on %s (%s, %s back end), %d jobs at a time",
                *(self._model, profile.device, profile.dtype, profile.backend, profile.max_jobs),
            )
        elif not self._testing:
            self._testing = True
            payload = msgpack.packb(_CANARIES[profile.kind])
            self._engine.start(Assignment("canary", payload, 0, 0, 0, None, []))

    def tick(self, seconds: float, *, has_jobs: bool) -> None:
        """Call it every `seconds`. Raises EngineDied for an engine that hangs."""
        # Counted in ticks and not on a clock, which would blame the engine if we had been paused.
        self._engine.silence = self._engine.silence + seconds if has_jobs or self._testing else 0
        if self._engine.silence > self._step_timeout:
            raise EngineDied(f"has not finished a step in {self._step_timeout} s")

    def restart(self, death: EngineDied) -> None:
        """Raises SetupError if it is of no use."""
        if not self.started:
            self._failed_restarts += 1
            if self.profile is None or self._failed_restarts == _MAX_FAILED_RESTARTS:
                doing = "running a two-token test job" if self._testing else "loading the model"
                raise SetupError(f"the engine {death} while {doing}")
        self.started = self._testing = False
        self._metrics.engine_restarts.inc()
        self._engine.restart()
