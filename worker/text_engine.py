"""Jobs in, chunks out: the engine with its text layer, behind the calls that delivery makes."""

import logging
import math
import time
from concurrent.futures import FIRST_COMPLETED, Future, wait
from threading import Event
from typing import NamedTuple

from tokenspool.schemas.codec import decode_job
from tokenspool.schemas.errors import InvalidJob
from tokenspool.schemas.job import Job
from tokenspool.worker.engine.engine import Engine
from tokenspool.worker.engine.sequence import Fault, Sequence
from tokenspool.worker.handoff import BYTES_PER_TOKEN, LOW, Assignment, EncodedChunk, Load, Profile
from tokenspool.worker.kernels.resources import background_threads
from tokenspool.worker.text.generation import Generation, failure
from tokenspool.worker.text.grammars import constraint_field
from tokenspool.worker.text.plan import Plan, Planner

log = logging.getLogger(__name__)

# A job's first and last chunks go at once. The others go together, this many seconds apart.
CHUNK_INTERVAL = 0.025
# With more jobs than this they go less often, or making and publishing them would slow the steps.
JOBS_AT_FULL_RATE = 256
# More text than this is tokenized beside the batch, so as not to stall it.
INLINE_BYTES = 32 * 1024


class Arrival(NamedTuple):
    job: Job
    assignment: Assignment
    received: float  # By `time.monotonic`.


class Planning(NamedTuple):
    """A job that is being planned in another thread, beside the batch."""

    arrival: Arrival
    plans: Future[list[Plan | Exception]]
    cancelled: Event


