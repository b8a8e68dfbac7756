"""A matmul in which a row's bits need not depend on the rows beside it.

cuBLAS picks its method by the number of rows, and splits the sums when there are few. Here every
sum runs from first input to last in steps of one size, in any tile but a lean one.
"""

import math
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from tokenspool.worker.kernels.cuda.jit import blocks, jit, only_if
from tokenspool.worker.kernels.cuda.linear.few_rows import multiply_few_rows
from tokenspool.worker.kernels.cuda.linear.quantised import arguments_for, widened
from tokenspool.worker.kernels.cuda.linear.tiles import Tile
from tokenspool.worker.kernels.layers import Weight

DEPTH_BYTES, LEAN_DEPTH, PARTS_BLOCK = 128, 128, 512
# This many tiles of rows take each tile of weights in turn, while it is in the L2 cache.
BAND = tl.constexpr(8)


def matmul(x: Tensor, weight: Weight, out: Tensor, tile: Tile) -> None:
    """The columns of `x` are in the order of the weight's codes."""
    rows, outputs = out.shape
    parts = out if tile.splits == 1 else x.new_empty(tile.splits, rows, outputs, dtype=torch.float)
    grid = blocks(rows, tile.rows) * blocks(outputs, tile.columns), tile.splits
    launch_tiles(_matmul[grid], x, weight, parts, tile, rows)
    if parts is not out:
        cells = out.numel()
        _add_parts[blocks(cells, PARTS_BLOCK),](parts, out, cells, tile.splits, PARTS_BLOCK)


def launch_tiles(
    kernel: Any, x: Tensor, weight: Weight, out: Tensor, tile: Tile, *own: object
) -> None:
    """Launch a kernel that takes its `own` arguments first, and then those of `write_tile`."""
    *_, outputs, inputs = weight.matrix.shape
    depth = math.gcd(inputs, LEAN_DEPTH) if tile.lean else DEPTH_BYTES // x.itemsize
    tensors, kind = arguments_for(weight.matrix, depth)
    kernel(
        *(*own, x, *tensors, weight.bias, out, weight.scale, inputs, outputs),
        *(tile.rows, tile.columns, depth, *kind, tile.lean),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )


@jit("rows")
def _matmul(
    rows: tl.int32,
    x: tl.tensor,  # [rows, inputs]
    matrix: tl.tensor,  # [outputs, inputs], or its codes
    scales: tl.tensor,
    zeros: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,  # [splits, rows, outputs]
    scale: tl.float32,
    inputs: tl.int32,
    outputs: tl.int32,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    FORMAT: tl.constexpr,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,
    LEAN: tl.constexpr,
) -> None:
    per_band = BAND * tl.cdiv(outputs, COLUMNS)
    band_start, within = tl.program_id(0) // per_band * BAND, tl.program_id(0) % per_band
    height = tl.minimum(tl.cdiv(rows, ROWS) - band_start, BAND)
    row = (band_start + within % height) * ROWS + tl.arange(0, ROWS)[:, None]
    write_tile(
        row, tl.program_id(1) * rows + row, row < rows, 0, within // height * COLUMNS,
        x, matrix, scales, zeros, bias, out, scale, inputs, outputs,
        ROWS, COLUMNS, DEPTH, FORMAT, GROUP, RUN, LEAN,
    )  # fmt: skip


@jit()
def write_tile(
    row: tl.tensor,  # [ROWS, 1] of x
    place: tl.tensor,  # [ROWS, 1] rows of out
    live: tl.tensor,  # [ROWS, 1] whether there is such a row
    expert: tl.int32,
    first_column: tl.int32,
    x: tl.tensor,
    matrix: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    scale: tl.float32,
    inputs: tl.int32,
    outputs: tl.int32,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    FORMAT: tl.constexpr,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,
    LEAN: tl.constexpr,
) -> None:
    column = first_column + tl.arange(0, COLUMNS)[None, :]
    # Columns past the last repeat it, so the loop needs no mask for them.
    output = expert * outputs + tl.minimum(column, outputs - 1)
    multiply: tl.constexpr = multiply_few_rows if LEAN else multiply_tile
    sums = multiply(
        x, matrix, scales, zeros, row, live, output, inputs,
        ROWS, COLUMNS, DEPTH, FORMAT, GROUP, RUN,
    )  # fmt: skip
    if bias is not None:  # Only the first of a sum's splits adds it.
        sums += tl.load(bias + output, only_if(tl.program_id(1) == 0, column < outputs), 0.0).to(
            tl.float32
        )
    tl.store(out + place.to(tl.int64) * outputs + column, sums * scale, live & (column < outputs))


@jit()
def multiply_tile(
    x: tl.tensor,
    matrix: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    row: tl.tensor,
    live: tl.tensor,
    output: tl.tensor,  # [1, COLUMNS] rows of the matrix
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
            b = tl.load(right + start, inside[:, None], 0.0)
        else:
            b = widened(
                matrix, scales, zeros, output.T, start, inputs, COLUMNS, DEPTH, FORMAT, GROUP, RUN
            ).to(a.dtype).T  # fmt: skip
        sums = tl.dot(a, b, sums, input_precision="ieee")
    return sums


@jit("cells", "splits")
def _add_parts(
    parts: tl.tensor, out: tl.tensor, cells: tl.int32, splits: tl.int32, BLOCK: tl.constexpr
) -> None:
    cell = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    sums = tl.full((BLOCK,), 0.0, tl.float32)
    for first in range(0, splits, 4):
        for offset in tl.static_range(4):  # Unrolled, so that no read waits for the one before.
            split = first + offset
            sums += tl.load(
                parts + split * cells + cell, only_if(split < splits, cell < cells), 0.0
            )
    tl.store(out + cell, sums, cell < cells)
