"""A matmul in which a row's bits do not depend on the rows beside it.

cuBLAS picks its method by the number of rows, and splits the sums when there are few. Here every
sum runs from first input to last in steps of one size, whichever tile it is in.
"""

from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from tokenspool.worker.kernels.cuda.jit import blocks, jit
from tokenspool.worker.kernels.cuda.quantised import arguments_for, order_of, widened
from tokenspool.worker.kernels.layers import Weight


class Tile(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int


NARROW = Tile(64, 32, warps=4, stages=6)  # Many programs, each with many reads in flight.
WIDE = Tile(128, 128, warps=8, stages=3)
# With under 64 rows, Hopper uses another matrix instruction, which may round differently. Tuning
# takes such a tile only where it has seen the bits of the first.
TILES = (
    *(NARROW, Tile(16, 32, 2, 6), Tile(16, 64, 4, 6), Tile(64, 64, 4, 5), Tile(64, 128, 4, 4)),
    *(WIDE, Tile(128, 128, 4, 4), Tile(128, 256, 8, 3)),
)
DEPTH_BYTES = 128
# This many tiles of rows take each tile of weights in turn, while it is in the L2 cache.
BAND = tl.constexpr(8)


def tiles_for(rows: int, itemsize: int) -> list[Tile]:
    """The tiles worth timing at this many rows. The others must match the first one's bits."""
    # Float32 runs without the matrix units, and a wide tile of it would not fit in registers.
    fitting = [tile for tile in TILES if itemsize == 2 or tile.rows * tile.columns <= 64 * 32]
    return [tile for tile in fitting if tile is NARROW or rows / 16 <= tile.rows <= max(rows, 64)]


def untuned_tile(x: Tensor, outputs: int, processors: int) -> Tile:
    rows = x.shape[0]
    fills = blocks(rows, WIDE.rows) * blocks(outputs, WIDE.columns) >= processors // 2
    return WIDE if rows > NARROW.rows and x.itemsize == 2 and fills else NARROW


def matmul(x: Tensor, weight: Weight, out: Tensor, tile: Tile) -> None:
    (rows, inputs), outputs = x.shape, out.shape[1]
    if (order := order_of(weight.matrix)) is not None:
        x = x.index_select(1, order)
    tensors, kind = arguments_for(weight.matrix, depth := DEPTH_BYTES // x.itemsize)
    _matmul[blocks(rows, tile.rows) * blocks(outputs, tile.columns),](
        *(x, *tensors, weight.bias, out, weight.scale, rows, inputs, outputs),
        *(tile.rows, tile.columns, depth, *kind),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )


@jit("rows")
def _matmul(
    x: tl.tensor,  # [rows, inputs]
    matrix: tl.tensor,  # [outputs, inputs], or its codes
    scales: tl.tensor,
    zeros: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    scale: tl.float32,
    rows: tl.int32,
    inputs: tl.int32,
    outputs: tl.int32,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    FORMAT: tl.constexpr,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    per_band = BAND * tl.cdiv(outputs, COLUMNS)
    band_start, within = tl.program_id(0) // per_band * BAND, tl.program_id(0) % per_band
    height = tl.minimum(tl.cdiv(rows, ROWS) - band_start, BAND)
    row = (band_start + within % height) * ROWS + tl.arange(0, ROWS)[:, None]
    column = within // height * COLUMNS + tl.arange(0, COLUMNS)[None, :]

    live = row < rows
    sums = multiply_tile(
        x, matrix, scales, zeros, row, live, column, column < outputs, inputs,
        ROWS, COLUMNS, DEPTH, FORMAT, GROUP, RUN,
    )  # fmt: skip
    if bias is not None:
        sums += tl.load(bias + column, column < outputs, 0.0).to(tl.float32)
    tl.store(out + row.to(tl.int64) * outputs + column, sums * scale, live & (column < outputs))


@jit()
def multiply_tile(
    x: tl.tensor,
    matrix: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    row: tl.tensor,  # [ROWS, 1] of x
    live: tl.tensor,  # [ROWS, 1] whether there is such a row
    output: tl.tensor,  # [1, COLUMNS] rows of the matrix
    real: tl.tensor,  # [1, COLUMNS] whether there is such a row
    inputs: tl.int32,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    FORMAT: tl.constexpr,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,
) -> tl.tensor:
    depth, output = tl.arange(0, DEPTH), output.to(tl.int64)
    left = x + row.to(tl.int64) * inputs + depth[None, :]  # [ROWS, DEPTH]
    right = matrix + output * inputs + depth[:, None]  # [DEPTH, COLUMNS]
    sums = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    for start in range(0, inputs, DEPTH):
        inside = depth < inputs - start
        a = tl.load(left + start, live & inside[None, :], 0.0)
        if scales is None:
            b = tl.load(right + start, real & inside[:, None], 0.0)
        else:
            b = widened(
                matrix, scales, zeros, output.T, real.T, start, inputs,
                COLUMNS, DEPTH, FORMAT, GROUP, RUN,
            ).to(a.dtype).T  # fmt: skip
        sums = tl.dot(a, b, sums, input_precision="ieee")
    return sums