class TextEngine:
    def __init__(self, engine: Engine, planner: Planner, name: str, profile: Profile) -> None:
        self.core, self.profile = engine, profile
        self._planner = planner
        self._model = {"name": name, "fingerprint": profile.fingerprint, "dtype": profile.dtype}
        self._beside = background_threads(4, "planner")
        self._arrived: dict[str, Arrival] = {}  # To be planned at the next step,
        self._planning: dict[str, Planning] = {}  # or beside.
        self._generations: dict[str, Generation] = {}
        self._owners: dict[Sequence, Generation] = {}
        self._timed: dict[str, Generation] = {}  # Those with a time limit.
        self._due: list[EncodedChunk] = []
        self._urgent = False  # Somebody may be waiting to read a chunk that is due.
        self._next_chunks = 0.0
        self._started = 0

    @property
    def idle(self) -> bool:
        return self.core.idle and not (self._arrived or self._planning or self._due)

    @property
    def starved(self) -> bool:
        return self.core.scheduler.starved and bool(self.core.scheduler.waiting)

    def start(self, assignment: Assignment) -> None:
        self._started += 1
        try:
            job = decode_job(assignment.payload)
        except InvalidJob as error:
            self._fail(assignment, error)
            return
        arrival = Arrival(job, assignment, time.monotonic())
        text_bytes = len(assignment.payload) * (1 + len(job.candidates or ()))
        # A reply with tools may need a grammar, and one that is taken over is read from its start.
        replying = job.tools or (assignment.token_ids and job.wants_reasoning)
        if replying or constraint_field(job) or text_bytes > INLINE_BYTES:
            cancelled = Event()
            plans = self._beside.submit(self._planner, [(job, assignment)], cancelled)
            self._planning[assignment.key] = Planning(arrival, plans, cancelled)
        else:
            self._arrived[assignment.key] = arrival

    def drop(self, key: str) -> None:
        self._due = [chunk for chunk in self._due if chunk.key != key]
        self._arrived.pop(key, None)
        if planning := self._planning.pop(key, None):
            planning.plans.cancel()
            planning.cancelled.set()
        if key in self._generations:
            self._retire(self._generations[key])

    def step(self) -> list[EncodedChunk]:
        self._admit_arrivals()
        changed = self.core.step()
        now = time.monotonic()
        for sequence in changed:
            if not (generation := self._owners.get(sequence)):
                continue
            if generation.read():
                self._end(generation)
            elif not generation.opened and now < generation.deadline:
                self._take_chunk(generation, now)
        for generation in [each for each in self._timed.values() if now >= each.deadline]:
            generation.read()
            # Even out of time it sees its prompt through: it may have asked about it.
            if generation.generated:
                self._end(generation, out_of_time=True)
        if now >= self._next_chunks:
            crowding = max(len(self._generations) / JOBS_AT_FULL_RATE, 1)
            self._next_chunks = now + CHUNK_INTERVAL * crowding
            for generation in self._generations.values():
                self._take_chunk(generation, now)
        elif not self._urgent and len(self._due) < self._worth_gathering():
            return []
        chunks, self._due, self._urgent = self._due, [], False
        return chunks

    def load(self) -> Load:
        core, scheduler, starved = self.core, self.core.scheduler, self.starved
        unplanned = [*self._arrived.values(), *(each.arrival for each in self._planning.values())]
        wanted = sum(len(each.tokens) for each in scheduler.waiting)
        wanted += sum(len(each.assignment.payload) for each in unplanned) // BYTES_PER_TOKEN
        return Load(
            kv_use=1 - scheduler.pool.free / scheduler.pool.size,
            starved=starved,
            free_tokens=scheduler.pool.room_for_prompts() - wanted,
            waiting=len(scheduler.waiting),
            stalled=self._stalled() if scheduler.stalled else [],
            started=self._started,
            prompt_tokens=core.prompt_tokens,
            generated_tokens=core.generated_tokens,
            drafted_tokens=core.drafted_tokens,
            accepted_tokens=core.accepted_tokens,
            cache_queried_tokens=scheduler.cache_queried_tokens,
            cached_tokens=scheduler.cached_tokens,
            preemptions=scheduler.preemptions,
            pausable_tokens=scheduler.pausable_tokens(),
            starved_priority=next((each.priority for each in scheduler.waiting), LOW),
        )

    def _worth_gathering(self) -> int:
        """Chunks that nobody streams may wait for this many, since many cost less to send than few.

        A job keeps its place in the worker until its last chunk is sent. So they wait only as long
        as the steps have other work, or the places are too few to matter.
        """
        return len(self.core.scheduler.waiting) + len(self._generations) // 16

    def _stalled(self) -> list[str]:
        """A job with several sequences is left out: some may be done, and that would be lost."""
        generations = (self._owners[each] for each in self.core.scheduler.waiting)
        return [each.key for each in generations if len(each.sequences) == 1]

    def _admit_arrivals(self) -> None:
        if self._arrived:
            arrivals, self._arrived = [*self._arrived.values()], {}
            plans = self._planner([(each.job, each.assignment) for each in arrivals])
            for arrival, plan in zip(arrivals, plans, strict=True):
                self._admit(arrival, plan)
        if self._planning and self.core.idle and not self._due:
            wait([each.plans for each in self._planning.values()], CHUNK_INTERVAL, FIRST_COMPLETED)
        for key in [key for key, each in self._planning.items() if each.plans.done()]:
            arrival, planned, _ = self._planning.pop(key)
            self._admit(arrival, planned.result()[0])

    def _admit(self, arrival: Arrival, plan: Plan | Exception) -> None:
        _, assignment, received = arrival
        if isinstance(plan, Exception):
            self._fail(assignment, plan)
            return
        generation = Generation(assignment, received, plan, self._planner.pieces, self._model)
        self._generations[generation.key] = generation
        if generation.deadline < math.inf:
            self._timed[generation.key] = generation
        for sequence in generation.sequences:
            self._owners[sequence], sequence.priority = generation, assignment.priority
            self.core.add(sequence)
        if not generation.sequences:
            self._end(generation)

    def _fail(self, assignment: Assignment, error: Exception) -> None:
        if isinstance(error, InvalidJob):
            fault = Fault(error.code, str(error))
        else:  # A tokenizer's or a compiler's own fault costs this job alone.
            log.error("Could not prepare a job: %s", type(error).__name__)
            fault = Fault("engine_failed", f"preparing the job: {error!r:.400}")
        self._due.append(failure(assignment, fault))
        self._urgent = True

    def _take_chunk(self, generation: Generation, now: float) -> None:
        if chunk := generation.next_chunk(now):
            self._due.append(chunk)
            self._urgent |= generation.streamed

    def _end(self, generation: Generation, out_of_time: bool = False) -> None:
        self._due.append(generation.last_chunk(out_of_time))
        self._urgent |= generation.streamed
        self._retire(generation)

    def _retire(self, generation: Generation) -> None:
        del self._generations[generation.key]
        self._timed.pop(generation.key, None)
        for sequence in generation.sequences:
            del self._owners[sequence]
            self.core.finish(sequence)
