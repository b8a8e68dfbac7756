"""Jobs in, chunks out: the engine with its text layer, behind the calls that delivery makes."""

import gc
import logging
import math
import os
import sys
import time
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any

from transformers import AutoTokenizer
from transformers.utils import logging as transformers_logging

from tokenspool.schemas.codec import decode_job
from tokenspool.schemas.errors import InvalidJob, SetupError, first_line
from tokenspool.schemas.job import Job
from tokenspool.schemas.settings import EngineSettings
from tokenspool.worker.engine.engine import Engine
from tokenspool.worker.engine.limits import choose_limits
from tokenspool.worker.engine.sequence import Fault, Sequence
from tokenspool.worker.engine.step import Limits
from tokenspool.worker.handoff import Assignment, EncodedChunk, Load, Profile
from tokenspool.worker.kernels.paging import PAGE_TOKENS
from tokenspool.worker.models.checkpoint import open_checkpoint
from tokenspool.worker.models.interface import Model
from tokenspool.worker.models.load import load_model
from tokenspool.worker.text.constraints import constraint_field
from tokenspool.worker.text.generation import Generation, failure
from tokenspool.worker.text.plan import Planner

log = logging.getLogger(__name__)

# A job's first and last chunks go at once. The others go together, this many seconds apart.
CHUNK_INTERVAL = 0.025
# With more jobs than this they go less often, or making and publishing them would slow the steps.
JOBS_AT_FULL_RATE = 256
# More text than this is tokenized beside the batch, so as not to stall it.
INLINE_BYTES = 32 * 1024


class TextEngine:
    def __init__(self, engine: Engine, planner: Planner, name: str, profile: Profile) -> None:
        self.core, self.profile = engine, profile
        self._planner = planner
        self._model = {"name": name, "fingerprint": profile.fingerprint, "dtype": profile.dtype}
        self._beside = ThreadPoolExecutor(4, thread_name_prefix="planner")
        self._planning: dict[str, Future[Generation | EncodedChunk]] = {}
        self._generations: dict[str, Generation] = {}
        self._owners: dict[Sequence, Generation] = {}
        self._timed: dict[str, Generation] = {}  # Those with a time limit.
        self._due: dict[str, EncodedChunk] = {}
        self._next_chunks = 0.0

    @property
    def idle(self) -> bool:
        return self.core.idle and not (self._planning or self._due)

    def start(self, assignment: Assignment) -> None:
        received = time.monotonic()
        try:
            job = decode_job(assignment.payload)
        except InvalidJob as error:
            self._admit(failure(assignment, Fault(error.code, str(error))))
            return
        text_bytes = len(assignment.payload) * (1 + len(job.candidates or ()))
        if constraint_field(job) or text_bytes > INLINE_BYTES:
            planned = self._beside.submit(self._plan, job, assignment, received)
            self._planning[assignment.key] = planned
        else:
            self._admit(self._plan(job, assignment, received))

    def drop(self, key: str) -> None:
        self._due.pop(key, None)
        if planned := self._planning.pop(key, None):
            planned.cancel()
        if key in self._generations:
            self._retire(self._generations[key])

    def step(self) -> list[EncodedChunk]:
        if self._planning and self.core.idle:
            wait(self._planning.values(), CHUNK_INTERVAL, FIRST_COMPLETED)
        for key in [key for key, planned in self._planning.items() if planned.done()]:
            self._admit(self._planning.pop(key).result())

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
        chunks, self._due = self._due, {}
        return list(chunks.values())

    def load(self) -> Load:
        engine, scheduler = self.core, self.core.scheduler
        kv_use = 1 - scheduler.pool.free / scheduler.pool.size
        starved = scheduler.starved and bool(scheduler.waiting)
        return Load(kv_use, starved, engine.prompt_tokens, engine.generated_tokens)

    def _plan(self, job: Job, assignment: Assignment, received: float) -> Generation | EncodedChunk:
        try:
            plan = self._planner(job, assignment)
        except InvalidJob as error:
            return failure(assignment, Fault(error.code, str(error)))
        except Exception as error:  # A tokenizer's or a compiler's own fault costs this job alone.
            log.error("Could not prepare a job: %s", type(error).__name__)
            return failure(assignment, Fault("engine_failed", f"preparing the job: {error!r:.400}"))
        return Generation(assignment, received, plan, self._planner.pieces, self._model)

    def _admit(self, planned: Generation | EncodedChunk) -> None:
        if isinstance(planned, EncodedChunk):
            self._due[planned.key] = planned
            return
        self._generations[planned.key] = planned
        if planned.deadline < math.inf:
            self._timed[planned.key] = planned
        for sequence in planned.sequences:
            self._owners[sequence] = planned
            self.core.add(sequence)
        if not planned.sequences:
            self._end(planned)

    def _take_chunk(self, generation: Generation, now: float) -> None:
        if generation.key not in self._due and (chunk := generation.next_chunk(now)):
            self._due[chunk.key] = chunk

    def _end(self, generation: Generation, out_of_time: bool = False) -> None:
        self._due[generation.key] = generation.last_chunk(out_of_time)
        self._retire(generation)

    def _retire(self, generation: Generation) -> None:
        del self._generations[generation.key]
        self._timed.pop(generation.key, None)
        for sequence in generation.sequences:
            del self._owners[sequence]
            self.core.finish(sequence)


def load_text_engine(model: str, name: str, settings: EngineSettings) -> TextEngine:
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # The cores belong to the kernels.
    transformers_logging.set_verbosity_error()
    if not sys.stderr.isatty():
        transformers_logging.disable_progress_bar()
    try:
        checkpoint = open_checkpoint(model, settings.revision, settings.trust_remote_code)
        tokenizer: Any = AutoTokenizer.from_pretrained(
            checkpoint.folder, trust_remote_code=settings.trust_remote_code
        )
        loaded = load_model(
            checkpoint,
            settings.device,
            settings.dtype,
            settings.backend,
            settings.threads,
            settings.exact,
        )
        planner = Planner(tokenizer, checkpoint.eos_ids, loaded.vocabulary, loaded.context)
        limits = choose_limits(
            loaded,
            settings.max_jobs,
            settings.step_tokens,
            settings.kv_tokens,
            settings.memory_fraction,
        )
        engine = Engine(loaded, limits)
    except SetupError:
        raise
    except Exception as error:  # Damaged files, too little memory: each library has its own error.
        cause = f"{type(error).__name__}: {first_line(error)}"
        raise SetupError(f"cannot load model {model!r}: {cause}") from error
    profile = profile_of(loaded, limits, checkpoint.fingerprint())
    gc.freeze()  # Or a full collection would walk all of torch and transformers between two steps.
    gc.set_threshold(20_000)  # A step makes thousands of small objects, and next to no cycles.
    return TextEngine(engine, planner, name, profile)


def profile_of(model: Model, limits: Limits, fingerprint: str) -> Profile:
    return Profile(
        fingerprint=fingerprint,
        dtype=str(model.kernels.dtype).removeprefix("torch."),
        device=str(model.kernels.device),
        backend=model.kernels.name,
        max_jobs=limits.max_jobs,
        context=model.context,
        kv_tokens=limits.pages * PAGE_TOKENS,
    )
