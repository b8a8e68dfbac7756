"""The inputs on which tiles are timed. They are random, so that another order of sums shows."""

import torch
from torch import Tensor

from tokenspool.worker.kernels.cuda.attention import STAGES, attend
from tokenspool.worker.kernels.cuda.matmul import Tile, matmul, tiles_for
from tokenspool.worker.kernels.cuda.tuning import Tuner
from tokenspool.worker.kernels.interface import Kernels
from tokenspool.worker.kernels.layers import Attention, Weight
from tokenspool.worker.kernels.paging import pages_for
from tokenspool.worker.kernels.quantised import kind_of
from tokenspool.worker.kernels.synthetic import batch_of

DECODING_CONTEXTS, PREFILLED_CONTEXTS, CONTEXT = 64, 4, 1024


def best_tile(
    tuner: Tuner, kernels: Kernels, weight: Weight, rows: int, out_dtype: torch.dtype
) -> Tile:
    outputs, inputs = weight.matrix.shape
    x = torch.randn(rows, inputs, dtype=kernels.dtype, device=kernels.device)

    def run(tile: Tile, dtype: torch.dtype) -> Tensor:
        out = x.new_empty(rows, outputs, dtype=dtype)
        matmul(x, weight, out, tile)
        return out

    bias = " and a bias" if weight.bias is not None else ""
    kind = f" in {kind_of(weight.matrix)}" if kind_of(weight.matrix) else ""
    return tuner.choose(
        f"{rows} by {inputs} by {outputs}{kind}{bias}, from {x.dtype} to {out_dtype}",
        tiles_for(rows, x.itemsize),
        result=lambda tile: run(tile, torch.float32),  # Rounding to 16 bits would hide most.
        launch=lambda tile: run(tile, out_dtype),
    )


def best_stages(
    tuner: Tuner,
    kernels: Kernels,
    attention: Attention,
    decoding: bool,
    exact: bool,
    processors: int,
) -> int:
    count, pages = DECODING_CONTEXTS if decoding else PREFILLED_CONTEXTS, pages_for(CONTEXT)
    spans = [range(CONTEXT - 1 if decoding else 0, CONTEXT)] * count
    held = torch.arange(count * pages).view(count, pages).tolist()
    batch = batch_of(kernels, [attention], spans, held)
    cache = kernels.new_cache(attention, count * pages)
    qkv = cache.keys.new_empty(len(batch.tokens), attention.qkv_size)
    for each in qkv, *cache:
        each.normal_()

    def run(stages: int) -> Tensor:
        out = qkv.new_empty(len(qkv), attention.heads * attention.head_size)
        attend(qkv, attention, cache, batch, out, exact, processors, stages)
        return out

    key = f"{attention} in {kernels.dtype}, {decoding=}, {exact=}"
    return tuner.choose(key, STAGES, result=run, launch=run)
