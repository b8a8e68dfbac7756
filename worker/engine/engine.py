"""The loop: schedule a step, launch it, and hand its results to their sequences."""

import math

import torch

from tokenspool.worker.engine.limits import Limits
from tokenspool.worker.engine.pages import PagePool
from tokenspool.worker.engine.runner import Runner
from tokenspool.worker.engine.sampler import Outputs
from tokenspool.worker.engine.scheduler import Scheduler
from tokenspool.worker.engine.sequence import Fault, Sequence, Span
from tokenspool.worker.kernels.paging import PAGE_TOKENS, pages_for
from tokenspool.worker.models.interface import Model

NOT_FINITE = Fault("engine_failed", "the model's logits for this job are not finite numbers")


class Engine:
    @torch.inference_mode()
    def __init__(
        self,
        model: Model,
        limits: Limits,
        overlap: bool | None = None,
        buckets: list[int] | None = None,
    ) -> None:
        """With `overlap`, the default on a GPU, a step is launched before the last is collected."""
        if buckets is None:
            most = min(limits.max_jobs, limits.logit_rows)
            buckets = model.kernels.buckets(most) if model.capturable else []
        gpu = model.kernels.device.type == "cuda"
        # On a GPU, copying pages would take four launches a layer, to spare it a few tokens.
        pool = PagePool(limits.pages, lending=not gpu)
        self.scheduler = Scheduler(pool, limits.step_tokens, limits.logit_rows)
        self.prompt_tokens = self.generated_tokens = 0  # Computed so far, for metrics.
        self._runner = Runner(model, limits, buckets)
        self._overlap = gpu if overlap is None else overlap
        self._in_flight: Outputs | None = None
        self._changed: dict[Sequence, None] = {}

    @property
    def idle(self) -> bool:
        scheduler = self.scheduler
        return not (scheduler.running or scheduler.waiting or self._in_flight or self._changed)

    def add(self, sequence: Sequence) -> None:
        self.scheduler.waiting.append(sequence)
        self._fail_if_too_long(sequence)

    def finish(self, sequence: Sequence, fault: Fault | None = None) -> None:
        """End a sequence and free its pages. Whatever it has in flight is thrown away."""
        if not sequence.finished:
            sequence.finished, sequence.fault = True, fault
            self.scheduler.remove(sequence)
            self._changed[sequence] = None

    @torch.inference_mode()
    def step(self) -> list[Sequence]:
        """Return the sequences that have a new token or have finished."""
        spans, previous, launched = self.scheduler.schedule(), self._in_flight, None
        try:
            if spans:
                launched = self._runner.launch(spans, previous)
                self.scheduler.launched(spans)
                self.prompt_tokens += sum(map(_prompt_tokens, spans))
        except (MemoryError, RuntimeError) as error:
            if not _is_out_of_memory(error):
                raise
            self.scheduler.isolate(spans)
            if len(spans) == 1:
                fault = Fault("out_of_memory", "the device ran out of memory on this job alone")
                self.finish(spans[0].sequence, fault)

        self._in_flight, ready = (launched, previous) if self._overlap else (None, launched)
        if ready is not None:
            self._collect(ready)
        changed, self._changed = self._changed, {}
        return list(changed)

    def _collect(self, outputs: Outputs) -> None:
        drawn, *scores = outputs.download.wait()
        tokens: list[int] = drawn.tolist()
        for sequence, of_prompt, score in outputs.sheet.read(scores):
            if math.isnan(score.logprob):
                self.finish(sequence, NOT_FINITE)
            elif not sequence.finished:
                (sequence.prompt_scores if of_prompt else sequence.scores).append(score)
        for span in outputs.spans:
            if span.draws:
                span.sequence.in_flight -= 1
                self._accept(span.sequence, tokens[outputs.drawing[span.sequence]])
            elif span.closes:
                self.finish(span.sequence)

    def _accept(self, sequence: Sequence, token: int) -> None:
        request = sequence.request
        if token < 0:
            self.finish(sequence, NOT_FINITE)
        if sequence.finished:
            return
        sequence.tokens.append(token)
        self.generated_tokens += 1
        self._changed[sequence] = None
        if (
            token in request.stop_ids
            or len(sequence.tokens) == len(request.prompt) + request.max_tokens
        ):
            self.finish(sequence)
        elif request.constraint and (problem := request.constraint.advance(token)):
            self.finish(sequence, Fault("invalid_job", problem))
        else:
            self._fail_if_too_long(sequence)

    def _fail_if_too_long(self, sequence: Sequence) -> None:
        """Anything shorter fits once the others are preempted, so no sequence waits for ever."""
        length, pages = len(sequence.tokens), self.scheduler.pool.size
        if pages_for(length) > pages:
            room = pages * PAGE_TOKENS
            message = f"the job needs room for {length:,} tokens; the KV cache holds {room:,}"
            self.finish(sequence, Fault("out_of_memory", message))


def _prompt_tokens(span: Span) -> int:
    return max(0, min(span.end, len(span.sequence.request.prompt)) - span.start)


def _is_out_of_memory(error: Exception) -> bool:
    on_the_cpu = "allocate memory" in str(error)  # There torch raises a plain RuntimeError.
    return on_the_cpu or isinstance(error, MemoryError | torch.OutOfMemoryError)
