"""A step's arrays as the kernels read them: padded to a shape, in buffers that never move.

Where an input lies depends on the shape alone, so one capture serves every step of that shape.
"""

from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tokenspool.worker.engine.native.device.transfer import upload_into
from tokenspool.worker.engine.native.step import Limits, Step
from tokenspool.worker.kernels.interface import Batch, SampleRows, StateRows
from tokenspool.worker.kernels.ragged import Ints, places_within
from tokenspool.worker.kernels.slots import BASE_SLOT, SKIP
from tokenspool.worker.models.interface import Model


class ForwardShape(NamedTuple):
    rows: int
    decoding: bool  # Every span is one token, which a back end may have a faster tile for.


class ForwardInputs:
    """Zeros are padding: token 0 at position 0 of the padding slot, on the scratch page."""

    def __init__(self, model: Model, limits: Limits, page_tables: Tensor) -> None:
        """`page_tables` is [tables, slots, the most pages of one sequence]."""
        self._model, self._page_tables = model, page_tables
        kernels, rows = model.kernels, limits.step_tokens
        size = sum(self._sizes(rows)) + kernels.plan_size(rows)
        self._buffer = torch.zeros(size, dtype=torch.int32, device=kernels.device)
        self._locations = self._buffer.new_zeros(len(page_tables), rows)

    def write(self, step: Step, shape: ForwardShape) -> None:
        model, lengths = self._model, step.lengths
        rows, spans = len(step.tokens), len(lengths)
        slots, positions = step.slots, step.positions
        if rows > spans:
            slots = np.repeat(slots, lengths)
            positions = np.repeat(positions, lengths) + places_within(lengths)
        work = model.kernels.plan_attention(
            model.attentions, step.positions, lengths, shape.decoding, step.images is not None
        )

        *edges, end = accumulate(self._sizes(shape.rows))
        host = np.zeros(end + len(work), np.int32)
        turned = positions if step.rope_positions is None else step.rope_positions
        host[: 4 * shape.rows].reshape(4, -1)[:, :rows] = slots, step.tokens, positions, turned
        starts, page_starts = host[edges[3] : edges[4]], host[edges[4] : edges[5]]
        starts[1 : spans + 1], starts[spans + 1 :] = lengths.cumsum(), rows
        page_starts[:spans] = step.slots * self._page_tables.shape[2]
        if step.states:
            host[edges[5] :][:spans], host[edges[6] :][:rows] = step.states
        host[end:] = work
        upload_into(self._buffer, host)
        if model.adapters:  # Padding rows would only waste time on an adapter.
            adapters = np.full(shape.rows, BASE_SLOT, np.int32)
            adapters[:rows] = np.repeat(step.adapters, lengths)
            upload_into(model.adapter_slots, adapters)

    def clear(self) -> None:
        """Leave only padding, in any shape."""
        self._buffer.zero_()

    def read(self, shape: ForwardShape) -> tuple[Tensor, Tensor, list[Batch]]:
        """Each row's slot and RoPE position, and each page table's batch, less `look_up`'s part."""
        views = self._buffer.tensor_split([*accumulate(self._sizes(shape.rows))])
        slots, tokens, positions, turned, starts, page_starts, sources, targets, work = views
        rest = work, shape.decoding, StateRows(sources, targets)
        return (
            slots,
            turned,
            [
                Batch(
                    tokens, positions, own[: shape.rows], starts, page_starts, pages.view(-1), *rest
                )
                for own, pages in zip(self._locations, self._page_tables, strict=True)
            ],
        )

    def _sizes(self, rows: int) -> tuple[int, ...]:
        """The length of each input but the work list, which comes last since its length varies."""
        spans = min(rows, self._page_tables.shape[1])
        states = (spans, rows) if self._model.recurrences else (0, 0)
        return rows, rows, rows, rows, spans + 1, spans, *states


class LogitInputs:
    """The rows that need logits: those that sample, then those that score, then padding."""

    def __init__(self, logit_rows: int, device: torch.device) -> None:
        self._buffer = torch.zeros(6 * logit_rows, dtype=torch.int32, device=device)

    def write(self, step: Step, size: int, tops: Ints) -> Ints:
        """Upload the rows. `tops` has each slot's number of alternatives; returns each sample's."""
        samples = step.samples.shape[1]
        host = np.zeros((6, size), np.int32)
        own_tops: Ints = tops[step.samples[1]]
        host[:5, :samples], host[5, :samples] = step.samples, own_tops
        if samples < size:
            host[0, samples : samples + len(step.scored_rows)], host[5, samples:] = (
                step.scored_rows,
                SKIP,
            )
        upload_into(self._buffer, host.ravel())
        return own_tops

    def clear(self) -> None:
        self._buffer.zero_()

    def read(self, size: int) -> tuple[Tensor, SampleRows, Tensor]:
        """Return their rows in the batch, their slots and positions, and their `tops`."""
        rows, *sampling, tops = self._buffer[: 6 * size].view(6, size)
        return rows, SampleRows(*sampling), tops
