"""Inputs for running kernels with no engine: to check them, to tune them, or to probe a model."""

from collections.abc import Iterable, Sequence
from itertools import accumulate, chain

import numpy as np
import torch

from tokenspool.worker.kernels.interface import Batch, Kernels
from tokenspool.worker.kernels.layers import Attention
from tokenspool.worker.kernels.paging import PAGE_TOKENS, pages_for
from tokenspool.worker.kernels.quantised import Format, Quantised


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


def quantised_like(like: Quantised, shape: Sequence[int], device: torch.device) -> Quantised:
    """Random weights of the same kind, scaled so that outputs are about as large as inputs."""
    *leading, inputs = shape

    def integers(high: int, *size: int) -> torch.Tensor:
        return torch.randint(high, size, dtype=torch.uint8, device=device)

    codes, by_group = (
        integers(256, *leading, inputs // like.format.per_byte),
        -(-inputs // like.group),
    )
    if like.format is Format.FP8:
        codes[codes & 127 == 127] = 0  # NaN, which no checkpoint may hold.
    typical = (100 if like.format.per_byte == 1 else 5) * inputs**0.5
    scales = ((64 + integers(128, *leading, by_group)) / (128 * typical)).to(like.scales.dtype)
    zeros = None if like.zeros is None else integers(16, *leading, by_group)
    order = None
    if like.order is not None:
        order = torch.rand(*leading[:-1], inputs, device=device).argsort().int()
    return Quantised(like.format, like.group, codes, scales, zeros, order)
