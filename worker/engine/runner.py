"""Run one step on the device: inputs, the model (replayed, for a decode step), then the sampler."""

from bisect import bisect_left
from collections import deque
from collections.abc import Callable
from itertools import chain

import torch
from torch import Tensor

from tokenspool.worker.engine.inputs import Inputs
from tokenspool.worker.engine.limits import Limits
from tokenspool.worker.engine.sampler import Outputs, Sampler
from tokenspool.worker.engine.sequence import Span
from tokenspool.worker.engine.transfer import upload_ints
from tokenspool.worker.kernels.interface import Batch
from tokenspool.worker.kernels.paging import pages_for
from tokenspool.worker.models.interface import Model


class Runner:
    def __init__(self, model: Model, limits: Limits, buckets: list[int]) -> None:
        self._model = model
        self._device = model.kernels.device
        self._buckets = buckets
        self._replays: dict[int, tuple[Callable[[], None], Tensor]] = {}
        self._sampler = Sampler(model.kernels, model.vocabulary)
        longest = min(limits.pages, pages_for(model.context))
        self._inputs = Inputs(self._device, limits.step_tokens, limits.logit_rows, longest)
        self._pages = limits.pages + 1  # With the scratch page.
        model.reserve(self._pages, limits.step_tokens, limits.logit_rows)
        if self._device.type == "cuda":  # There a capture is too slow to do while jobs wait.
            for bucket in reversed(buckets):
                self._replay(self._inputs.write([], padding=bucket))

    def launch(self, spans: list[Span], previous: Outputs | None) -> Outputs:
        """On a GPU this returns at once. `previous` holds the tokens that are still in flight."""
        self._copy_lent_pages(spans)
        bucket = self._bucket_for(spans)
        batch = self._inputs.write(spans, padding=bucket - len(spans) if bucket else 0)
        if previous is not None:
            self._forward_tokens(previous, spans, batch)
        logits = self._replay(batch) if bucket else self._model.forward(batch)
        return self._sampler(logits, spans)

    def _copy_lent_pages(self, spans: list[Span]) -> None:
        if borrowing := [span for span in spans if span.sequence.lender is not None]:
            sources = [span.sequence.lender for span in borrowing]
            targets = [span.sequence.pages[pages_for(span.start) - 1] for span in borrowing]
            source, target = torch.tensor([sources, targets], device=self._device)
            for half in chain(*self._model.caches):
                pages = half.view(self._pages, -1)
                # All are read before any is written: one job's lender may be another's new page.
                pages.index_copy_(0, target, pages.index_select(0, source))

    def _bucket_for(self, spans: list[Span]) -> int | None:
        index = bisect_left(self._buckets, len(spans))
        decoding = all(span.draws and span.end - span.start == 1 for span in spans)
        return self._buckets[index] if decoding and index < len(self._buckets) else None

    def _replay(self, batch: Batch) -> Tensor:
        """Decode steps of one size use the same addresses, so one capture serves them all."""
        size = len(batch.tokens)
        if size not in self._replays:
            logits: deque[Tensor] = deque(maxlen=1)
            replay = self._model.kernels.capture(lambda: logits.append(self._model.forward(batch)))
            self._replays[size] = replay, logits.pop()
        replay, result = self._replays[size]
        replay()
        return result

    def _forward_tokens(self, previous: Outputs, spans: list[Span], batch: Batch) -> None:
        """Feed the last step's draws to this one without a trip through the host."""
        sources, rows, row = [], [], 0
        for span in spans:
            if span.sequence.in_flight:
                sources.append(previous.drawing[span.sequence])
                rows.append(row)
            row += span.end - span.start
        if rows:
            indices = upload_ints(sources + rows, self._device)
            batch.tokens[indices[len(rows) :]] = previous.tokens[indices[: len(rows)]]
