"""Jobs in, chunks out: the engine with its text layer, behind the calls that delivery makes."""

import logging
import math
import time
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from socket import socket
from threading import Event
from typing import NamedTuple

from tokenspool.schemas.codec import decode_job
from tokenspool.schemas.errors import InvalidJob
from tokenspool.schemas.job import Job
from tokenspool.schemas.pooling import wrong_kind
from tokenspool.worker.engine.interface import Engine, Fault, NoSuchAdapter
from tokenspool.worker.handoff import (
    BYTES_PER_TOKEN,
    Assignment,
    EncodedChunk,
    Load,
    Profile,
    Returned,
)
from tokenspool.worker.resources import background_threads
from tokenspool.worker.text.generation import Generation, failure
from tokenspool.worker.text.plan import Plan, Planner
from tokenspool.worker.text.unsupported import refuse_unsupported

log = logging.getLogger(__name__)

# A job's first and last chunks go at once. The others go together, this many seconds apart.
CHUNK_INTERVAL = 0.025
# With more jobs than this they go less often, or making and publishing them would slow the steps.
JOBS_AT_FULL_RATE = 256
# More text than this is tokenized beside the batch, so as not to stall it.
INLINE_BYTES = 32 * 1024
# The names of an engine's adapters are looked at this often, and so many of them are announced.
LISTING_SECONDS, MOST_LISTED = 0.5, 1000


class Arrival(NamedTuple):
    job: Job
    assignment: Assignment
    received: float  # By `time.monotonic`.


class Planning(NamedTuple):
    """A job that is being planned in another thread, beside the batch."""

    arrival: Arrival
    plan: Future[Plan | Exception]
    cancelled: Event


