"""The checks of all that lies between logits and tokens, and of the slots' tables."""

import math
from copy import deepcopy
from dataclasses import replace

import numpy as np
import numpy.typing as npt
import torch

from tokenspool.worker.kernels.check.comparison import Comparison
from tokenspool.worker.kernels.interface import KernelError, SampleRows, Samples, Scores, SlotTables
from tokenspool.worker.kernels.slots import (
    LAST_SAMPLED,
    NO_DRAFT,
    PADDING_SLOT,
    SCORED_AS_SAMPLED,
    SCORED_RAW,
    SETTINGS,
    SKIP,
    UNSCORED,
)
from tokenspool.worker.kernels.synthetic import batch_of

# Temperature, top-k, top-p, min-p and the uniform number.
PARAMETERS = (
    (0, 0, 1, 0, 0),
    (1, 0, 1, 0, 0.37),
    (1.3, 7, 0.8, 0, 0.81),
    (0.8, 0, 1, 0.2, 0.55),
)
# Slot, position, draft token, row of masks, and sampled token. Slot 1's third draft token is wrong.
SAMPLE_ROWS = (
    (3, 33, NO_DRAFT, 3, 3),
    (PADDING_SLOT, 0, NO_DRAFT, 0, 0),
    (1, 13, 1, 1, 1),
    (1, 14, 1, 4, 1),
    (1, 15, 0, 5, 2),
    (1, 16, NO_DRAFT, 6, 0),
    (2, 16, NO_DRAFT, 2, 1),
)
C_COLUMNS = 2**13


class SamplingCheck(Comparison):
    def logits(self, vocabulary: int) -> None:
        # A few peaks hold all the weight, so that no rounding can decide a sample.
        logits = torch.randn(len(PARAMETERS), vocabulary, device=self._device)
        peaks = logits[:, :: -(-vocabulary // 16)]
        peaks.copy_(40 + 2 * torch.arange(peaks.shape[1], device=self._device).mul(2.4).sin())
        parameters = logits.new_tensor(PARAMETERS)
        parameters[:, 1].clamp_(max=vocabulary - 1)
        rows = torch.arange(len(PARAMETERS), dtype=torch.int32, device=self._device)
        targets = (rows * 7 + 1) % vocabulary

        whole, fractional, top = [], [], min(5, vocabulary)
        for each in self._kernels, self._reference:
            samples = Samples.empty(len(rows), self._device)
            scores = Scores.empty(len(rows), top, self._device)
            each.sample(logits, parameters, samples)
            each.score(logits, rows, targets, torch.full_like(rows, top), scores)
            whole.append(torch.column_stack([samples.tokens, scores.ranks, scores.top_ids]))
            fractional.append(torch.column_stack([scores.logprobs, scores.top_logprobs]))
        if not torch.equal(*whole):
            raise KernelError("sampling or ranking picks other tokens than the reference")
        self._close("log-softmax", *fractional, dtype=torch.float32)

    def slots(self, vocabulary: int) -> None:
        """All that reads or writes a slot's tables: look-ups, logits processing and records."""
        # The tables take some 500 bytes a column. In C a row is one loop, so a short row that ends
        # as the real one does runs the same code.
        if self._kernels.name == "c":
            vocabulary = min(vocabulary, C_COLUMNS + vocabulary % C_COLUMNS)
        settings, count = _slot_settings(), len(SAMPLE_ROWS)
        slots, logits = len(settings), self._random(count, vocabulary, scale=3)
        tables = SlotTables.empty(slots, slots, count, 3, vocabulary, self._device)
        tables.settings.copy_(torch.from_numpy(settings.view(np.int32)).view_as(tables.settings))
        tables.pages.random_(1000)
        tables.masks.random_(-(2**31), 2**31)
        tables.counts.random_(6).div_(2)
        tables.biases.normal_()
        *columns, tokens = tables.pages.new_tensor(SAMPLE_ROWS).T.contiguous()
        rows = SampleRows(*columns)

        whole, fractional = [], []
        for each in self._kernels, self._reference:
            own, scored, parameters = deepcopy(tables), logits.clone(), logits.new_zeros(count, 5)
            each.process_logits(scored, rows, own, parameters)
            processed = scored.clone()
            # Floors that no logit is near, so that rounding cannot move one across.
            each.record_samples(scored, rows, own, Samples(tokens, logits.new_full((count,), -1e9)))
            batch = replace(batch_of(each, [], [range(count)], [[0]]), positions=rows.positions)
            batch.tokens[::2] = LAST_SAMPLED
            each.look_up(rows.slots, own, batch)
            whole.append([parameters, own.counts, batch.tokens, batch.locations, scored.isinf()])
            fractional.append(torch.cat([processed, scored]).nan_to_num(math.nan, neginf=-50))
        if not all(map(torch.equal, *whole)):
            raise KernelError("a slot's settings, tokens or pages are not those of the reference")
        self._close("the processing of logits", *fractional, dtype=torch.float32)


def _slot_settings() -> npt.NDArray[np.void]:
    """The padding slot, and three that between them use every setting."""
    return np.array(
        [
            (SKIP, 0, 1, 0, 0, 0, 1, 0, 0, False, False, 0, UNSCORED),
            (0.7, 9, 0.9, 0.1, 2**32 - 5, 2**31, 1.3, 0.5, -0.25, True, True, 16, SCORED_RAW),
            (1.5, 0, 1, 0, 7, 0, 1, 0, 0, False, True, 16, UNSCORED),
            (2, 0, 0.5, 0, 0, 1, 0.8, 0, 1, True, False, 99, SCORED_AS_SAMPLED),
        ],
        SETTINGS,
    )
