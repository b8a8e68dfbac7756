"""From a step's logits to its tokens and scores, each chosen by its own slot's settings."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tokenspool.schemas.bounds import MAX_ALTERNATIVES
from tokenspool.worker.engine.native.device.transfer import Download, upload
from tokenspool.worker.engine.native.step import Logprobs, Outcome, Step
from tokenspool.worker.kernels.interface import Kernels, SampleRows, Samples, Scores, SlotTables
from tokenspool.worker.kernels.ragged import Ints, first_of_each, places_within
from tokenspool.worker.kernels.slots import SKIP


@dataclass(frozen=True, slots=True)
class PendingOutcome:
    """A step that has been launched. Its results may still be on the device."""

    step: Step
    tops: Ints | None  # Of each sample, if any is scored.
    download: Download  # The tokens, then the `Scores` of the samples and of the targets, if any.

    def wait(self) -> Outcome:
        step, (tokens, *arrays) = self.step, self.download.wait()
        counts, of_tokens, of_targets = step.sample_counts, None, None
        if step.targets:
            of_targets = Logprobs(step.targets.tops, *arrays[-4:])
        if self.tops is not None:
            of_tokens = Logprobs(self.tops, *arrays[:4])
            tokens[(self.tops != SKIP) & np.isnan(of_tokens.logprobs)] = -1
        if len(tokens) > len(counts):
            counts, kept = _check_drafts(step, tokens)
            tokens, of_tokens = tokens[kept], of_tokens and of_tokens.rows(kept)
        return Outcome(counts, tokens, of_tokens, of_targets)


def _check_drafts(step: Step, tokens: Ints) -> tuple[Ints, Ints]:
    """Each span keeps its samples up to the first that its draft missed: how many, and which."""
    counts, firsts = step.sample_counts, first_of_each(step.sample_counts)
    missed = tokens != step.samples[3]
    lengths = np.where(missed, places_within(counts) + 1, np.repeat(counts, counts))
    counts = np.minimum.reduceat(lengths, firsts).astype(np.int32)
    return counts, (np.repeat(firsts, counts) + places_within(counts)).astype(np.int32)


class Sampler:
    def __init__(self, kernels: Kernels, tables: SlotTables, logit_rows: int) -> None:
        self._kernels, self._tables, device = kernels, tables, kernels.device
        self._rows = torch.arange(logit_rows, dtype=torch.int32, device=device)
        self._parameters = torch.empty(logit_rows, 5, dtype=torch.float32, device=device)
        self._samples = Samples.empty(logit_rows, device)
        self._samples.tokens.zero_()  # A capture's warm-up scores rows that sampled nothing.
        self._scores = Scores.empty(logit_rows, MAX_ALTERNATIVES, device)

    def sample(self, logits: Tensor, rows: SampleRows, tops: Tensor) -> None:
        """The same kernel calls whatever the jobs ask for, so that they can be replayed."""
        kernels, count = self._kernels, len(logits)
        parameters, samples = (
            self._parameters[:count],
            Samples(*(each[:count] for each in self._samples)),
        )
        kernels.process_logits(logits, rows, self._tables, parameters)
        kernels.sample(logits, parameters, samples)
        kernels.record_samples(logits, rows, self._tables, samples)
        kernels.score(logits, self._rows[:count], samples.tokens, tops, self._scores)

    def finish(self, step: Step, logits: Tensor | None, tops: Ints) -> PendingOutcome:
        """Score the step's targets, which are any number, and send for all that was asked."""
        samples, top = len(tops), tops.max(initial=SKIP)
        tensors = [self._samples.tokens[:samples]]
        if top != SKIP:
            logprobs, ranks, top_ids, top_logprobs = (each[:samples] for each in self._scores)
            tensors += logprobs, ranks, top_ids[:, :top], top_logprobs[:, :top]
        if (targets := step.targets) and logits is not None:
            host = np.stack([targets.rows + samples, targets.tokens, targets.tops])
            rows, tokens, own_tops = upload(host, logits.device)
            scores = Scores.empty(len(rows), targets.tops.max(), logits.device)
            self._kernels.score(logits, rows, tokens, own_tops, scores)
            tensors += scores
        return PendingOutcome(step, None if top == SKIP else tops, Download(tensors))