class TextEngine:
    def __init__(self, engine: Engine, planner: Planner, name: str, profile: Profile) -> None:
        self.engine, self.profile = engine, profile
        self._planner = planner
        self._model = {"name": name, "fingerprint": profile.fingerprint, "dtype": profile.dtype}
        self._beside = background_threads(4, "planner")
        # A slow disk may hold an adapter up, and images may take seconds, so neither shares those.
        self._readers = {"adapter": ThreadPoolExecutor(4), "images": ThreadPoolExecutor(4)}
        self._arrived: dict[str, Arrival] = {}  # To be planned at the next step,
        self._planning: dict[str, Planning] = {}  # or beside.
        self._generations: dict[str, Generation] = {}
        self._timed: dict[str, Generation] = {}  # Those with a time limit.
        self._due: list[EncodedChunk] = []
        self._returned: list[Returned] = []
        self._urgent = False  # Somebody may be waiting to read a chunk that is due.
        self._next_chunks = 0.0
        self._started = 0
        self._next_listing = 0.0
        self._list_adapters()

    @property
    def idle(self) -> bool:
        return self.engine.idle and not (self._arrived or self._planning or self._due)

    @property
    def starved(self) -> bool:
        return self.engine.starved

    def start(self, assignment: Assignment) -> None:
        self._started += 1
        try:
            job = decode_job(assignment.payload)
            if not isinstance(job, Job):
                raise wrong_kind(job.kind, self._model["name"], "generate")
            refuse_unsupported(job, self.engine.capabilities)
        except InvalidJob as error:
            self._fail(assignment, error)
            return
        arrival = Arrival(job, assignment, time.monotonic())
        text_bytes = len(assignment.payload) * (1 + len(job.candidates or ()))
        # A reply with tools may need a grammar, and one that is taken over is read from its start.
        replying = job.tools or (assignment.token_ids and (job.wants_reasoning or job.messages))
        reading = "images" if job.has_images else job.adapter and "adapter"
        if reading or replying or job.constraint or job.bad_words or text_bytes > INLINE_BYTES:
            cancelled, threads = Event(), self._readers[reading] if reading else self._beside
            plan = threads.submit(self._plan_beside, job, assignment, cancelled)
            self._planning[assignment.lease_id] = Planning(arrival, plan, cancelled)
        else:
            self._arrived[assignment.lease_id] = arrival

    def drop(self, lease_id: str) -> None:
        self._due = [chunk for chunk in self._due if chunk.lease_id != lease_id]
        self._urgent &= bool(self._due)
        self._arrived.pop(lease_id, None)
        if planning := self._planning.pop(lease_id, None):
            planning.plan.cancel()
            planning.cancelled.set()
        if lease_id in self._generations:
            self._retire(self._generations[lease_id])

    def wait(self, orders: socket) -> None:
        """Sleep until there is a step to take, or `orders` is readable."""
        if self._arrived or self._urgent or (self.engine.idle and not self.idle):
            self.engine.wait(orders, 0)
        else:
            until_chunks = max(self._next_chunks - time.monotonic(), 0)
            self.engine.wait(orders, self._longest_sleep if self.idle else until_chunks)
        self._list_adapters()

    def step(self) -> list[EncodedChunk]:
        self._admit_arrivals()
        changed = self.engine.step()
        now = time.monotonic()
        for lease_id, index in changed:
            if not (generation := self._generations.get(lease_id)):
                continue
            if generation.read(index):
                self._end(generation)
            elif generation.interruption:
                self._give_back(generation)
            elif not generation.opened and now < generation.deadline:
                self._take_chunk(generation, now)
        for generation in [each for each in self._timed.values() if now >= each.deadline]:
            generation.read()
            # Even out of time it sees its prompt through: it may have asked about it.
            if generation.generated:
                self._end(generation, out_of_time=True)
        if now >= self._next_chunks:
            slowdown = max(len(self._generations) / JOBS_AT_FULL_RATE, 1)
            self._next_chunks = now + CHUNK_INTERVAL * slowdown
            for generation in self._generations.values():
                self._take_chunk(generation, now)
        elif not self._urgent and len(self._due) < self._worth_gathering():
            return []
        chunks, self._due, self._urgent = self._due, [], False
        return chunks

    def take_returned(self) -> list[Returned]:
        """The jobs that the last step gave up. It has returned their chunks."""
        returned, self._returned = self._returned, []
        return returned

    def load(self) -> Load:
        load = self.engine.load()
        unplanned = [*self._arrived.values(), *(each.arrival for each in self._planning.values())]
        wanted = sum(len(each.assignment.payload) for each in unplanned) // BYTES_PER_TOKEN
        return load._replace(
            free_tokens=load.free_tokens - wanted,
            # A job with several requests is left out: some may be done, and that would be lost.
            stalled=[id for id in load.stalled if len(self._generations[id].requests) == 1],
            started=self._started,
        )

    def _list_adapters(self) -> None:
        if (now := time.monotonic()) >= self._next_listing:
            names, self._next_listing = self.engine.adapters, now + LISTING_SECONDS
            self._longest_sleep = None if names is None else LISTING_SECONDS
            if (listed := tuple(names or ())[:MOST_LISTED]) != self.profile.adapters:
                self.profile = self.profile._replace(adapters=listed)

    def _plan_beside(self, job: Job, assignment: Assignment, cancelled: Event) -> Plan | Exception:
        try:
            name = job.adapter
            adapter = (
                self.engine.find_adapter(name, assignment.adapters.get(name)) if name else None
            )
        except Exception as error:  # Like any other fault in planning, it costs this job alone.
            return error
        [plan] = self._planner([(job, assignment)], cancelled)
        if adapter and isinstance(plan, Plan):
            plan.use(adapter)
        return plan

    def _worth_gathering(self) -> int:
        """Chunks that nobody streams may wait for this many, since many cost less to send than few.

        A job keeps its place in the worker until its last chunk is sent. So they wait only as long
        as the steps have other work, or the places are too few to matter.
        """
        return self.engine.waiting + len(self._generations) // 16

    def _admit_arrivals(self) -> None:
        if self._arrived:
            arrivals, self._arrived = [*self._arrived.values()], {}
            plans = self._planner([(each.job, each.assignment) for each in arrivals])
            for arrival, plan in zip(arrivals, plans, strict=True):
                self._admit(arrival, plan)
        if self._planning and self.engine.idle and not self._due:
            wait([each.plan for each in self._planning.values()], CHUNK_INTERVAL, FIRST_COMPLETED)
        for lease_id in [id for id, each in self._planning.items() if each.plan.done()]:
            arrival, planned, _ = self._planning.pop(lease_id)
            self._admit(arrival, planned.result())

    def _admit(self, arrival: Arrival, plan: Plan | Exception) -> None:
        _, assignment, received = arrival
        if isinstance(plan, Exception):
            self._fail(assignment, plan)
            return
        pieces, take = self._planner.pieces, self.engine.take
        generation = Generation(assignment, received, plan, pieces, self._model, take)
        self._generations[generation.lease_id] = generation
        if generation.deadline < math.inf and plan.requests:
            self._timed[generation.lease_id] = generation
        for index, request in enumerate(plan.requests):
            self.engine.add((generation.lease_id, index), request)
        if not plan.requests:
            self._end(generation)

    def _fail(self, assignment: Assignment, error: Exception) -> None:
        if isinstance(error, NoSuchAdapter):
            self._returned.append(Returned(assignment.lease_id, False, (error.code, str(error))))
            return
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

    def _give_back(self, generation: Generation) -> None:
        if chunk := generation.flush():
            self._due.append(chunk)
        self._returned.append(generation.returned())
        self._urgent = True  # Its chunks must be published before its lease is given up.
        self._retire(generation)

    def _retire(self, generation: Generation) -> None:
        del self._generations[generation.lease_id]
        self._timed.pop(generation.lease_id, None)
        for index in range(len(generation.requests)):
            self.engine.abort((generation.lease_id, index))
