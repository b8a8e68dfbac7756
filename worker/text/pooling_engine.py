"""Embed and rerank jobs in, chunks out. Such a job has one chunk, so a takeover redoes it."""

import logging
import select
import time
from concurrent.futures import Future
from dataclasses import dataclass
from socket import socket
from typing import Any

import numpy as np

from tokenspool.schemas.codec import decode_job, encode_chunk
from tokenspool.schemas.errors import InvalidJob
from tokenspool.schemas.job import Job
from tokenspool.schemas.pooling import EmbedJob, PoolingJob, wrong_kind
from tokenspool.worker.engine.interface import Fault, Interruption
from tokenspool.worker.engine.pooling import Pooler, Vectors
from tokenspool.worker.handoff import (
    BYTES_PER_TOKEN,
    PRIORITIES,
    Assignment,
    EncodedChunk,
    JobEngine,
    Load,
    Profile,
    Returned,
)
from tokenspool.worker.resources import background_threads
from tokenspool.worker.text.generation import failure
from tokenspool.worker.text.prompts.pooling import TextEncoder
from tokenspool.worker.tokens import Text

log = logging.getLogger(__name__)

INLINE_BYTES = 64 * 1024  # A larger job is tokenized beside the steps, so as not to stall them.
POLL_SECONDS = 0.005  # While nothing else is going on, between two looks at such a job.
_NOT_FINITE = InvalidJob("the model gave NaN or an infinity for this text", "engine_failed")

Texts = list[Text | InvalidJob]


@dataclass(slots=True)
class _Held:
    job: PoolingJob
    assignment: Assignment
    submitted: float  # By `time.monotonic`.
    tokens: int  # A guess, until it is tokenized.
    texts: Texts


