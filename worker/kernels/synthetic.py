"""Inputs for running kernels with no engine: to check them, to tune them, or to probe a model."""

from collections.abc import Iterable, Sequence
from itertools import accumulate, chain

import numpy as np
import torch

from tokenspool.worker.kernels.interface import Batch, Kernels
from tokenspool.worker.kernels.layers import Attention
from tokenspool.worker.kernels.paging import PAGE_TOKENS, pages_for


def batch_of(
    kernels: Kernels,
    attentions: Sequence[Attention],
    spans: list[range],
    pages: Iterable[list[int]],
) -> Batch:
    """A step over the positions `spans[i]` of sequence i, which holds the i-th list of `pages`."""
    held = [own[: pages_for(span.stop)] for span, own in zip(spans, pages, strict=False)]
    locations = [
        own[at // PAGE_TOKENS] * PAGE_TOKENS + at % PAGE_TOKENS
        for span, own in zip(spans, held, strict=True)
        for at in span
    ]
    starts, page_starts = ([0, *accumulate(map(len, each))] for each in (spans, held))
    firsts, lengths = np.array([(span.start, len(span)) for span in spans], np.int32).T
    decoding = max(map(len, spans)) == 1
    parts = {
        "tokens": [0] * len(locations),
        "positions": [*chain(*spans)],
        "locations": locations,
        "starts": starts,
        "page_starts": page_starts[:-1],
        "pages": [*chain(*held)],
        "work": kernels.plan_attention(attentions, firsts, lengths, decoding).tolist(),
    }
    # Views of one buffer, and so unaligned, as in the engine.
    buffer = torch.tensor([*chain(*parts.values())], dtype=torch.int32, device=kernels.device)
    views = buffer.split_with_sizes([len(part) for part in parts.values()])
    return Batch(**dict(zip(parts, views, strict=True)), decoding=decoding, states=None)
