"""The loop: schedule a step, launch it, and hand its results to their sequences."""

import math
import time
from itertools import chain, islice, repeat

import torch

from tokenspool.worker.engine.interface import Fault
from tokenspool.worker.engine.native.cache.pages import PagePool
from tokenspool.worker.engine.native.cache.states import StatePool
from tokenspool.worker.engine.native.cache.windows import Windows
from tokenspool.worker.engine.native.device.capture import start_runner
from tokenspool.worker.engine.native.device.sampler import PendingOutcome
from tokenspool.worker.engine.native.masks import Advanced, Masker
from tokenspool.worker.engine.native.scheduler import Scheduler
from tokenspool.worker.engine.native.sequence import Sequence
from tokenspool.worker.engine.native.slot_settings import constraint_masks
from tokenspool.worker.engine.native.speculation.speculator import Speculator
from tokenspool.worker.engine.native.step import Limits, Masks, Outcome
from tokenspool.worker.engine.native.step_builder import Scheduled
from tokenspool.worker.models.interface import Model

NOT_FINITE = Fault("engine_failed", "the model's logits for this job are not finite numbers")
TOO_LARGE = Fault("out_of_memory", "the device ran out of memory on this job alone")

# Seconds that a step with nothing to run waits for a slow mask, before its caller has a turn.
MASK_TIMEOUT = 0.005