class PoolingEngine(JobEngine):
    starved = False

    def __init__(
        self,
        pooler: Pooler,
        encoder: TextEncoder,
        name: str,
        profile: Profile,
        *,
        normalised: bool,
        sigmoid: bool,
        dimensions: int | None,
    ) -> None:
        self.profile, self._pooler, self._encoder = profile, pooler, encoder
        self._normalised, self._sigmoid, self._dimensions = normalised, sigmoid, dimensions
        self._model = {"name": name, "fingerprint": profile.fingerprint, "dtype": profile.dtype}
        self._beside = background_threads(1, "tokenizer")
        self._held: dict[str, _Held] = {}
        self._tokenizing: dict[str, Future[Texts | Fault]] = {}
        self._due: list[EncodedChunk] = []
        self._returned: list[Returned] = []
        self._started = self._tokens = 0

    @property
    def idle(self) -> bool:
        return not (self._held or self._due)

    def start(self, assignment: Assignment) -> None:
        self._started += 1
        id, size = assignment.lease_id, len(assignment.payload)
        try:
            job = self._checked(assignment.payload)
        except InvalidJob as error:
            self._due.append(failure(assignment, Fault(error.code, str(error))))
            return
        submitted = time.monotonic() - assignment.queued - assignment.elapsed
        texts = len(job.inputs or [job.input]) if isinstance(job, EmbedJob) else len(job.documents)
        tokens = min(size // BYTES_PER_TOKEN, texts * self.profile.context)
        self._held[id] = _Held(job, assignment, submitted, tokens, [])
        if size > INLINE_BYTES:
            self._tokenizing[id] = self._beside.submit(self._tokenized, job)
        else:
            self._admit(id, self._tokenized(job))

    def drop(self, lease_id: str) -> None:
        self._due = [chunk for chunk in self._due if chunk.lease_id != lease_id]
        self._held.pop(lease_id, None)
        if tokenizing := self._tokenizing.pop(lease_id, None):
            tokenizing.cancel()
        self._pooler.abort(lease_id)

    def wait(self, orders: socket) -> None:
        if self._due:
            return
        if self._tokenizing and len(self._tokenizing) == len(self._held):
            select.select([orders], [], [], POLL_SECONDS)
        else:
            self._pooler.wait(orders)

    def step(self) -> list[EncodedChunk]:
        for id in [id for id, texts in self._tokenizing.items() if texts.done()]:
            self._admit(id, self._tokenizing.pop(id).result())
        for id, outcome in self._pooler.step():
            self._end(self._held.pop(id), outcome)
        chunks, self._due = self._due, []
        return chunks

    def take_returned(self) -> list[Returned]:
        returned, self._returned = self._returned, []
        return returned

    def load(self) -> Load:
        """A job goes ahead of those of lower priorities, so they do not count against it."""
        held = [0 for _ in PRIORITIES]
        for each in self._held.values():
            held[each.assignment.priority] += each.tokens
        return Load(
            *(0.0, False, self._pooler.capacity - sum(held), 0, [], self._started, self._tokens, 0),
            preemptible_tokens=[sum(held[:priority]) for priority in PRIORITIES],
            outage=self._pooler.outage,
        )

    def _checked(self, payload: bytes) -> PoolingJob:
        job = decode_job(payload)
        if isinstance(job, Job) or job.kind != self.profile.kind:
            raise wrong_kind(
                getattr(job, "kind", "generate"), self._model["name"], self.profile.kind
            )
        if isinstance(job, EmbedJob) and (job.dimensions or 0) > self._pooler.size:
            raise InvalidJob.about("dimensions", f"is more than this model's {self._pooler.size:,}")
        return job

    def _tokenized(self, job: PoolingJob) -> Texts | Fault:
        encoder = self._encoder
        try:
            if isinstance(job, EmbedJob):
                return encoder.of_embed(job)
            texts = encoder.of_rerank(job)
            return [*map(encoder.as_sent, texts)] if self.profile.device == "remote" else [*texts]
        except InvalidJob as error:
            return Fault(error.code, str(error))
        except Exception as error:  # A tokenizer's or a template's own fault costs this job alone.
            log.error("Could not prepare a job: %s", type(error).__name__)
            return Fault("engine_failed", f"preparing the job: {error!r:.400}")

    def _admit(self, id: str, texts: Texts | Fault) -> None:
        if isinstance(texts, Fault):
            return self._end(self._held.pop(id), texts)
        held, good = self._held[id], [text for text in texts if isinstance(text, Text)]
        held.texts, held.tokens = texts, sum(len(text.ids) for text in good)
        if not good:
            return self._end(self._held.pop(id), np.empty((0, self._pooler.size), np.float32))
        return self._pooler.add(id, good, held.assignment.priority)

    def _end(self, held: _Held, outcome: Vectors | Fault | Interruption) -> None:
        id = held.assignment.lease_id
        if isinstance(outcome, Interruption):
            self._returned.append(Returned(id, outcome is Interruption.CRASHED))
            return
        chunk = outcome if isinstance(outcome, Fault) else self._output(held, outcome)
        if isinstance(chunk, Fault):
            self._due.append(failure(held.assignment, chunk))
            return
        if "model" in held.job.include:
            chunk["model"] = self._model
        if "timings" in held.job.include:
            total = time.monotonic() - held.submitted
            chunk["timings"] = {
                "queued": float(held.assignment.queued),
                "first_token": total,
                "total": total,
            }
        self._tokens += held.tokens
        chunk |= {"prompt_tokens": held.tokens, "finish_reason": "stop"}
        self._due.append(EncodedChunk(id, encode_chunk(chunk), [], "stop", held.tokens))

    def _output(self, held: _Held, vectors: Vectors) -> dict[str, Any] | Fault:
        """Each row is finished by itself, in float64, so that its bits stay its own."""
        job, is_finite = held.job, np.asarray(np.isfinite(vectors).all(1))
        if not isinstance(job, EmbedJob):
            scores = vectors[:, 0].astype(float)
            scores = np.exp(-np.logaddexp(0, -scores)) if self._sigmoid else scores
            return {"scores": scores.tolist()} if is_finite.all() else _fault(_NOT_FINITE)
        kept = vectors[:, : job.dimensions].astype(float)
        if self._normalised:
            kept[~is_finite] = 1
            kept /= np.maximum(np.sqrt((kept * kept).sum(1, keepdims=True)), 1e-12)
        kept = kept[:, : job.dimensions or self._dimensions]
        packed = (
            row.tobytes() if good else _NOT_FINITE
            for row, good in zip(kept.astype("<f4"), is_finite, strict=True)
        )
        each = [next(packed) if isinstance(text, Text) else text for text in held.texts]
        if job.inputs is None:
            return {"embedding": each[0]} if isinstance(each[0], bytes) else _fault(each[0])
        errors = [None if isinstance(own, bytes) else _fault(own)._asdict() for own in each]
        return {
            "embeddings": [own if isinstance(own, bytes) else None for own in each],
            "input_tokens": [len(text.ids) if isinstance(text, Text) else 0 for text in held.texts],
            **({"input_errors": errors} if any(errors) else {}),
        }


def _fault(error: InvalidJob) -> Fault:
    return Fault(error.code, str(error))
