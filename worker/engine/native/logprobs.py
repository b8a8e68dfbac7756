"""A step's arrays of logprobs, as a `Score` for each token."""

import numpy as np

from tokenspool.worker.engine.interface import IMPOSSIBLE, Score
from tokenspool.worker.engine.native.step import Logprobs
from tokenspool.worker.kernels.slots import SKIP


def read_scores(arrays: Logprobs) -> list[Score]:
    """Of the rows that were scored. Alternatives that could never be sampled are left out."""
    if (skipped := arrays.tops == SKIP).any():
        arrays = arrays.rows(~skipped)
    logprobs = np.where(arrays.logprobs == -np.inf, IMPOSSIBLE, arrays.logprobs).tolist()
    asked = np.arange(arrays.top_ids.shape[1]) < arrays.tops[:, None]
    there = asked & (arrays.top_logprobs > -np.inf)
    pairs = [*zip(arrays.top_ids[there].tolist(), arrays.top_logprobs[there].tolist(), strict=True)]
    ends = there.sum(axis=1).cumsum().tolist()
    tops = [pairs[start:end] for start, end in zip([0, *ends], ends, strict=False)]
    return [*map(Score, logprobs, arrays.ranks.tolist(), tops)]
