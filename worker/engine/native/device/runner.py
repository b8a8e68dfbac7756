"""The device's side of a step. It is given arrays, and knows a sequence only as a slot.

A step is two replays. The first runs the layers, and is captured for each number of tokens. The
second goes from the last attention to the sampled tokens, and is captured for each number of logit
rows. Between the two, the host has time to compute the masks of constrained jobs.

A step with an image's tokens runs kernel by kernel. It is a long one, so that costs little.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from tokenspool.worker.engine.interface import Fault
from tokenspool.worker.engine.native.device import slot_writes
from tokenspool.worker.engine.native.device.adapter_loader import AdapterLoader
from tokenspool.worker.engine.native.device.inputs import ForwardInputs, ForwardShape, LogitInputs
from tokenspool.worker.engine.native.device.sampler import PendingOutcome, Sampler
from tokenspool.worker.engine.native.device.transfer import upload, upload_rows
from tokenspool.worker.engine.native.step import Limits, Masks, Step, StepImages
from tokenspool.worker.kernels.interface import SlotTables
from tokenspool.worker.kernels.paging import pages_for
from tokenspool.worker.models.interface import ImageRows, Model

Launch = Callable[[], object]


class Runner:
    """On a GPU, no step waits for the device."""

    def __init__(self, model: Model, limits: Limits, buckets: list[int] | None = None) -> None:
        """A step is padded to the next of `buckets`. A larger one runs kernel by kernel."""
        if buckets is None:
            buckets = model.kernels.buckets(limits.step_tokens) if model.capturable else []
        self.steps = 0
        self.replayed_steps = 0  # Those that called no model code, not even to capture.
        self.tp_workers: list[Connection] = []  # The other ranks' runners repeat each call.
        self.model, self.limits, self.buckets = model, limits, buckets
        kernels, sampling_slots = model.kernels, limits.sampling_slots.stop
        windows = model.layout.windows
        self._pages = limits.pages * len(windows) + 1  # With the scratch page.
        model.reserve(self._pages, limits.step_tokens, limits.logit_rows, limits.states + 1)
        longest = pages_for(model.context)
        if not all(windows):
            longest = min(longest, limits.pages * len(windows))
        slots = limits.scoring_slots.stop
        rows = slots, sampling_slots, limits.sample_rows
        self._tables = SlotTables.empty(*rows, 0, model.vocabulary, kernels.device)
        self._page_tables = self._tables.pages.new_zeros(len(windows), slots, longest)
        self._tops = np.zeros(sampling_slots, np.int32)  # The host needs these to size a download.
        self._inputs = ForwardInputs(model, limits, self._page_tables)
        self._logit_inputs = LogitInputs(limits.logit_rows, kernels.device)
        self._sampler = Sampler(kernels, self._tables, limits.logit_rows)
        self._adapters = AdapterLoader(model.adapters) if model.adapters else None
        self._images: ImageRows | None = None  # Those of the step that is under way.

        self.replaying = True  # Otherwise steps are padded as ever, but run kernel by kernel.
        self._forward_replays: dict[ForwardShape, Launch] = {}
        self._sampling_replays: dict[int, Launch] = {}
        self._logits: dict[int, Tensor] = {}  # Where sampling leaves them, by their number.

    def captures(self) -> Iterator[Launch]:
        """A function to capture each half of each shape, ahead of the first step that needs it."""
        limits = self.limits
        for bucket in reversed(self.buckets):  # The smaller then fit in the memory of the larger.
            for decoding in {False, bucket <= self._padded(limits.max_jobs, limits.step_tokens)}:
                shape = ForwardShape(min(bucket, limits.step_tokens), decoding)
                yield from self._missing_captures(shape, min(bucket, limits.logit_rows))

    def forward(self, step: Step) -> None:
        """The first half of a step. `sample` must follow."""
        self._broadcast("forward", step)
        limits, rows = self.limits, len(step.tokens)
        decoding = rows == len(step.slots) <= limits.max_jobs
        shape = ForwardShape(self._padded(rows, limits.step_tokens), decoding)
        wanted = step.logit_rows
        self._logit_rows = size = wanted and self._padded(wanted, limits.logit_rows)
        self.steps += 1
        self._replays = self.replaying and not step.images
        if self._replays and self.buckets and rows <= self.buckets[-1]:
            for capture in (missing := [*self._missing_captures(shape, size)]):
                capture()
            self.replayed_steps += not missing

        self._write_slots(step)
        self._inputs.write(step, shape)
        self._sample_tops = self._logit_inputs.write(step, size, self._tops)
        self._images = step.images and self._upload_images(step.images)
        if self._replays and (replay := self._forward_replays.get(shape)):
            replay()
        else:
            self._run_forward(shape, size, step.images)

    def sample(self, step: Step, masks: Masks | None) -> PendingOutcome:
        self._broadcast("sample", masks)
        if masks:
            upload_rows(self._tables.masks, *masks)
        if not (size := self._logit_rows):
            return self._sampler.finish(step, None, self._sample_tops)
        if self._replays and (replay := self._sampling_replays.get(size)):
            replay()
            return self._sampler.finish(step, self._logits[size], self._sample_tops)
        return self._sampler.finish(step, self._run_sampling(size, self._images), self._sample_tops)

    def not_finite(self, pages: list[int]) -> list[int]:
        """Those of `pages` that hold an infinity or a NaN in some layer."""
        self._broadcast("not_finite", pages)
        halves = [half.view(self._pages, -1) for cache in self.model.caches for half in cache]
        finite = torch.stack([half[pages].isfinite().all(1) for half in halves]).all(0)
        by_rank = self.model.ranks.of_all(finite.tolist())
        return [page for page, *sound in zip(pages, *by_rank, strict=True) if not all(sound)]

    def begin_loading(self, slot: int, folder: Path) -> None:
        """Read an adapter beside the steps. Once `has_read`, call `finish_loading`."""
        self._broadcast("begin_loading", (slot, folder))
        self._loader.begin(slot, folder)

    def has_read(self, slot: int) -> bool:
        return self._loader.has_read(slot)

    def finish_loading(self, slot: int) -> tuple[int, Fault | None]:
        """Returns the bytes that the adapter takes on a device, or why some rank cannot load it."""
        self._broadcast("finish_loading", slot)
        sizes, faults = zip(*self.model.ranks.of_all(self._loader.finish(slot)), strict=True)
        return max(sizes), next(filter(None, faults), None)

    def unload(self, slot: int) -> None:
        self._broadcast("unload", slot)
        self._loader.unload(slot)

    @property
    def _loader(self) -> AdapterLoader:
        assert self._adapters
        return self._adapters

    def _upload_images(self, images: StepImages) -> ImageRows:
        device, dtype = self.model.kernels.device, self.model.kernels.activations
        grid = None if images.grid is None else upload(images.grid, device)
        return ImageRows(
            upload(images.rows, device), upload(images.embeddings, device).to(dtype), grid
        )

    def _broadcast(self, call: str, argument: object) -> None:
        for worker in self.tp_workers:
            worker.send((call, argument))

    def _write_slots(self, step: Step) -> None:
        if step.admissions:
            slot_writes.write_admissions(self._tables, step.admissions)
            self._tops[step.admissions.slots] = step.admissions.tops
        if step.draft_masks:
            upload_rows(self._tables.masks, *step.draft_masks)
        if step.new_pages:
            slot_writes.write_pages(self._page_tables, step.new_pages)
        if step.page_copies is not None:
            slot_writes.copy_pages(self.model.caches, self._pages, step.page_copies)

    def _padded(self, rows: int, most: int) -> int:
        index = bisect_left(self.buckets, rows)
        return min(self.buckets[index], most) if index < len(self.buckets) else rows

    def _missing_captures(self, shape: ForwardShape, size: int) -> Iterator[Launch]:
        if shape not in self._forward_replays:
            yield partial(self._capture_forward, shape, size)
        if size and size not in self._sampling_replays:
            yield partial(self._capture_sampling, size)

    def _capture_forward(self, shape: ForwardShape, size: int) -> None:
        self._forward_replays[shape] = self._capture(partial(self._run_forward, shape, size))

    def _capture_sampling(self, size: int) -> None:
        self._sampling_replays[size] = self._capture(
            lambda: self._logits.update({size: self._run_sampling(size)})
        )

    def _capture(self, half: Launch) -> Launch:
        # A capture may run its kernels, and padding is all that they can safely run on.
        self._inputs.clear()
        self._logit_inputs.clear()
        return self.model.kernels.capture(half)

    def _run_forward(
        self, shape: ForwardShape, size: int, images: StepImages | None = None
    ) -> None:
        slots, rope_positions, batches = self._inputs.read(shape)
        if images:
            last_seen = np.pad(images.last_seen, (0, shape.rows - len(images.last_seen)))
            batches = [replace(each, last_seen=upload(last_seen, slots.device)) for each in batches]
        for pages, batch in zip(self._page_tables, batches, strict=True):
            self.model.kernels.look_up(slots, replace(self._tables, pages=pages), batch)
        logit_rows = self._logit_inputs.read(size)[0]
        self.model.forward(batches, logit_rows, rope_positions, images and self._images)

    def _run_sampling(self, size: int, images: ImageRows | None = None) -> Tensor:
        rows, sampling, tops = self._logit_inputs.read(size)
        logits = self.model.logits(rows, images)
        self._sampler.sample(logits, sampling, tops)
        return logits
