"""An encoder's LayerNorm, activations and pooling. No row's bits depend on its batch."""

import triton.language as tl
from torch import Tensor

from tokenspool.worker.kernels import layers
from tokenspool.worker.kernels.cuda.jit import INFINITY, blocks, jit, power_of_two
from tokenspool.worker.kernels.layers import Activation, LayerNorm, Reduction

ACTIVATED_AT_ONCE, POOLED_ROWS, POOLED_COLUMNS = 1024, 16, 128

GELU, TANH = tl.constexpr(int(Activation.GELU)), tl.constexpr(int(Activation.TANH))
GELU_TANH = tl.constexpr(int(Activation.GELU_TANH))
SLOPE, CUBIC = tl.constexpr(layers.GELU.slope), tl.constexpr(layers.GELU.cubic)
MAX, SUM_OVER_ROOT = tl.constexpr(int(Reduction.MAX)), tl.constexpr(int(Reduction.SUM_OVER_ROOT))
MEAN_BY_POSITION = tl.constexpr(int(Reduction.MEAN_BY_POSITION))


def add_layer_norm(x: Tensor, delta: Tensor, norm: LayerNorm) -> None:
    rows, size = x.shape
    _add_layer_norm[rows,](x, delta, *norm, size, power_of_two(size))


def activate(x: Tensor, activation: Activation) -> None:
    rows, size = x.shape
    _activate[rows, blocks(size, ACTIVATED_AT_ONCE)](x, int(activation), size, ACTIVATED_AT_ONCE)


def pool(x: Tensor, spans: Tensor, reduction: Reduction, out: Tensor) -> None:
    sequences, size = out.shape
    tile = POOLED_ROWS, POOLED_COLUMNS
    _pool[sequences, blocks(size, POOLED_COLUMNS)](x, spans, out, int(reduction), size, *tile)


@jit()
def _add_layer_norm(
    x: tl.tensor,
    delta: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    eps: tl.float32,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    column = tl.arange(0, WIDTH)
    at, inside = tl.program_id(0).to(tl.int64) * SIZE + column, column < SIZE
    row = tl.load(x + at, inside, 0.0).to(tl.float32) + tl.load(delta + at, inside, 0.0).to(
        tl.float32
    )
    centred = tl.where(inside, row - tl.sum(row) / SIZE, 0.0)
    normed = centred * tl.rsqrt(tl.sum(centred * centred) / SIZE + eps)
    weights, biases = tl.load(weight + column, inside, 0.0), tl.load(bias + column, inside, 0.0)
    tl.store(x + at, normed * weights + biases, inside)


@jit()
def _activate(x: tl.tensor, KIND: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> None:
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at, inside = x + tl.program_id(0).to(tl.int64) * SIZE + column, column < SIZE
    values = tl.load(at, inside, 0.0).to(tl.float32)
    if KIND == GELU:
        values *= 0.5 + 0.5 * tl.erf(values * 0.7071067811865476)
    elif KIND == TANH:  # Which Triton's interpreter lacks.
        values = 1 - 2 / (tl.exp(2 * values) + 1)
    elif KIND == GELU_TANH:
        values /= 1 + tl.exp(-values * (SLOPE + CUBIC * values * values))
    else:
        values = tl.where(values < 0, 0.0, values)
    tl.store(at, values, inside)


@jit("spans")
def _pool(
    x: tl.tensor,
    spans: tl.tensor,
    out: tl.tensor,
    KIND: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    sequence, column = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    first, count = tl.load(spans + 3 * sequence).to(tl.int64), tl.load(spans + 3 * sequence + 1)
    position = tl.load(spans + 3 * sequence + 2)
    sums, totals = tl.zeros([ROWS, COLUMNS], tl.float32), tl.zeros([ROWS], tl.float32)
    best = tl.full([ROWS, COLUMNS], -INFINITY, tl.float32)
    for start in range(0, count, ROWS):
        row = start + tl.arange(0, ROWS)
        inside = (row < count)[:, None] & (column < SIZE)[None, :]
        values = tl.load(x + (first + row)[:, None] * SIZE + column, inside, 0.0).to(tl.float32)
        weights = tl.where(
            row < count, position + row + 1.0 if KIND == MEAN_BY_POSITION else 1.0, 0.0
        )
        sums, totals = sums + values * weights[:, None], totals + weights
        if KIND == MAX:
            best = tl.maximum(best, tl.where(inside, values, -INFINITY))
    pooled, total = tl.sum(sums, 0), tl.sum(totals)
    if KIND == MAX:  # A maximum passes over a NaN, and the sum keeps it.
        pooled = tl.where(pooled == pooled, tl.max(best, 0), pooled)
    else:
        pooled /= tl.sqrt(total) if KIND == SUM_OVER_ROOT else total
    tl.store(out + sequence.to(tl.int64) * SIZE + column, pooled, column < SIZE)