class EngineCore:
    @torch.inference_mode()
    def __init__(
        self,
        model: Model,
        limits: Limits,
        overlap: bool | None = None,
        buckets: list[int] | None = None,
    ) -> None:
        """With `overlap`, the default on a GPU, a step is launched before the last is collected."""
        gpu = model.kernels.device.type == "cuda"
        windows = Windows(model.layout.windows, limits.step_tokens)
        states = StatePool(limits.states) if model.recurrences else None
        # On a GPU, copying pages would take four launches a layer, to spare it a few tokens.
        copying = model.kernels.device.type == "cpu"
        pool = PagePool(limits.pages * windows.tables, windows, states, copying)
        self.scheduler = Scheduler(pool, limits, model.vocabulary)
        self.runner = start_runner(model, limits, buckets)
        self.prompt_tokens = self.generated_tokens = 0  # Computed so far, for metrics.
        self.drafted_tokens = self.accepted_tokens = 0
        self.speculator: Speculator | None = None
        self._samples, self._collected_at = limits.sample_rows, 0.0
        self._started_at = 0.0  # When the device began the step that is in flight.
        self._overlap = gpu if overlap is None else overlap
        self._room = pool.longest
        self._in_flight: tuple[Scheduled, PendingOutcome] | None = None
        self._constrained: set[Sequence] = set()
        self._masker = Masker()
        self._changed: dict[Sequence, None] = {}

    @property
    def idle(self) -> bool:
        scheduler = self.scheduler
        return not (scheduler.running or scheduler.waiting or self._in_flight or self._changed)

    def add(self, sequence: Sequence) -> None:
        self.scheduler.waiting.append(sequence)
        if sequence.request.constraint:
            self._constrained.add(sequence)
        if sequence.generated >= sequence.request.max_tokens > 0:
            self.finish(sequence)  # The worker that it was taken over from had a longer context.
        self._fail_if_too_long(sequence)

    def finish(self, sequence: Sequence, fault: Fault | None = None) -> None:
        """End a sequence and free its pages. Whatever it has in flight is thrown away."""
        if not sequence.finished:
            sequence.finished, sequence.fault = True, fault
            if fault is NOT_FINITE:
                self.scheduler.pool.forget(self.runner.not_finite(sequence.pages))
            self.scheduler.remove(sequence)
            if sequence.request.constraint:
                self._constrained.discard(sequence)
                self._masker.forget(sequence)
            if self.speculator:
                self.speculator.proposer.forget(sequence)
            self._changed[sequence] = None

    @torch.inference_mode()
    def step(self) -> list[Sequence]:
        """Return the sequences that have finished, have their first token, or are watched."""
        if scheduled := self._schedule():
            self._launch(scheduled)
        # After a draft, the next step's positions depend on how much of it was right.
        if not (scheduled and self._overlap) or scheduled.drafted_tokens:
            self._collect()
        if self._masker.pending:
            timeout = 0 if scheduled or self._changed else MASK_TIMEOUT
            self._accept_masks(self._masker.collect(timeout=timeout))
        changed, self._changed = self._changed, {}
        return list(changed)

    def _schedule(self) -> Scheduled | None:
        scheduler, speculator = self.scheduler, self.speculator
        if not (
            speculator and scheduler.only_decoding and speculator.can_gain(len(scheduler.running))
        ):
            return scheduler.schedule()
        self._collect()  # A draft goes on from the last token, so that has to be here.
        # In processor time, or one pause of the whole process would use up all the credit.
        waiting_since = self._collected_at if self._overlap else time.thread_time()
        scheduled = scheduler.schedule(speculator.draft(scheduler.room_for_drafts(), self._samples))
        if scheduled:
            speculator.charge(time.thread_time() - waiting_since)
        return scheduled

    def _launch(self, scheduled: Scheduled) -> None:
        """The last step is collected while this one's layers run, so its masks come in time."""
        if self._in_flight is None:
            self._started_at = time.perf_counter()
        try:
            self.runner.forward(scheduled.step)
            self._collect()
            masks = self._masks_for(scheduled.sampling) if self._constrained else None
            self._in_flight = scheduled, self.runner.sample(scheduled.step, masks)
            self.prompt_tokens += scheduled.prompt_tokens
        except (MemoryError, RuntimeError) as error:
            # A rank that has left a step halfway cannot get back in time with the others.
            if not _is_out_of_memory(error) or self.runner.tp_workers:
                raise
            uncomputed = scheduled.pages_written(self.scheduler.pool.tables)
            self._collect()
            self.scheduler.isolate(scheduled.sequences)
            self.scheduler.pool.forget(uncomputed)
            if len(scheduled.sequences) == 1:
                self.finish(scheduled.sequences[0], TOO_LARGE)

    def _masks_for(self, sampling: list[Sequence]) -> Masks | None:
        """The constraints' masks. A slow one is awaited here only if its sequence was preempted."""
        if self._masker.pending:
            self._accept_masks(self._masker.collect(needed=sampling))
        return constraint_masks([*self._constrained.intersection(sampling)])

    def _collect(self) -> None:
        if self._in_flight is None:
            return
        scheduled, pending = self._in_flight
        outcome, self._in_flight = pending.wait(), None
        self._collected_at = time.thread_time()
        if self.speculator:
            step, now = scheduled.step, time.perf_counter()
            seconds = now - self._started_at
            self.speculator.recent.observe(len(step.tokens), step.logit_rows, seconds)
            self._started_at = now  # If a step is queued behind this one, it starts now.
        self._accept_prompt_scores(scheduled.scoring, outcome)
        if scheduled.drafted_tokens:
            self._accept_drafts(scheduled, outcome)
        to_check = self._accept_tokens(scheduled.sampling, outcome)
        if self._constrained:
            self._advance_constraints([each for each in to_check if each in self._constrained])

    def _accept_drafts(self, scheduled: Scheduled, outcome: Outcome) -> None:
        """Move each sequence past its accepted draft tokens: all its new ones but the last."""
        assert self.speculator
        tokens = iter(outcome.tokens.tolist())
        for sequence, count in zip(scheduled.sampling, outcome.counts.tolist(), strict=True):
            *right, _ = islice(tokens, count)
            if right:
                self.scheduler.accept_draft(sequence, len(right))
                if sequence.request.constraint:
                    sequence.request.constraint.skip(right)
        accepted = len(outcome.tokens) - len(outcome.counts)
        self.speculator.settle(len(outcome.counts), scheduled.drafted_tokens, accepted)
        self.drafted_tokens += scheduled.drafted_tokens
        self.accepted_tokens += accepted

    def _accept_prompt_scores(self, scoring: list[tuple[Sequence, int]], outcome: Outcome) -> None:
        scores = iter(outcome.target_scores.as_scores() if outcome.target_scores else ())
        for sequence, count in scoring:
            own, request = [*islice(scores, count)], sequence.request
            if any(math.isnan(score.logprob) for score in own):
                self.finish(sequence, NOT_FINITE)
            elif not sequence.finished:
                sequence.prompt_scores += own
                if len(sequence.prompt_scores) == request.scores_owed and not request.max_tokens:
                    self.finish(sequence)

    def _accept_tokens(self, sampling: list[Sequence], outcome: Outcome) -> dict[Sequence, None]:
        """Append the sampled tokens: the per-token hot path. Returns the sequences it checked."""
        tokens, to_check, accepted = outcome.tokens.tolist(), dict[Sequence, None](), 0
        scores = outcome.token_scores and iter(outcome.token_scores.as_scores())
        if len(tokens) > len(sampling):
            sampling = [*chain.from_iterable(map(repeat, sampling, outcome.counts.tolist()))]
        for sequence, token in zip(sampling, tokens, strict=True):
            score = next(scores) if scores and sequence.request.top is not None else None
            if token < 0:
                self.finish(sequence, NOT_FINITE)
            if sequence.finished:
                continue
            accepted += 1
            sequence.tokens.append(token)
            if score:
                sequence.scores.append(score)
            if len(sequence.tokens) >= sequence.check_at or token in sequence.stop_ids:
                self._check(sequence)
                to_check[sequence] = None
        self.generated_tokens += accepted
        return to_check

    def _check(self, sequence: Sequence) -> None:
        request, end = sequence.request, sequence.request.max_length
        self._changed[sequence] = None
        at_end = len(sequence.tokens) == end
        # A constraint has yet to see the last token, to tell whether the output is complete.
        if sequence.tokens[-1] in request.stop_ids or (at_end and not request.constraint):
            self.finish(sequence)
        elif not at_end:
            self._fail_if_too_long(sequence)
        if not (request.watched or request.constraint):
            sequence.check_at = min(end, self._room + 1)

    def _advance_constraints(self, sequences: list[Sequence]) -> None:
        self._accept_masks(self._masker.advance(sequences))
        for sequence in self._masker.pending:
            self.scheduler.decode_until(sequence, len(sequence.tokens) - 1)

    def _accept_masks(self, advanced: Advanced) -> None:
        for sequence, problem in advanced.items():
            length = len(sequence.tokens)
            if length == sequence.request.max_length:
                self.finish(sequence)
            elif problem:
                self.finish(sequence, Fault("invalid_job", problem))
            else:  # A slow one may sample with this mask, and then sits out until it has the next.
                slow = self._masker.is_slow(sequence)
                self.scheduler.decode_until(sequence, length if slow else None)

    def _fail_if_too_long(self, sequence: Sequence) -> None:
        """Fail a sequence that the whole KV cache cannot hold, or it would wait for ever."""
        if (length := len(sequence.tokens)) > self._room:
            message = f"the job needs room for {length:,} tokens; the KV cache holds {self._room:,}"
            self.finish(sequence, Fault("out_of_memory", message))


def _is_out_of_memory(error: Exception) -> bool:
    on_the_cpu = "allocate memory" in str(error)  # There torch raises a plain RuntimeError.
    return on_the_cpu or isinstance(error, MemoryError | torch.OutOfMemoryError)
