"""A job's spans. This file needs the `tracing` extra, and is imported only if tracing is on.

    chat <model>        from submission to the end, with the GenAI attributes
      queue             until the first claim
      prefill, decode   a pair for each worker

A worker that is killed cannot end its spans. So the id of the job's span is a hash of the job's:
every worker opens the same span and hangs its own under it, and only the last worker exports it.
"""

import hashlib
import time
from collections.abc import Container, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, cast

from opentelemetry.context import Context
from opentelemetry.sdk.trace import Tracer as SdkTracer
from opentelemetry.sdk.trace.id_generator import RandomIdGenerator
from opentelemetry.trace import Span, SpanKind, StatusCode, Tracer, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from tokenspool.schemas.codec import decode_chunk, unpack_job
from tokenspool.schemas.errors import InvalidJob
from tokenspool.worker.delivery.leases import Lease
from tokenspool.worker.handoff import Assignment, EncodedChunk

# Only numbers are copied from jobs and chunks, so that no text of a user's reaches a trace.
_SAMPLING = ("temperature", "top_p", "top_k", "seed", "frequency_penalty", "presence_penalty")
_JOB_NUMBERS = {name: f"gen_ai.request.{name}" for name in ("max_tokens", *_SAMPLING)}
_CHUNK_NUMBERS = {
    "cached_tokens": "gen_ai.usage.cache_read.input_tokens",
    "reasoning_tokens": "gen_ai.usage.reasoning.output_tokens",
}


class _Ids(RandomIdGenerator):
    """Random ones, but for a span that is started while `digest` is set."""

    digest = b""

    def generate_span_id(self) -> int:
        return int.from_bytes(self.digest[:8]) or super().generate_span_id()

    def generate_trace_id(self) -> int:
        return int.from_bytes(self.digest[8:24]) or super().generate_trace_id()


@dataclass(slots=True)
class _Trace:
    job: Span
    phase: Span  # This worker's prefill, and then its decode.
    submitted: int  # In nanoseconds on our own clock, as all the spans' times are.
    tokens: int  # Of all its workers.
    opened: bool  # Whether any worker has made a chunk.
    decoding: bool = False


class Traces:
    def __init__(self, tracer: Tracer, model: str, worker: str) -> None:
        self._tracer, self._model, self._worker = tracer, model, worker
        self._ids = cast(SdkTracer, tracer).id_generator = _Ids()
        self._traces: dict[str, _Trace] = {}  # By lease id, for the running jobs that are sampled.

    def started(self, lease: Lease, assignment: Assignment, *, takeover: bool) -> None:
        """The job has gone to the engine."""
        submitted = time.time_ns() - _nanoseconds(time.monotonic() - lease.submitted)
        job = self._open_job(lease.id, assignment, submitted)
        if not job.is_recording():
            return
        self._describe(job, lease.id, assignment.payload)
        tokens = len(assignment.token_ids)
        if takeover:
            job.add_event("takeover", {"tokenspool.resumed_tokens": tokens})
        else:
            claimed = submitted + _nanoseconds(assignment.queued)
            self._open("queue", job, submitted).end(claimed)
        prefill = self._open("prefill", job)
        prefill.set_attribute("tokenspool.resumed_tokens", tokens)
        opened = assignment.first_token is not None
        self._traces[assignment.lease_id] = _Trace(job, prefill, submitted, tokens, opened)
        if assignment.first_token is not None:
            job.set_attribute("gen_ai.response.time_to_first_chunk", assignment.first_token)

    def saw(self, chunks: Iterable[EncodedChunk]) -> None:
        for chunk in chunks:
            if (trace := self._traces.get(chunk.lease_id)) is None:
                continue
            trace.tokens += len(chunk.token_ids)
            if chunk.finish_reason or not trace.decoding:
                self._read(trace, chunk)
            if chunk.finish_reason:
                self._finish(chunk.lease_id, chunk.finish_reason)
            elif not trace.decoding:
                trace.phase.end()
                trace.phase, trace.decoding = self._open("decode", trace.job), True

    def cancelled(self, lease_id: str) -> None:
        if lease_id in self._traces:
            self._finish(lease_id, "cancelled")

    def keep_only(self, held: Container[str]) -> None:
        """The other jobs go on with another worker, who will export their span."""
        for lease_id in [lease_id for lease_id in self._traces if lease_id not in held]:
            phase = self._traces.pop(lease_id).phase
            phase.set_attribute("tokenspool.interrupted", True)
            phase.end()

    def _open_job(self, id: str, assignment: Assignment, submitted: int) -> Span:
        carrier = {"traceparent": assignment.traceparent or ""}
        caller = TraceContextTextMapPropagator().extract(carrier, Context())
        # An id may be used again once its job is released, so the time is part of the hash.
        self._ids.digest = hashlib.sha256(f"{assignment.submitted} {id}".encode()).digest()
        span = self._tracer.start_span("job", caller, SpanKind.CONSUMER, start_time=submitted)
        self._ids.digest = b""
        return span

    def _open(self, name: str, job: Span, start_time: int | None = None) -> Span:
        attributes = {"tokenspool.worker": self._worker}
        return self._tracer.start_span(
            name, set_span_in_context(job), attributes=attributes, start_time=start_time
        )

    def _describe(self, job: Span, id: str, payload: bytes) -> None:
        fields: dict[Any, Any] = {}
        with suppress(InvalidJob):  # The engine will say what is wrong with it.
            if isinstance(unpacked := unpack_job(payload), dict):
                fields = unpacked
        operation = "chat" if fields.get("messages") else "text_completion"
        if fields.get("kind") in ("embed", "rerank"):
            operation = "embeddings" if fields["kind"] == "embed" else "rerank"
        job.update_name(f"{operation} {self._model}")
        job.set_attributes(_numbers(fields, _JOB_NUMBERS))
        job.set_attributes(
            {
                "gen_ai.operation.name": operation,
                "gen_ai.provider.name": "tokenspool",
                "gen_ai.request.model": self._model,
                "gen_ai.response.id": id,
            }
        )

    def _read(self, trace: _Trace, chunk: EncodedChunk) -> None:
        """Counts and errors are in a worker's first chunk or its last."""
        job, fields = trace.job, decode_chunk(chunk.payload)
        job.set_attributes(_numbers(fields, _CHUNK_NUMBERS))
        if chunk.prompt_tokens:
            job.set_attribute("gen_ai.usage.input_tokens", chunk.prompt_tokens)
        if chunk.finish_reason == "error":  # Its message may quote the job.
            job.set_attribute("error.type", fields["error"]["code"])
            job.set_status(StatusCode.ERROR)
        elif not trace.opened:
            seconds = (time.time_ns() - trace.submitted) / 1e9
            job.set_attribute("gen_ai.response.time_to_first_chunk", seconds)
        trace.opened = True

    def _finish(self, lease_id: str, reason: str) -> None:
        trace = self._traces.pop(lease_id)
        trace.phase.end()
        trace.job.set_attribute("gen_ai.usage.output_tokens", trace.tokens)
        trace.job.set_attribute("gen_ai.response.finish_reasons", [reason])
        trace.job.end()


def _numbers(fields: dict[Any, Any], names: dict[str, str]) -> dict[str, int | float]:
    """An integer that OTLP cannot hold is left out too."""
    values = {attribute: fields.get(name) for name, attribute in names.items()}
    return {
        attribute: value
        for attribute, value in values.items()
        if isinstance(value, int | float) and abs(value) < 2**63
    }


def _nanoseconds(seconds: float) -> int:
    return round(seconds * 1e9)
