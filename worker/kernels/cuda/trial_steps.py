"""What tuning times each option on. The inputs are random, so that another order of sums shows."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

import numpy as np
import torch
from torch import Tensor

from tokenspool.worker.kernels.cuda.attention.kernel import QueryTile, attend, plan
from tokenspool.worker.kernels.cuda.linear.tiles import Way
from tokenspool.worker.kernels.interface import Batch, Kernels
from tokenspool.worker.kernels.layers import Attention, Routes, Routing, Weight
from tokenspool.worker.kernels.paging import pages_for
from tokenspool.worker.kernels.synthetic import batch_of

DECODES, PROMPTS, CONTEXT = 64, 4, 1024  # A step that is not all decodes has these prompts too.

Multiply = Callable[[Tensor, Weight, Routes | None, Tensor, Way], None]


def matmul_step(
    kernels: Kernels, weight: Weight, rows: int, multiply: Multiply
) -> Callable[..., Tensor]:
    """With experts, each has that many `rows`."""
    (*experts, outputs, inputs), routes = weight.matrix.shape, None
    if experts:
        routes = Routes.empty(rows * experts[0], Routing(experts[0], 1), kernels.device)
        torch.arange(len(routes.rows), out=routes.rows)
        torch.arange(0, len(routes.rows) + 1, rows, out=routes.starts)
        rows = len(routes.rows)
    x = torch.randn(rows, inputs, dtype=kernels.dtype, device=kernels.device)

    def run(way: Way, dtype: torch.dtype) -> Tensor:
        out = x.new_empty(rows, outputs, dtype=dtype)
        multiply(x, weight, routes, out, way)
        return out

    return run


def attention_step(
    kernels: Kernels, attention: Attention, decoding: bool, exact: bool, processors: int
) -> Callable[[QueryTile], Tensor]:
    spans = [range(CONTEXT - 1, CONTEXT)] * DECODES + [range(CONTEXT)] * PROMPTS * (not decoding)
    pages = torch.arange(len(spans) * pages_for(CONTEXT)).view(len(spans), -1)
    batch = batch_of(kernels, [attention], spans, pages.tolist())
    paged = kernels.new_cache(attention, pages.numel())
    qkv = paged.keys.new_empty(len(batch.tokens), attention.qkv_size)
    for each in qkv, *paged:
        each.normal_()

    @cache
    def planned(tile: QueryTile) -> Batch:
        firsts, lengths = np.array([(span.start, len(span)) for span in spans], np.int32).T
        work = plan({attention: tile}, firsts, lengths, exact, processors)
        return replace(batch, work=torch.from_numpy(work).to(kernels.device))

    def run(tile: QueryTile) -> Tensor:
        out = qkv.new_empty(len(qkv), attention.heads * attention.head_size)
        attend(qkv, attention, paged, planned(tile), out, exact, processors, tile)
        return out

    return run
